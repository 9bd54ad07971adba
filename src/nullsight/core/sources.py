"""Inputs that are not in memory as one batch: datasets, loaders and folders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from nullsight.core.inputs import as_tensor
from nullsight.errors import InputError
from nullsight.limits import DATA_BYTES
from nullsight.registry import families, first

# A dataset up to this size is read whole, so that its statistics are those of all its rows.
_IN_MEMORY = 2**28


class OnDemand(ABC):
    """Rows that are read only when they are asked for: `rows[[0, 7]]` is a batch of two."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: Any) -> Tensor: ...

    def content(self, index: int) -> bytes | Tensor:
        """What identifies one row."""
        return self[[index]]


@dataclass(frozen=True)
class _Dataset(OnDemand):
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Sequence[int]) -> Tensor:
        return torch.stack([_inputs_of(self.dataset[row]) for row in index])


def open_source(inputs: Any, *, lazy: bool = False) -> Any:
    """The inputs of a `Dataset` or `DataLoader` of x or (x, y), as a batch or, if `lazy` and large, on demand."""
    if (opened := first(family.source(inputs) for family in families())) is not None:
        return opened
    if isinstance(inputs, data.DataLoader):
        # A shuffled order would differ from call to call, and no row's number would mean anything.
        dataset: Any = inputs.dataset
        sampler = inputs.sampler
        if isinstance(sampler, data.SubsetRandomSampler):
            dataset = data.Subset(dataset, sampler.indices)
        elif not isinstance(sampler, data.RandomSampler | data.WeightedRandomSampler):
            dataset = dataset if isinstance(sampler, data.SequentialSampler) else None
        if dataset is not None and inputs.collate_fn is data.default_collate:
            return open_source(dataset, lazy=lazy)
        if dataset is not None and inputs.batch_size:
            inputs = data.DataLoader(dataset, inputs.batch_size, collate_fn=inputs.collate_fn)
        return _gathered(map(_inputs_of, inputs))
    if isinstance(inputs, data.IterableDataset):
        return _gathered(_inputs_of(sample)[None] for sample in inputs)
    if isinstance(inputs, data.Dataset):
        rows = _Dataset(inputs)
        large = lazy and len(rows) and len(rows) * rows[[0]].nbytes > _IN_MEMORY
        return rows if large else _gathered(rows[[row]] for row in range(len(rows)))
    return inputs


def _inputs_of(item: Any) -> Tensor:
    return as_tensor(item[0] if isinstance(item, tuple | list) else item, "dataset's inputs")


def _gathered(batches: Any) -> Tensor:
    parts, size = [], 0
    for batch in batches:
        parts.append(batch)
        if (size := size + batch.nbytes) > DATA_BYTES:
            raise InputError(f"The dataset holds over {DATA_BYTES / 2**30:g} GiB. Pass a subset of it.")
    if len({part.shape[1:] for part in parts}) != 1:
        raise InputError("The dataset is empty, or its inputs have several shapes. Give them one.")
    return torch.cat(parts)
