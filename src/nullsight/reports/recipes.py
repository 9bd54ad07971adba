"""Building again the goal and the explainers that a report describes."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor

from nullsight.core.family import Family
from nullsight.core.goals.distance import Distance, Match
from nullsight.core.goals.features import Hide, Promote
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.goals.region import Region
from nullsight.core.goals.topk import TopK
from nullsight.defences.wrappers import Smooth, Unchanged
from nullsight.errors import InputError
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import CLIME, LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.paths import PathMethod
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.registry import all_families, families

_GOALS = (Distance, Hide, Match, Promote, ReasonCodes, Region, TopK)
_EXPLAINERS = (
    CLIME,
    Gradient,
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    KernelSHAP,
    LIME,
    Occlusion,
    PathMethod,
    SmoothGrad,
)


def stored_class(name: str | None) -> type | None:
    """The class that a report means by this name, wherever it lives."""

    def among(classes: Iterable[type]) -> type | None:
        return next((kind for kind in classes if kind.__name__ == name), None)

    def of(known: list[Family]) -> type | None:
        return among(kind for family in known for kind in family.stored_classes)

    return among((*_GOALS, *_EXPLAINERS, Smooth, Unchanged)) or of(families()) or of(all_families())


def rebuild(recipe: Any, arrays: Mapping[str, Tensor]) -> Any:
    """The object that `recipe` describes. Only nullsight's own classes are built; a report's text is never run."""
    if isinstance(recipe, list):
        return [rebuild(item, arrays) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "mapping" in recipe:
        return {key: rebuild(item, arrays) for key, item in recipe["mapping"]}
    if "array" in recipe:
        if recipe["array"] not in arrays:
            raise InputError("it needs a baseline or a background that was not saved with the report")
        return arrays[recipe["array"]]
    if (kind := stored_class(recipe.get("class"))) is None:
        raise InputError(f"it is your own code ({recipe.get('code', recipe.get('class'))})")
    known = {option.name for option in fields(kind)}
    return kind(**{name: rebuild(value, arrays) for name, value in recipe["fields"].items() if name in known})
