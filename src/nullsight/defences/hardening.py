"""`ns.harden`: explainers that a forger has less hold on."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from nullsight.data.inputs import as_batch, feature_mask
from nullsight.defences.canonical import Filter, canonical_filter
from nullsight.defences.population import categorical
from nullsight.defences.wrappers import FORMAT, Canonical, Hardened, Smooth
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer
from nullsight.explainers.foreign.libraries import adopt
from nullsight.models.adapted import adapt
from nullsight.models.model import open_network, predict
from nullsight.symmetries.discovery import discover
from nullsight.symmetries.kernels import Blocks, Kernel

_NOISE = 0.5


def harden(explainer: Any, model: Any, reference: Any, *, frozen: Any = None, method: str = "canonical") -> Hardened:
    """Wrap `explainer` in a defence. Audit the result before you ship it: each defence has a cost.

    `canonical` explains the likeliest input that the model cannot tell from the given one. No move in the kernel can
    change that explanation, and it still sums to the same output; but other moves can, often more easily than before.
    `smooth` averages over noisy copies of the input, which blunts any move and takes 16 times as long. Categorical
    columns, and those in `frozen`, are left as they are.
    """
    if method not in ("canonical", "smooth"):
        raise InputError(f"method is {method!r}; expected 'canonical' or 'smooth'.")
    model = adapt(model)
    batch = as_batch(reference, model, what="reference data")
    with open_network(model, batch.values) as (network, rows):
        predict(network, rows[:2])
        kept = kept_features(rows, batch.names, list(batch.categories), () if frozen is None else frozen)
        if method == "smooth":
            return smooth(adopt(explainer), rows, kept)
        kernel, _ = discover(network, rows)
        if not kernel.dim:
            warnings.warn(
                "The model has no kernel, so the canonical fix changes nothing. Try method='smooth'.", stacklevel=2
            )
        return canonical(adopt(explainer), kernel, rows, kept)


def kept_features(reference: Tensor, names: Sequence[str] | None, *listed: Any) -> Tensor:
    """The flat mask of what a fix leaves as it is: categorical columns, and the `listed` features."""
    kept = categorical(reference)
    for features in listed:
        kept = kept | feature_mask(features, reference.shape[1:], names, "frozen")
    return kept.flatten().to(reference.device)


def smooth(explainer: Explainer, reference: Tensor, kept: Tensor) -> Smooth:
    if len(reference) < 2:
        raise InputError("Smoothing needs several reference rows, to learn how much each feature varies.")
    return Smooth(explainer, _NOISE * reference.flatten(1).float().std(0) * ~kept, seed=explainer.seed)


def canonical(explainer: Explainer, kernel: Kernel, reference: Tensor, kept: Tensor) -> Canonical:
    """Without a kernel each orbit is one point, and the explainer is unchanged."""
    if not kernel.dim:
        one = torch.ones(1, 1, dtype=torch.float64)
        return Canonical(explainer, Filter(0 * one[0], one, one, None, None), seed=explainer.seed)
    if isinstance(kernel, Blocks) and kernel.rank * kernel.blocks <= 1:
        raise InputError(
            "The model reads its input through a single direction (its first layer has rank 1), so the canonical "
            "point would give every input the same ranking of features. This fix does not suit it."
        )
    if kept.any() and not isinstance(kernel, Blocks):
        raise InputError("Features cannot be frozen in the canonical point of a large overlapping convolution.")
    return Canonical(explainer, canonical_filter(kernel, reference, kept)[0], seed=explainer.seed)


def load_hardened(path: str | Path, explainer: Any) -> Hardened:
    """`explainer` inside the defence that `save` wrote. It serves only the model that it was made for."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, parts = file.metadata() or {}, {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Could not read a hardened explainer from {path}: {error}") from error
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} was not written by a hardened explainer's save().")
    inner = adopt(explainer)
    if metadata["method"] == Smooth.method:
        return Smooth(inner, parts["sigma"], seed=inner.seed)
    loaded = Filter(parts["mean"], *(parts.get(name) for name in ("read", "write", "order", "kept")))
    return Canonical(inner, loaded, seed=inner.seed)
