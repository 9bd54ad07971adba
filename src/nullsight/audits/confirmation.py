"""Confirming, on the whole graph, the witnesses that an audit found on subgraphs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import torch

from nullsight.audits.chunks import Chunk, Outcome, audit_chunk
from nullsight.core.instances import PartWitness, instances_of
from nullsight.reports.attributions import SubgraphWitnesses, Witnesses
from nullsight.request import ResolvedAudit

# So many nodes' witnesses wait for one pass over the whole graph.
_TOGETHER = 64

Finished = tuple[Chunk, dict[str, Outcome]]


def confirmed(finished: Iterable[Finished], setup: ResolvedAudit) -> Iterator[Finished]:
    """The same chunks, with those whose witness the whole graph refutes audited again on the whole graph."""
    waiting = iter(finished)
    while batch := list(islice(waiting, _TOGETHER if instances_of(setup.model).undivided() is not setup.model else 1)):
        wrong = set()
        for scope in {scope for _, outcomes in batch for scope in outcomes}:
            witnesses = [outcomes[scope].witnesses for _, outcomes in batch if scope in outcomes]
            wrong.update(refuted_witnesses(setup, witnesses, scope))
        for chunk, outcomes in batch:
            again = int(chunk.indices[0]) in wrong
            final = audit_chunk(replace(chunk, model=instances_of(chunk.model).undivided())) if again else outcomes
            yield (
                chunk,
                {
                    scope: replace(outcome, witnesses=_stored(outcome.witnesses, chunk))
                    for scope, outcome in final.items()
                },
            )


def _stored(witnesses: Witnesses, chunk: Chunk) -> Witnesses:
    """A model that holds its own graph is verified from the witnesses alone, so they must have all of its nodes."""
    schema, many = chunk.model.schema, instances_of(chunk.model).count
    if many is None or not schema.stored()["needs_graph"]:
        return witnesses.on(chunk.x[0]) if isinstance(witnesses, SubgraphWitnesses) else witnesses
    if type(witnesses) is Witnesses and witnesses.attributions.shape == witnesses.inputs.shape:
        return SubgraphWitnesses(**vars(witnesses), nodes=torch.arange(schema.shape[0]).repeat(len(witnesses), 1))
    return witnesses


def refuted_witnesses(setup: ResolvedAudit, stored: Iterable[Witnesses], scope: str) -> list[int]:
    """The rows of those that were found on subgraphs, and do not stand on the whole graph."""
    instances, x = instances_of(setup.model), setup.x
    edits = [
        PartWitness(row, instances.part(row), single.inputs.to(x), single.targets.to(x.device))
        for witnesses in stored
        if isinstance(witnesses, SubgraphWitnesses)
        for place, row in enumerate(witnesses.rows.tolist())
        if (single := witnesses.take(slice(place, place + 1)).trimmed()).inputs.shape != x.shape
    ]
    return instances.refuted(x, setup.constraint, edits, invisible=scope == "symmetry")
