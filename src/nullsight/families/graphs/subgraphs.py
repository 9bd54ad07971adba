"""Confirming on the whole graph the witnesses that were found on subgraphs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nullsight.core.constraint import OutputConstraint
from nullsight.core.derivatives import derivative
from nullsight.core.instances import PartWitness
from nullsight.core.models.model import evaluate
from nullsight.families.graphs.model import GraphModel
from nullsight.families.graphs.schema import SubgraphSchema

# Rounding may tip a ReLU, and so change a gradient a little. A missing edge or a wrong degree changes it by far more.
_GRADIENTS_AGREE = 0.05
# An edit that the model cannot see still moves outputs by this share of the largest, since storing it rounds it.
_UNSEEN = 1e-4


def refuted(
    model: GraphModel, x: Tensor, constraint: OutputConstraint, edits: Sequence[PartWitness], *, invisible: bool
) -> list[int]:
    """The rows of the edits for which the whole graph does not keep its output, or has another gradient than the part.

    An `invisible` edit must keep the output of every node. Edits that share no node cannot affect each other's
    predictions, so they are made together: on a large graph, one pass serves for many.
    """
    if not edits:
        return []
    model = model.unpicked
    clean, failed = evaluate(model, x).view(-1, model.task.outputs), []
    for group in _apart(edits):
        at = x.clone()
        for edit in group:
            at[:, _edited_nodes(edit)] = edit.inputs[:, _free(edit)]
        rows = [edit.instance for edit in group]
        with torch.enable_grad():
            logits = model.logits(at.requires_grad_()).view_as(clean)
            scores = model.task.pick(logits[rows], torch.cat([edit.target for edit in group]))
            slope = derivative(scores, at, graph=False, last=True)
        logits = logits.detach()
        held = constraint.drift(model.task, clean[rows], logits[rows]) <= constraint.tolerance
        if invisible:
            held &= (logits - clean).abs().max() <= _UNSEEN * clean.abs().max()
        failed += [edit.instance for edit, kept in zip(group, held, strict=True) if not (kept and _agrees(edit, slope))]
    return failed


def _apart(edits: Sequence[PartWitness]) -> Iterator[list[PartWitness]]:
    """The edits in groups, within which no two may change the same node."""
    groups: list[tuple[set[int], list[PartWitness]]] = []
    for edit in edits:
        nodes = set(_edited_nodes(edit).tolist())
        if (group := next((pair for pair in groups if pair[0].isdisjoint(nodes)), None)) is None:
            groups.append(group := (set(), []))
        group[0].update(nodes)
        group[1].append(edit)
    return (members for _, members in groups)


def _agrees(edit: PartWitness, slope: Tensor) -> bool:
    with torch.enable_grad():
        at = edit.inputs.clone().requires_grad_()
        own = derivative(edit.part.score(at, edit.target), at, graph=False, last=True)[:, _free(edit)]
    return bool((slope[:, _edited_nodes(edit)] - own).norm() <= _GRADIENTS_AGREE * own.norm())


def _free(edit: PartWitness) -> Tensor:
    """The mask of the subgraph's nodes that may be edited."""
    assert isinstance(edit.part.schema, SubgraphSchema)
    return ~edit.part.schema.fixed


def _edited_nodes(edit: PartWitness) -> Tensor:
    """The editable nodes' numbers in the whole graph."""
    assert isinstance(edit.part.schema, SubgraphSchema)
    return edit.part.schema.nodes[_free(edit)]
