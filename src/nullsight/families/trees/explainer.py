"""TreeSHAP (Lundberg et al. 2020), on the user's own columns."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from nullsight.core.models.memo import remembered
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer, as_points

if TYPE_CHECKING:
    from nullsight.families.trees.shap.values import TreeValues

# Few enough for shap's own code on a large forest, and each row lies on a threshold in every column.
_ROWS_ON_THRESHOLDS = 48


@dataclass(frozen=True, eq=False)
class TreeSHAP(Explainer):
    """The exact SHAP values of a tree ensemble's raw output: its margin, or a forest's probability.

    Without a `background` they are path-dependent, as the libraries' `pred_contribs` are. With rows as the background
    they are interventional, over all of those rows. The features that a pipeline makes of one column are summed.
    """

    background: Any = None
    # Where a library's values depend on the batch, it is asked itself: for the user's batch, or for each row alone.
    _asks: Literal["batch", "rows"] | None = field(default=None, kw_only=True, repr=False)

    name = "tree-shap"
    uses_gradients = False
    differentiable = False

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        if self.output == "probability" and network.task.link != "identity":
            raise InputError("TreeSHAP explains the trees' raw output. For the probability, use ns.KernelSHAP.")
        if self._asks == "rows":
            return torch.cat(
                [self._from_library(network, *row) for row in zip(x.split(1), target.split(1), strict=True)]
            ).to(x)
        if network.trees is None or self._asks:
            return self._from_library(network, x, target).to(x)
        rows, outputs = x.detach().cpu().double().numpy(), target.cpu().numpy().clip(max=network.task.outputs - 1)
        found = np.empty(rows.shape)
        for output in set(outputs.tolist()):
            own = outputs == output
            found[own] = _values(self, network, output)(rows[own], threads=torch.get_num_threads())
        return torch.from_numpy(found).to(x)

    def background_rows(self, network: Model) -> np.ndarray | None:
        """[rows, columns], as an `Ensemble` takes them."""
        if self.background is None:
            return None
        like = torch.empty(0, *network.schema.shape, dtype=network.schema.dtype)
        return as_points(self.background, like, network, "background").double().numpy()

    def tree_twin(self, *, exact: bool = False) -> Explainer | None:
        return None if exact and self._asks else self.sketch()

    def sketch(self) -> Explainer:
        return replace(self, _asks=None) if self._asks else self

    def suited(self, network: Model) -> Explainer:
        return replace(self, _asks="batch") if self._depends_on_batch(network) else super().suited(network)

    def prepare(self, network: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        # A witness must stand whichever rows are explained with it.
        return replace(self, _asks="rows") if self._depends_on_batch(network) else self

    def _depends_on_batch(self, network: Model) -> bool:
        return self.background is None and network.batch_dependent

    def _from_library(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        players, why = network.players, " ".join(network.notes) or "This model is not one that is known here."
        if players is None or players.contributions is None:
            raise InputError(f"TreeSHAP explains tree ensembles. {why} Use ns.KernelSHAP, which explains any model.")
        if self.background is not None:
            raise InputError(f"{why} Leave out the background, or pass your own shap.TreeExplainer.")
        return _of_targets(network.library_values(network.schema.decode(x)), target)


def library_tree_shap(network: Model, x: Tensor, target: Tensor) -> Tensor | None:
    """The tree library's own path-dependent SHAP values, shaped and signed as `TreeSHAP`'s; None if it has none."""
    with suppress(InputError):
        return _of_targets(network.library_values(network.schema.decode(x)), target).to(x)
    return None


def _of_targets(values: Tensor, target: Tensor) -> Tensor:
    """[rows, outputs, columns] -> [rows, columns]. A lone output speaks for both classes."""
    return values[torch.arange(len(values)), target.cpu().clamp_max(values.shape[1] - 1)]


@remembered(lambda explainer, network, output: (id(explainer.background), network.trees, output))
def _values(explainer: TreeSHAP, network: Model, output: int) -> TreeValues:
    from nullsight.families.trees.shap.values import TreeValues

    assert network.trees is not None
    weights = np.eye(network.task.outputs)[output]
    return TreeValues(network.trees, weights, background=explainer.background_rows(network))


def on_thresholds(network: Model, reference: Tensor) -> Tensor:
    """Rows like the reference's, with every level and blank, and with numbers on a threshold or just above it."""
    assert network.trees is not None
    schema, random = network.schema, np.random.default_rng(0)
    count = max([_ROWS_ON_THRESHOLDS, *(len(levels) + 1 for levels in schema.levels.values())])
    rows = reference.cpu().double().numpy()[random.integers(len(reference), size=count)]
    for column, edges in enumerate(network.trees.edges):
        if column in schema.levels:
            rows[:-1, column] = np.arange(count - 1) % len(schema.levels[column])
        elif len(edges := edges[np.abs(edges) < 1e30]):
            near = edges[np.searchsorted(edges, rows[:, column]).clip(max=len(edges) - 1)]
            rows[:, column] = np.where(random.random(count) < 0.5, near, np.nextafter(near, np.inf))
    rows[-1, sorted(schema.blanks)] = np.nan
    return torch.from_numpy(rows).to(reference)
