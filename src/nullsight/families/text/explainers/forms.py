"""What each explainer becomes when the inputs are text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nullsight.core.contract import built_in
from nullsight.core.explainer import Explainer
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.adopted.libraries import AdoptedLime, AdoptedShap
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.lime import LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.registry import Reference
from nullsight.explainers.wrapper import Wrapper
from nullsight.families.text.explainers.libraries import TextFunction, TextLime, TextShap, WordLIME
from nullsight.families.text.explainers.words import WordExplainer, WordIG, WordOcclusion
from nullsight.families.text.readers import TextModel, reader_of
from nullsight.families.text.transformer import Tokeniser

_CHOICES = "Use 'occlusion', 'ig' or 'lime', a text explainer from lime or shap, or ns.BlackBox(function)."
_FORMS: dict[type, Callable[[Any], Explainer]] = {
    IntegratedGradients: lambda given: WordIG(given.steps, output=given.output),
    Occlusion: lambda given: WordOcclusion(output=given.output),
    LIME: lambda given: WordLIME(given.samples, given.features, seed=given.seed),
    BlackBox: lambda given: TextFunction(**vars(given)),
    AdoptedLime: lambda given: TextLime(**vars(given)),
    AdoptedShap: lambda given: TextShap(**vars(given)),
}


def _for_text(explainer: Explainer) -> Explainer:
    """A class of the user's own is left as it is, and gets the schema's codes."""
    baseline = getattr(explainer, "baseline", 0)
    if type(explainer) in _FORMS:
        if getattr(explainer, "window", None) or not isinstance(baseline, int | float) or baseline:
            raise InputError(f"For text, {explainer.name} takes no baseline or window: it leaves out single words.")
        return _FORMS[type(explainer)](explainer)
    if isinstance(explainer, Wrapper) and explainer.takes_text:
        return replace(explainer, inner=_for_text(explainer.inner))
    if isinstance(explainer, WordExplainer | TextFunction) or not built_in(explainer):
        return explainer
    raise InputError(f"{explainer.name} does not explain text. {_CHOICES}")


def suit(explainer: Explainer, model: Model) -> Explainer | None:
    return _for_text(explainer) if isinstance(model, TextModel) else None


def _occlusion(data: Reference) -> Explainer:
    # People explain what they can ask for: a transformer's logits, and any other classifier's probabilities.
    return WordOcclusion(output="logit" if isinstance(reader_of(data.model), Tokeniser) else data.output)


def _of_text(build: Callable[[Reference], Explainer]) -> Callable[[Reference], Explainer | None]:
    return lambda data: build(data) if isinstance(data.model, TextModel) else None


WORD_EXPLAINERS = {
    "ig": _of_text(lambda data: WordIG()),
    "occlusion": _of_text(_occlusion),
    "lime": _of_text(lambda data: WordLIME(seed=data.seed)),
}
