"""A graph's nodes, or a batch's graphs, as the instances that are explained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.constraint import OutputConstraint
from nullsight.core.edits import Box, EditSpace
from nullsight.core.explainer import Explainer
from nullsight.core.inputs import as_tensor
from nullsight.core.instances import Instances, PartWitness
from nullsight.core.models.model import Model
from nullsight.core.models.targets import as_target
from nullsight.errors import InputError
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.families.graphs.model import GraphModel
from nullsight.families.graphs.schema import SubgraphSchema
from nullsight.families.graphs.subgraphs import refuted
from nullsight.families.networks.defences.canonical import Canonical
from nullsight.families.networks.explainers.deeplift import DeepLIFT

# These credit nothing that the model cannot reach, and so can be given a node's receptive field alone.
_LOCAL_EXPLAINERS = (Gradient, InputXGradient, IntegratedGradients, GradientSHAP, DeepLIFT)


@dataclass(frozen=True)
class Nodes(Instances):
    model: GraphModel

    @property
    def things(self) -> str:
        locality = self.model.locality
        return "nodes" if self.count and not (locality and locality.pooled) else "graphs"

    @property
    def count(self) -> int | None:
        return self.model.nodes

    @property
    def picked(self) -> int | None:
        return self.model.node

    @property
    def part_rows(self) -> Tensor | None:
        return self.model.schema.nodes if isinstance(self.model.schema, SubgraphSchema) else None

    def at(self, index: int) -> GraphModel:
        if self.count is None:
            return self.model
        if not 0 <= index < self.count:
            raise InputError(f"The target names row {index}, but the model predicts for {self.count} {self.things}.")
        return replace(self.model, node=index, parent=self.model.unpicked)

    def part(self, index: int) -> Model:
        return self.at(index).part()

    def undivided(self) -> Model:
        model = self.model
        return model if model.locality is None else replace(model, locality=None, parent=model.unpicked)

    def pick(self, target: Any) -> tuple[Model, Any]:
        if self.count is None:
            return self.model, target
        if not isinstance(target, tuple | list) or len(target) != 2:
            raise InputError(
                f"The target is {target!r}, but the model predicts for {self.count} {self.things}. Pass target="
                f"({self.things[:-1]}, class), or ({self.things[:-1]}, None) for the predicted class."
            )
        return self.at(int(target[0])), target[1]

    def split(self, target: Any) -> list[tuple[Model, Any]]:
        if self.count is None or self.things != "graphs" or isinstance(target, tuple):
            return [self.pick(target)]
        classes = [None] * self.count if target is None else as_target(self.model, target, self.count).tolist()
        return [(self.at(graph), label) for graph, label in enumerate(classes)]

    def select(self, target: Any, order: Tensor) -> tuple[Any, Tensor, bool]:
        if self.count is None or not isinstance(target, tuple):
            return target, order, False
        named = torch.as_tensor(target[0]).reshape(-1).cpu()
        # A mask, such as a graph's test nodes, says what to sample from.
        masked = named.dtype == torch.bool and len(named) == self.count
        order = order[named[order]] if masked else named
        if order.dtype not in (torch.int32, torch.int64) or not len(order) or len(order.unique()) < len(order):
            raise InputError(f"The target must list nodes, each once, or be a mask over all {self.count} of them.")
        # Both ends are tried, so that a node which the graph lacks is refused before any search.
        for node in order.aminmax():
            self.at(int(node))
        return target[1], order.long(), not masked

    def localise(self, x: Tensor, explainer: Any, space: EditSpace | None = None) -> tuple[Model, Tensor, Any, Any]:
        model = self.model
        # Random draws depend on the number of nodes, and a replay without the graph could not cut it in the same way.
        usable = _is_local(explainer, x) and (not explainer.random or model.schema.structure is not None)
        part = model.part() if usable and (space is None or type(space) is Box) else model
        if part is model or not isinstance(schema := part.schema, SubgraphSchema):
            return model, x, explainer, space
        if isinstance(space, Box):
            limits = space.epsilon, space.low, space.high, space.step
            box = Box(*(values.view(model.schema.shape)[schema.nodes].flatten() for values in limits))
            space = box.without(schema.fixed.repeat_interleave(schema.width))
        return part, x[:, schema.nodes], _on_nodes(explainer, schema.nodes.cpu(), x.shape[1:]), space

    def refuted(
        self, x: Tensor, constraint: OutputConstraint, witnesses: Sequence[PartWitness], *, invisible: bool
    ) -> list[int]:
        return refuted(self.model, x, constraint, witnesses, invisible=invisible)


def nodes_of(model: Model) -> Nodes | None:
    return Nodes(model) if isinstance(model, GraphModel) else None


def _is_local(explainer: Explainer, x: Tensor) -> bool:
    if isinstance(explainer, Canonical):
        # A filter that mixes the nodes needs all of them.
        by_node = explainer.filter.read is not None and explainer.filter.order is None
        return by_node and len(explainer.filter.mean) == x.shape[-1] and _is_local(explainer.inner, x)
    if isinstance(explainer, SmoothGrad):
        return explainer.covariance is None and explainer.directions is None
    return isinstance(explainer, _LOCAL_EXPLAINERS)


def _on_nodes(explainer: Explainer, nodes: Tensor, shape: torch.Size) -> Explainer:
    """The explainer for some rows of node features of this shape, with those rows of its baseline or the like."""
    if isinstance(explainer, Canonical):
        kept = None if explainer.filter.kept is None else explainer.filter.kept.view(shape)[nodes].flatten()
        inner = _on_nodes(explainer.inner, nodes, shape)
        return replace(explainer, inner=inner, filter=replace(explainer.filter, kept=kept))
    changes: dict[str, Any] = {
        name: as_tensor(value, name)[..., nodes, :]
        for name, value in vars(explainer).items()
        if tuple(getattr(value, "shape", ()))[-2:] == shape
    }
    return replace(explainer, **changes)
