"""What text adds."""

from nullsight.core.family import Family
from nullsight.families.text.adapter import Texts
from nullsight.families.text.card import TextCard
from nullsight.families.text.defences import Normalised, TextDetector
from nullsight.families.text.disguise_search import DisguiseSearch
from nullsight.families.text.explainers.forms import WORD_EXPLAINERS, suit
from nullsight.families.text.explainers.libraries import WordLIME
from nullsight.families.text.explainers.words import WordIG, WordOcclusion
from nullsight.families.text.loading import load_classifier
from nullsight.families.text.prover import SameTokens, erased_edits
from nullsight.families.text.readers import TextModel
from nullsight.families.text.resolve import resolve_text
from nullsight.families.text.schema import TextSchema
from nullsight.families.text.swap_search import SwapSearch

FAMILY = Family(
    adapters=[Texts()],
    schemas=[TextSchema],
    load=load_classifier,
    resolve=resolve_text,
    steps=[SameTokens(), DisguiseSearch(), SwapSearch()],
    symmetry=erased_edits,
    explainers=WORD_EXPLAINERS,
    # On a transformer, one explanation by lime or ig takes several times the passes of occlusion.
    default_explainers=lambda model, x: ("occlusion",) if isinstance(model, TextModel) else None,
    suit=suit,
    defences=[Normalised],
    detector=TextDetector,
    card=TextCard,
    stored_classes=[Normalised, WordIG, WordLIME, WordOcclusion],
)
