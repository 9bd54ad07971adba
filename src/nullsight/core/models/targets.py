"""Which output to explain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.models.model import Model
from nullsight.errors import InputError, suggest


def class_index(name: str, class_names: Sequence[str] | None) -> int:
    """The class with this name, or with this among its comma-separated synonyms, or else with this number."""
    names = list(class_names or ())
    if name in names:
        return names.index(name)
    wanted = name.casefold().replace("_", " ")
    matches = [
        i for i, synonyms in enumerate(names) if wanted in (part.strip() for part in synonyms.casefold().split(","))
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"Several classes are called {name!r}. Pass one of their indices: {matches}.")
    if name.isdecimal():
        return int(name)
    if not names:
        raise InputError(f"The target is {name!r}, but the model's classes have no names. Pass an index.")
    raise InputError(f"The model has no class called {name!r}. {suggest(name, names)}")


def as_target(model: Model, target: Any, rows: int) -> Tensor:
    """One class index per row, from a name, an index or one index per row."""
    if isinstance(target, str):
        target = class_index(target, model.task.class_names)
    try:
        given = target if isinstance(target, Tensor) else torch.from_numpy(np.array(target))
    except (TypeError, ValueError) as error:
        raise InputError(f"The target is {target!r}; expected a class, or one class index per input.") from error
    if given.numel() not in (1, rows):
        raise InputError(f"The target has {given.numel()} entries for {rows} inputs. Pass one class, or one each.")
    classes = given.long()
    lowest, highest = map(int, classes.aminmax())
    if lowest < 0 or (classes is not given and (classes != given).any()):
        wrong = given[(classes < 0) | (classes != given)].flatten()[0].item()
        raise InputError(f"The target is {wrong}; expected a class from 0 up, as a whole number.")
    if highest >= model.task.classes:
        names = model.task.class_names or ()
        hint = f" For the class called {highest}, pass '{highest}'." if str(highest) in names else ""
        raise InputError(f"The target is {highest}; expected a class from 0 to {model.task.classes - 1}.{hint}")
    return classes.flatten().expand(rows).to(model.schema.device)
