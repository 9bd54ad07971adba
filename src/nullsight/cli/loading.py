"""Opening what the command line names: a model on a device, explainers, a cluster."""

import inspect
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nullsight.errors import InputError, require
from nullsight.files.factory import import_object
from nullsight.files.models import load_model


def open_model(spec: str, weights: Path | None, device: str | None, *, trust: bool) -> nn.Module:
    """The model on `device`, or else on CUDA if there is one."""
    name = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device is {name!r}, which cannot be used here: {error}") from error
    return load_model(spec, weights=weights, trust=trust).to(name)


def open_explainer(spec: str, **offered: Any) -> Any:
    """A short name as it is. For `module:factory`, what the factory makes from the arguments that it names.

    A function of three arguments is taken to be an explainer itself.
    """
    if ":" not in spec:
        return spec
    factory = import_object(spec)
    if not (inspect.isfunction(factory) or inspect.isclass(factory)):
        return factory
    parameters = inspect.signature(factory).parameters
    needed = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
    if len(needed) == 3:
        return factory
    if len(needed) > len(offered):
        raise InputError(
            f"{spec} takes {len(needed)} arguments; expected a factory of (), (model) or (model, reference)."
        )
    spare = iter(value for name, value in offered.items() if name not in needed)
    return factory(*(offered[name] if name in offered else next(spare) for name in needed))


@contextmanager
def open_cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    distributed = require("distributed")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        yield client.get_executor(pure=False)
