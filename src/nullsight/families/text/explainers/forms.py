"""What each explainer becomes when the inputs are text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.adopted.libraries import _Lime, _Shap
from nullsight.explainers.base import Explainer
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.lime import LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.wrapper import Wrapper
from nullsight.families.text.explainers.libraries import TextFunction, TextLime, TextShap, WordLIME
from nullsight.families.text.explainers.words import WordExplainer, WordIG, WordOcclusion
from nullsight.families.text.readers import reader_of
from nullsight.families.text.transformer import Tokeniser

_CHOICES = "Use 'occlusion', 'ig' or 'lime', a text explainer from lime or shap, or ns.BlackBox(function)."
_FORMS: dict[type, Callable[[Any], Explainer]] = {
    IntegratedGradients: lambda given: WordIG(given.steps, output=given.output),
    Occlusion: lambda given: WordOcclusion(output=given.output),
    LIME: lambda given: WordLIME(given.samples, given.features, seed=given.seed),
    BlackBox: lambda given: TextFunction(**vars(given)),
    _Lime: lambda given: TextLime(**vars(given)),
    _Shap: lambda given: TextShap(**vars(given)),
}


def for_text(explainer: Explainer) -> Explainer:
    """A class of the user's own is left as it is, and gets the schema's codes."""
    baseline = getattr(explainer, "baseline", 0)
    if type(explainer) in _FORMS:
        if getattr(explainer, "window", None) or not isinstance(baseline, int | float) or baseline:
            raise InputError(f"For text, {explainer.name} takes no baseline or window: it leaves out single words.")
        return _FORMS[type(explainer)](explainer)
    if isinstance(explainer, Wrapper) and explainer.takes_text:
        return replace(explainer, inner=for_text(explainer.inner))
    if isinstance(explainer, WordExplainer | TextFunction) or not type(explainer).__module__.startswith("nullsight."):
        return explainer
    raise InputError(f"{explainer.name} does not explain text. {_CHOICES}")


def named_for_text(name: str, model: Model, seed: int) -> Explainer:
    # People explain what they can ask for: a network's logits, and any other classifier's probabilities.
    probable = model.task.kind in ("classification", "multi-label") and model.task.link not in SCORES_ONLY
    asked = probable and not isinstance(reader_of(model), Tokeniser)
    occlusion = WordOcclusion(output="probability" if asked else "logit")
    if name not in (known := {"ig": WordIG(), "occlusion": occlusion, "lime": WordLIME(seed=seed)}):
        raise InputError(f"There is no explainer of text called {name!r}. {_CHOICES}")
    return known[name]
