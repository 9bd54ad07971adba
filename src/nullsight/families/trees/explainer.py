"""TreeSHAP (Lundberg et al. 2020), on the user's own columns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.explainer import Explainer, as_batch
from nullsight.core.inputs import thinned
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.families.trees.additive.explainer import Terms, find_terms, terms_of
from nullsight.families.trees.model import TreeModel, trees_of

# A background is thinned to about a second's work for a thousand rows, but no further than to this many rows.
_NODES_TIMES_ROWS, _LEAST_BACKGROUND = 10_000_000, 64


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

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        if self.output == "probability" and model.task.link != "identity":
            raise InputError("TreeSHAP explains the trees' raw output. For the probability, use ns.KernelSHAP.")
        if self._asks == "rows":
            return torch.cat(
                [self._from_library(model, *row) for row in zip(x.split(1), target.split(1), strict=True)]
            ).to(x)
        if not isinstance(model, TreeModel) or model.trees is None or self._asks:
            return self._from_library(model, x, target).to(x)
        rows, outputs = x.detach().cpu().double().numpy(), target.cpu().numpy().clip(max=model.task.outputs - 1)
        attributions = np.empty(rows.shape)
        for output in set(outputs.tolist()):
            own = outputs == output
            attributions[own] = self._values(model, output)(rows[own], threads=torch.get_num_threads())
        return torch.from_numpy(attributions).to(x)

    def background_rows(self, model: Model) -> np.ndarray | None:
        """[rows, columns], as an `Ensemble` takes them."""
        return None if self.background is None else as_batch(self.background, model).double().cpu().numpy()

    def approximation(self) -> TreeSHAP:
        return replace(self, _asks=None) if self._asks else self

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        # A witness must stand whichever rows are explained with it.
        return replace(self, _asks="rows") if _depends_on_batch(self, model) else self

    def _values(self, model: TreeModel, output: int) -> Callable[..., np.ndarray]:
        from nullsight.families.trees.shap.values import TreeValues

        trees = model.trees
        assert trees is not None
        background = self.background if isinstance(self.background, Tensor | None) else self
        return model.tree_cache(
            ("values", background, output),
            lambda: TreeValues(trees, np.eye(model.task.outputs)[output], background=self.background_rows(model)),
        )

    def _from_library(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        why = " ".join(model.notes) or "This model is not one that is known here."
        if not isinstance(model, TreeModel) or model.players is None or model.players.contributions is None:
            raise InputError(f"TreeSHAP explains tree ensembles. {why} Use ns.KernelSHAP, which explains any model.")
        if self.background is not None:
            raise InputError(f"{why} Leave out the background, or pass your own shap.TreeExplainer.")
        return _of_targets(model.library_values(model.schema.decode(x)), target)


def suit(explainer: Explainer, model: Model) -> Explainer | None:
    """Where the library's values depend on the batch, TreeSHAP gives those for the user's batch."""
    if isinstance(explainer, TreeSHAP) and _depends_on_batch(explainer, model):
        return replace(explainer, _asks="batch")
    return None


def default_explainers(model: Model, x: Tensor) -> tuple[str, ...] | None:
    if not isinstance(model, TreeModel) or model.players is None:
        return None if find_terms(model, x) is None else ("terms",)
    return None if model.trees is None and model.players.contributions is None else ("tree-shap",)


def library_attributions(case: Case, candidates: Tensor) -> Tensor | None:
    """The library's own values, if it has any and the case's explainer is `Terms` or path-dependent TreeSHAP."""
    model, explainer = case.model, case.explainer
    if type(explainer) is Terms:
        values = terms_of(model, case.x).library_values(candidates.cpu().double().numpy())
        return explainer.centred(model, candidates, case.target, values)
    if isinstance(model, TreeModel) and isinstance(explainer, TreeSHAP) and explainer.background is None:
        with suppress(InputError):
            return _of_targets(model.library_values(model.schema.decode(candidates)), case.target).to(candidates)
    return None


def _depends_on_batch(explainer: TreeSHAP, model: Model) -> bool:
    return explainer.background is None and isinstance(model, TreeModel) and model.batch_dependent


def _of_targets(values: Tensor, target: Tensor) -> Tensor:
    """[rows, outputs, columns] -> [rows, columns]. A lone output speaks for both classes."""
    return values[torch.arange(len(values)), target.cpu().clamp_max(values.shape[1] - 1)]


def interventional(model: Model, background: Tensor) -> Explainer | None:
    if (trees := trees_of(model)) is None:
        return None if find_terms(model, background) is None else Terms(background, origin="mean")
    from nullsight.families.trees.search.leaves import fits

    return (
        TreeSHAP(thinned(background, max(_LEAST_BACKGROUND, _NODES_TIMES_ROWS // len(trees.left))))
        if fits(trees)
        else None
    )
