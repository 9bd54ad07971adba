"""Building again the goal and the explainers that a report describes."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from torch import Tensor

import nullsight
from nullsight.core.goals.base import Goal
from nullsight.defences.wrappers import Canonical, Smooth, Unchanged
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.base import Explainer
from nullsight.families.networks.defences.canonical import Filter
from nullsight.families.text.defences import Normalised
from nullsight.families.text.explainers.libraries import WordLIME
from nullsight.families.text.explainers.words import WordIG, WordOcclusion


@cache
def known_classes() -> dict[str, type]:
    public = {name: getattr(nullsight, name) for name in nullsight.__all__ if name[0].isupper()}  # type: ignore[attr-defined]
    known = {name: each for name, each in public.items() if issubclass(each, Explainer | Goal) and each is not BlackBox}
    inner = (Canonical, Smooth, Unchanged, Normalised, Filter, WordIG, WordLIME, WordOcclusion)
    return known | {each.__name__: each for each in inner}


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
    if recipe.get("class") not in known_classes():
        raise InputError(f"it is your own code ({recipe.get('code', recipe.get('class'))})")
    kind = known_classes()[recipe["class"]]
    known = {each.name for each in fields(kind)}
    return kind(**{name: rebuild(value, arrays) for name, value in recipe["fields"].items() if name in known})
