"""Which rows an audit tests, and in what chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.audits.chunks import Chunk, Job
from nullsight.data.inputs import as_batch
from nullsight.errors import InputError
from nullsight.files.images import ImageFiles
from nullsight.models.model import Model, is_large, predict
from nullsight.models.targets import as_target
from nullsight.verifier.case import Scenario

_FIRST_LOOK = 32


def shuffled(total: int, seed: int) -> Tensor:
    """All rows in a seeded order, so that any first part of it is a random sample."""
    return torch.from_numpy(np.random.default_rng(seed).permutation(total))


def first_look(inputs: Any, seed: int) -> Any:
    """The inputs themselves or, of image files that are read on demand, enough to infer a threat from."""
    return inputs[shuffled(len(inputs), seed)[:_FIRST_LOOK].tolist()] if isinstance(inputs, ImageFiles) else inputs


@dataclass(frozen=True, eq=False)
class Sample:
    """`indices` are the audited rows among the user's `total`; for a model of a graph's nodes, they are nodes."""

    scenario: Scenario
    files: Any
    indices: Tensor
    total: int
    classes: Tensor | None

    @classmethod
    def draw(
        cls, scenario: Scenario, inputs: Any, target: Any, rows: int | str | None, seed: int, *, slow: bool
    ) -> "Sample":
        network, x = scenario.network, scenario.x
        files = inputs if isinstance(inputs, ImageFiles) else None
        total = network.nodes or len(x if files is None else files)
        order = shuffled(total, seed)
        if network.nodes is not None:
            if len(x) > 1:
                raise InputError(f"The inputs are {len(x)} graphs with an output for each node. Audit one at a time.")
            if isinstance(target, tuple):
                order, target, rows = torch.as_tensor(target[0]).reshape(-1), target[1], rows or "all"
        if rows is None:
            rows = 10 if is_large(x) else 100 if slow or x.dim() > 2 else 1000
        if rows != "all" and (not isinstance(rows, int | np.integer) or rows < 1):
            raise InputError(f"rows is {rows!r}; expected a whole number of at least 1, or 'all'.")
        indices = order if isinstance(rows, str) else order[:rows]
        first = network if network.nodes is None else network.at(int(indices[0]))
        classes = None if target is None else as_target(first, predict(first, x[:1]), target, total)
        return cls(scenario, files, indices, total, classes)

    def parts(self) -> tuple[Tensor, ...]:
        """The chunks' rows. They depend on the data alone, and so the results do not depend on the workers."""
        x = self.scenario.x
        size = 1 if self.scenario.network.graph else 4 if is_large(x) else 250 if x.dim() == 2 else 50
        return self.indices.split(size)

    def chunk(self, task: Job, indices: Tensor) -> Chunk:
        network, x = self.inputs(indices)
        return Chunk(task, network, x, None if self.classes is None else self.classes[indices], indices)

    def inputs(self, indices: Tensor) -> tuple[Model, Tensor]:
        network = self.scenario.network
        if network.nodes is not None:
            return network.at(int(indices[0])), self.scenario.x
        if self.files is not None:
            return network, as_batch(self.files[indices.tolist()], network.module).values
        return network, self.scenario.x[indices]

    def contents(self) -> Iterator[Any]:
        """What identifies the data."""
        if self.files is None:
            yield self.scenario.x
        else:
            yield from (self.files.paths[index].read_bytes() for index in self.indices.tolist())
        yield self.scenario.names
