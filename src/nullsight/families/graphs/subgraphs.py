"""Asking a question of only the subgraph that a prediction depends on, and confirming the answer on the whole graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.constraint import Hold
from nullsight.core.derivatives import derivative
from nullsight.core.models.model import Model, evaluate
from nullsight.families.graphs.schema import SubgraphSchema

# Rounding may tip a ReLU, and so change a gradient a little. A missing edge or a wrong degree changes it by far more.
_GRADIENTS_AGREE = 0.05
# An edit that the model cannot see still moves outputs by this share of the largest, since storing it rounds it.
_UNSEEN = 1e-4


@dataclass(frozen=True)
class Edit:
    """A witness that was found for the prediction `row`, of the class `target`, on the subgraph's model `part`."""

    row: int
    part: Model
    inputs: Tensor
    target: Tensor

    @property
    def nodes(self) -> Tensor:
        """Which rows of the graph's features `inputs` holds, [nodes]."""
        assert isinstance(self.part.schema, SubgraphSchema)
        return self.part.schema.nodes

    @property
    def free(self) -> Tensor:
        """Which of those may be edited."""
        assert isinstance(self.part.schema, SubgraphSchema)
        return ~self.part.schema.fixed


def refuted(model: Model, x: Tensor, hold: Hold, edits: Sequence[Edit], *, invisible: bool) -> list[int]:
    """The rows of the edits for which the whole graph does not keep its output, or has another gradient than the part.

    An `invisible` edit must keep the output of every node. Edits that share no node cannot affect each other's
    predictions, so they are made together: on a large graph, one pass serves for many.
    """
    if not edits:
        return []
    model = model.unpicked
    clean, found = evaluate(model, x).view(-1, model.task.outputs), []
    for group in _apart(edits):
        at = x.clone()
        for edit in group:
            at[:, edit.nodes[edit.free]] = edit.inputs[:, edit.free]
        rows = [edit.row for edit in group]
        with torch.enable_grad():
            logits = model.logits(at.requires_grad_()).view_as(clean)
            scores = model.task.pick(logits[rows], torch.cat([edit.target for edit in group]))
            slope = derivative(scores, at, graph=False, last=True)
        logits = logits.detach()
        held = hold.drift(model.task, clean[rows], logits[rows]) <= hold.tolerance
        if invisible:
            held &= (logits - clean).abs().max() <= _UNSEEN * clean.abs().max()
        found += [edit.row for edit, kept in zip(group, held, strict=True) if not (kept and _agrees(edit, slope))]
    return found


def _apart(edits: Sequence[Edit]) -> Iterator[list[Edit]]:
    """The edits in groups, within which no two may change the same node."""
    groups: list[tuple[set[int], list[Edit]]] = []
    for edit in edits:
        nodes = set(edit.nodes[edit.free].tolist())
        if (group := next((each for each in groups if each[0].isdisjoint(nodes)), None)) is None:
            groups.append(group := (set(), []))
        group[0].update(nodes)
        group[1].append(edit)
    return (members for _, members in groups)


def _agrees(edit: Edit, slope: Tensor) -> bool:
    with torch.enable_grad():
        at = edit.inputs.clone().requires_grad_()
        own = derivative(edit.part.score(at, edit.target), at, graph=False, last=True)[:, edit.free]
    return bool((slope[:, edit.nodes[edit.free]] - own).norm() <= _GRADIENTS_AGREE * own.norm())
