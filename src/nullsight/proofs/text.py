"""The edits of a text that its tokeniser erases, and the explainers that provably cannot see them either."""

from torch import Tensor

from nullsight.data.text.disguises import DISGUISES
from nullsight.data.text.schema import to_texts
from nullsight.edits.text.spaces import Disguises, WordEdits
from nullsight.proofs.kernel import Invariance
from nullsight.verifier.case import Case

_EXAMPLES = 8
# The same tokens in another batch are rounded differently, by less than this in single precision.
_ROUNDING = 1e-4
# Some tokenisers erase an edit on every text, and this one has a letter for each of them to try.
_PROBE = "The quick brown fox"


def erased_edits(case: Case, examples: Tensor) -> Disguises | None:
    """The disguises that the model does not see on most of a few texts, if there are any."""
    if not isinstance(space := case.space, WordEdits):
        return None
    texts = [text for text in to_texts(examples[:_EXAMPLES]) if text.split()]
    found = [space.disguises(text) for text in texts]
    # A hidden tokeniser is judged by the outputs, which a text of unknown words would never move.
    sure = space.disguises(_PROBE) if space.reader.exact else {}
    names = [each.name for each in DISGUISES]
    erased = tuple(name for name in names if name in sure or 2 * sum(name in ways for ways in found) > len(found))
    return Disguises(space.reader, {}, 0.0, blind=space.blind, erased=erased) if erased else None


class SameTokens(Invariance):
    """The space holds only texts whose words have the clean words' tokens, and the explainer reads nothing else."""

    method = "this explainer reads only each word's tokens, which such edits leave identical"

    def ranges(self, case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor]:
        clean = case.state.clean.double()
        error = _ROUNDING * clean.abs().amax(1, keepdim=True).clamp_min(1)
        return clean - error, clean + error

    def applies(self, case: Case) -> bool:
        # Nothing confirms what a class of the user's own says of itself.
        own = type(case.explainer).__module__.startswith("nullsight.")
        return isinstance(case.space, Disguises) and case.space.blind and own
