"""A tree ensemble as a model."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.core.models.cache import Cache
from nullsight.core.models.model import Model
from nullsight.core.models.task import Task
from nullsight.core.schema import Schema
from nullsight.core.summary import TrainingStatistics
from nullsight.errors import InputError
from nullsight.families.tables.pipelines import flatten, transform
from nullsight.families.trees.ensemble import Ensemble, InverseLink
from nullsight.families.trees.players import Players
from nullsight.families.trees.readers import reader_for


@dataclass(frozen=True, eq=False)
class TreeModel(Model):
    """It has `trees` if they could be read exactly, and `players` if each of their features comes from one column.

    If it is `batch_dependent`, its library's SHAP values of a row depend on the rows that are explained with it.
    `tree_cache` holds what depends on the trees alone, and so is shared with copies that have another task.
    """

    trees: Ensemble | None = None
    players: Players | None = None
    batch_dependent: bool = False
    tree_cache: Cache = field(default_factory=Cache, repr=False)

    def library_values(self, rows: Any) -> Tensor:
        """The tree library's SHAP values of rows in the user's own form, summed by column: [rows, outputs, columns]."""
        if (players := self.players) is None or players.contributions is None:
            raise InputError("The model's library has no SHAP values of its own.")
        try:
            with warnings.catch_warnings(action="ignore"):
                values = players.contributions(transform(players.steps, rows))
        except Exception as error:
            # Each library has its own exceptions.
            raise InputError(f"The model's library gives no SHAP values for the rows ({str(error)[:300]}).") from error
        return torch.stack([players.gather(values, torch.tensor(output)) for output in range(values.shape[1])], 1)


def trees_of(model: Model | None) -> Ensemble | None:
    return model.trees if isinstance(model, TreeModel) else None


def fingerprint(described: nn.Module, model: Model | None) -> list[Any] | None:
    return None if (trees := trees_of(model)) is None else [trees.digest()]


def threshold_statistics(model: Model, x: Tensor) -> Iterator[TrainingStatistics]:
    """Each column's centre and spread in training, estimated from the quartiles of its thresholds."""
    if (trees := trees_of(model)) is not None:
        splits = [edges[np.abs(edges) < 1e30] for edges in trees.edges]
        quartiles = [np.percentile(edges, [25, 50, 75]) if len(edges) >= 8 else np.zeros(3) for edges in splits]
        low, centre, high = torch.from_numpy(np.stack(quartiles)).T
        spread = (high - low).index_fill(0, torch.tensor(list(model.schema.levels)).long(), 0)
        yield TrainingStatistics("the data that the trees were grown on", x, centre, spread)


def monotone_columns(model: Model) -> list[int] | None:
    if not isinstance(model, TreeModel) or model.players is None or model.original is None:
        return None
    final = flatten(model.original.subject)[-1]
    reader: Any = reader_for(final)
    return model.players.column_of[list(reader.describe(final).monotone)].tolist()


class TreeSum(nn.Module):
    """A classifier's logits, a forest's probabilities or a regressor's values, from the trees as they were read."""

    def __init__(self, trees: Ensemble, task: Task) -> None:
        super().__init__()
        self.trees, self.task = trees, task

    def forward(self, x: Tensor) -> Tensor:
        from nullsight.families.trees.walking import raw_outputs

        raw = raw_outputs(self.trees, x.detach().cpu().double().numpy())
        if self.task.regressor:
            raw = self.trees.predictions(raw)
        else:
            # A forest's votes often tie, and the order in which they are added must not break the tie.
            raw = raw.round(12) if self.task.link == "identity" else self.trees.slope * raw
        return torch.from_numpy(raw).to(x.device)


def stored_trees(model: Model) -> dict[str, Tensor] | None:
    if (trees := trees_of(model)) is None:
        return None
    parts = {part.name: getattr(trees, part.name) for part in fields(trees) if part.name != "stated_base"}
    parts |= {f"edges.{column}": edges for column, edges in enumerate(parts.pop("edges"))}
    parts |= {"link": get_args(InverseLink).index(trees.link), "unnamed_levels": sorted(trees.unnamed_levels)}
    return {f"trees.{name}": torch.from_numpy(np.array(part)) for name, part in parts.items()}


def restored_trees(tensors: Mapping[str, Tensor], schema: Schema, task: Task) -> TreeModel | None:
    parts: dict[str, Any] = {
        name.removeprefix("trees."): part.numpy() for name, part in tensors.items() if name.startswith("trees.")
    }
    if not parts:
        return None
    edges = tuple(parts.pop(f"edges.{column}") for column in range(schema.width))
    parts |= {"link": get_args(InverseLink)[parts["link"]], "slope": float(parts["slope"])}
    parts["unnamed_levels"] = frozenset(map(int, parts["unnamed_levels"]))
    trees = Ensemble(edges, **parts)
    return TreeModel(TreeSum(trees, task), schema, task, gradients=False, trees=trees)
