"""The edits of a text that its tokeniser erases, and the explainers that provably cannot see them either."""

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.ledger import Effort
from nullsight.families.networks.proofs.kernel import Invariance
from nullsight.families.text.disguises import DISGUISES
from nullsight.families.text.edits import Disguises, WordEdits
from nullsight.families.text.explainers.words import reads_only_normal_form
from nullsight.families.text.readers import WordVectoriser, reader_of
from nullsight.families.text.schema import to_texts
from nullsight.families.text.transformer import Tokeniser

# The disguises are tried on this many texts, to find those that the model does not see.
_EXAMPLES = 8
# The same tokens in another batch are rounded differently, by less than this in single precision.
_ROUNDING = 1e-4
# Stands in for infinity in the ranges of a text that has no canonical normal form.
_UNBOUNDED = 1e30
# Some tokenisers erase an edit on every text, and this one has a letter for each of them to try.
_PROBE = "The quick brown fox"


def erased_edits(case: Case, examples: Tensor) -> Disguises | None:
    """The disguises that the model does not see on most of a few texts, if there are any."""
    if not isinstance(space := case.space, WordEdits):
        return None
    texts = [text for text in to_texts(examples[:_EXAMPLES]) if text.split()]
    unseen = [space.disguises(text) for text in texts]
    # A hidden tokeniser is judged by the outputs, which a text of unknown words would never move.
    sure = space.disguises(_PROBE) if space.reader.exact else {}
    names = [disguise.name for disguise in DISGUISES]
    erased = tuple(name for name in names if name in sure or 2 * sum(name in ways for ways in unseen) > len(unseen))
    # A subclass may allow edits that its `reader` does see.
    invariant = space.invariant and type(space) in (WordEdits, Disguises)
    return Disguises(space.reader, {}, 0.0, invariant=invariant, erased=erased) if erased else None


class SameTokens(Invariance):
    """The space holds only texts whose words have the clean words' tokens. Where those tokens alone determine the
    normal form, an explainer that reads nothing else gives all these texts one explanation."""

    method = "this explainer reads only each word's subwords, which such edits leave identical"
    spaces = (Disguises,)

    def applies(self, case: Case) -> bool:
        space = case.space
        if not isinstance(space, Disguises) or space.share or space.reader is not reader_of(case.model):
            return False
        return (
            type(space.reader) in (Tokeniser, WordVectoriser)
            and space.invariant
            and reads_only_normal_form(case.explainer)
        )

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        return _canonical(case)

    def ranges(self, case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor]:
        clean = case.state.clean.double()
        error = (_ROUNDING * clean.abs().amax(1).clamp_min(1)).where(_canonical(case), _UNBOUNDED)[:, None]
        return clean - error, clean + error


def _canonical(case: Case) -> Tensor:
    reader = reader_of(case.model)
    return torch.tensor([reader.normalise(text).canonical for text in to_texts(case.x)], device=case.x.device)
