"""From a threat to the edits of sentences."""

from collections.abc import Mapping
from dataclasses import replace

from nullsight.core.resolve import ResolvedThreat, ThreatRequest
from nullsight.core.threat import Std, Threat, numbers
from nullsight.errors import InputError
from nullsight.families.text.edits import WordEdits
from nullsight.families.text.readers import TextModel
from nullsight.families.text.schema import to_texts
from nullsight.families.text.synonyms import english

# As in Sinha et al. (2021).
_SHARE = 0.1
_FOR_NUMBERS = ("bounds", "frozen", "step", "switches", "edits", "one_hot", "categorical", "blankable")
_SOURCE = (
    "Synonyms come from nullsight's own list of English words, which has some for {} of these {} texts. A wider list "
    "may forge more: pass one as ns.Threat(0.1, synonyms=...)."
)
# The note on the synonyms' coverage counts at most this many texts.
_COUNTED = 1000


def resolve_text(request: ThreatRequest) -> ResolvedThreat | None:
    """The threat's epsilon is the share of the words that may be swapped."""
    if not isinstance(model := request.model, TextModel):
        return None
    reference = request.x if request.reference is None else request.reference
    amended = {name: value for name, value in request.amendments.items() if value is not None}
    threat = request.threat or replace(Threat(_SHARE), **amended)
    stated = {name: value for name, value in threat.settings().items() if value not in (None, 0, [])}
    if unsuited := [name for name in _FOR_NUMBERS if name in stated]:
        raise InputError(f"{unsuited[0]} concerns the columns of a table, and these inputs are text. Leave it out.")
    if isinstance(threat.epsilon, Std | Mapping) or (share := numbers("epsilon", threat.epsilon)).dim() or share > 1:
        raise InputError(f"epsilon is {threat.epsilon!r}; for text it is the share of words to swap, such as 0.1.")
    if threat.synonyms is not None:
        own = {word.lower(): others for word, others in threat.synonyms.items()}
        return ResolvedThreat(threat, WordEdits(model.reader, own, float(share)), reference, float(share), "words")
    space, texts = WordEdits(model.reader, english(), float(share)), to_texts(request.x[:_COUNTED])
    source = _SOURCE.format(sum(bool(space.swaps(text)) for text in texts), len(texts))
    return ResolvedThreat(threat, space, reference, space.share, "words", [source] * bool(share))
