"""Which rows an audit tests, and in what chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.audits.chunks import Chunk, Job
from nullsight.core.instances import instances_of
from nullsight.core.models.model import Model, predict
from nullsight.core.sources import OnDemand
from nullsight.errors import InputError
from nullsight.request import ResolvedAudit

# Enough rows to infer a threat from, of inputs that are read on demand.
_FIRST_LOOK = 32
_SLOW_SAMPLE = 100


def shuffled(total: int, seed: int) -> Tensor:
    """All rows in a seeded order, so that any first part of it is a random sample."""
    return torch.from_numpy(np.random.default_rng(seed).permutation(total))


def first_look(inputs: Any, seed: int) -> Any:
    """The inputs themselves, or a few of those that are read on demand."""
    return inputs[shuffled(len(inputs), abs(seed))[:_FIRST_LOOK].tolist()] if isinstance(inputs, OnDemand) else inputs


@dataclass(frozen=True, eq=False)
class Sample:
    """`indices` are the audited rows among the user's `total`; for a model of a graph's nodes, they are nodes."""

    setup: ResolvedAudit
    source: OnDemand | None
    indices: Tensor
    total: int
    classes: Tensor | None
    # Whether the rows that the goal concerns ran out before the sample was full.
    complete: bool = False

    @classmethod
    def draw(cls, setup: ResolvedAudit, inputs: Any, target: Any, rows: Any, *, slow: bool) -> Sample:
        model, x = setup.model, setup.x
        source = inputs if isinstance(inputs, OnDemand) else None
        instances = instances_of(model)
        if instances.count is not None and len(x) > 1:
            raise InputError(f"The inputs are {len(x)} graphs with an output for each node. Audit one at a time.")
        total = instances.count or len(x if source is None else source)
        target, order, named = instances.select(target, shuffled(total, setup.seed))
        rows = (rows or "all") if named else rows
        if rows is None:
            rows = min(model.schema.sample_size, _SLOW_SAMPLE if slow else total)
        if listed := isinstance(rows, list):
            if not rows or len(set(rows) & set(range(total))) < len(rows):
                raise InputError(f"rows lists positions; expected each to occur once, from 0 to {total - 1}.")
            order, rows = order[torch.isin(order, torch.tensor(rows))], "all"
        if rows != "all" and (not isinstance(rows, int | np.integer) or rows < 1):
            raise InputError(f"rows is {rows!r}; expected a whole number of at least 1, a list of positions, or 'all'.")
        everything = cls(setup, source, order, total, setup.classes(model, target, total))
        count = len(order) if isinstance(rows, str) else int(rows)
        indices = order[:count] if setup.goal.concerns is None else everything._concerned(count)
        return cls(setup, source, indices, total, everything.classes, len(indices) < count and not listed)

    def parts(self, size: int | None = None) -> tuple[Tensor, ...]:
        """The chunks' rows. They depend on the data alone, and so the results do not depend on the workers."""
        return self.indices.split(size or self.setup.model.schema.chunk_size)

    def chunk(self, job: Job, indices: Tensor) -> Chunk:
        return Chunk(job, *self.inputs(indices), None if self.classes is None else self.classes[indices], indices)

    def inputs(self, indices: Tensor) -> tuple[Model, Tensor]:
        model, x = self.setup.model, self.setup.x
        if (instances := instances_of(model)).count is not None:
            return instances.at(int(indices[0])), x
        return model, x[indices] if self.source is None else model.schema.encode(self.source[indices.tolist()])

    def contents(self) -> Iterator[Any]:
        """The values that identify the data."""
        if self.source is None:
            yield self.setup.x
        else:
            yield from (self.source.content(index) for index in self.indices.tolist())

    def _concerned(self, count: int) -> Tensor:
        """The first `count` rows that get the class which the goal concerns."""
        assert self.classes is not None
        concerned = []
        for part in self.parts(2048 if self.setup.model.schema.tabular else None):
            model, x = self.inputs(part)
            concerned.append(part[model.task.gives(predict(model, x), self.classes[part]).cpu()])
            if sum(map(len, concerned)) >= count:
                break
        if not len(rows := torch.cat(concerned)[:count]):
            raise InputError(
                f"None of the {self.total} rows gets the class {self.setup.goal.concerns!r}, which the goal "
                "concerns. "
                "Check which class is the adverse one, and the model's cut-off."
            )
        return rows


def as_rows(rows: Any) -> Any:
    """The option `rows`, with positions in any kind of sequence as a list."""
    return np.asarray(rows).ravel().tolist() if np.ndim(rows) else rows
