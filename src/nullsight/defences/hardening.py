"""`ns.harden`: explain a cleaned-up input, which a forger has less hold on."""

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nullsight.data.inputs import as_batch, feature_mask
from nullsight.defences.canonical import Filter, canonical_filter
from nullsight.defences.population import Population, categorical
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer, Response
from nullsight.explainers.foreign import adopt
from nullsight.models.adapted import adapt
from nullsight.models.network import Network, open_network, predict
from nullsight.symmetries.discovery import discover
from nullsight.symmetries.kernels import Blocks, Kernel

METHODS = ("canonical", "denoise")
_NOISE = 0.5


@dataclass(frozen=True, eq=False)
class Hardened(Explainer):
    """`inner`, applied to the input after `filter`."""

    inner: Explainer
    filter: Filter
    _: KW_ONLY
    method: str = "canonical"

    uses_gradients = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"hardened-{self.inner.name}"

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.inner.differentiable

    @property
    def response(self) -> Response:
        return "invariant" if self.method == "canonical" and self.repeatable else "other"

    @property
    def second_order(self) -> bool:
        return self.inner.second_order

    @property
    def random(self) -> bool:
        return self.inner.random

    @property
    def repeatable(self) -> bool:
        return self.inner.repeatable

    @property
    def queries(self) -> int:
        return self.inner.queries

    def attribute(self, network: Network, x: Tensor, target: Tensor) -> Tensor:
        if x[0].numel() % len(self.filter.mean):
            raise InputError(f"This explainer was hardened for other inputs than those of shape {tuple(x.shape[1:])}.")
        inner = self.inner if self.seed == self.inner.seed else replace(self.inner, seed=self.seed)
        return inner.explain(network, self.filter(network, x), target)

    def prepare(self, network: Network, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return replace(self, inner=self.inner.prepare(network, x, target, reference))

    def guide(self, x: Tensor) -> Explainer:
        guide = self.inner.guide(x)
        return self if guide is self.inner else replace(self, inner=guide, seed=guide.seed)

    def save(self, path: str | Path) -> None:
        """Write the filter, which holds the reference data's mean and covariance but none of its rows."""
        tensors = {
            name: part.cpu().contiguous().clone() for name, part in vars(self.filter).items() if part is not None
        }
        safetensors.torch.save_file(tensors, path, {"format": "nullsight-hardened-1", "method": self.method})


def load_hardened(path: str | Path, explainer: Any) -> Hardened:
    """`explainer` behind the filter that `Hardened.save` wrote. It serves only the model that it was made for."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, parts = file.metadata() or {}, {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Could not read a hardened explainer from {path}: {error}") from error
    if metadata.get("format") != "nullsight-hardened-1":
        raise InputError(f"{path} was not written by a hardened explainer's save().")
    inner = adopt(explainer)
    loaded = Filter(parts["mean"], *(parts.get(name) for name in ("read", "write", "order", "kept")))
    return Hardened(inner, loaded, method=metadata["method"], seed=inner.seed)


def harden(explainer: Any, model: Any, reference: Any, *, frozen: Any = None, method: str = "canonical") -> Hardened:
    """An explainer that is harder to forge than `explainer`. Check its fidelity before you ship it; an audit does.

    `canonical` explains the likeliest input that the model cannot tell from the given one. No move in the kernel can
    change that explanation, and it still sums to the same output; other moves can. `denoise` pulls the input towards
    the reference data, which blunts any move but changes the output that is explained. Categorical columns, and those
    in `frozen`, are left as they are.
    """
    if method not in METHODS:
        raise InputError(f"method is {method!r}; expected one of {', '.join(map(repr, METHODS))}.")
    model = adapt(model)
    batch = as_batch(reference, model, what="reference data")
    with open_network(model, batch.values) as (network, rows):
        predict(network, rows[:2])
        shape = rows.shape[1:]
        kept = categorical(rows) | feature_mask(list(batch.categories), shape, batch.names, "categories")
        if frozen is not None:
            kept = kept | feature_mask(frozen, shape, batch.names, "frozen")
        kernel = discover(network, rows)[0] if method == "canonical" else None
        return hardened(adopt(explainer), kernel, rows, kept.flatten().to(rows.device))


def hardened(explainer: Explainer, kernel: Kernel | None, reference: Tensor, kept: Tensor) -> Hardened:
    """The canonical fix for this kernel or, without one, the denoising fix."""
    if kernel is None:
        population = Population.fit(reference.flatten(1))
        made = Filter(population.mean, *population.denoised(_NOISE), None, kept if kept.any() else None)
        return Hardened(explainer, made, method="denoise", seed=explainer.seed)
    if not kernel.dim:
        one = torch.ones(1, 1, dtype=torch.float64)
        return Hardened(explainer, Filter(0 * one[0], one, one, None, None), seed=explainer.seed)
    if isinstance(kernel, Blocks) and kernel.rank * kernel.blocks <= 1:
        raise InputError(
            "The model reads its input through a single direction (its first layer has rank 1), so the canonical "
            "point would give every input the same ranking of features. This fix does not suit it."
        )
    if kept.any() and not isinstance(kernel, Blocks):
        raise InputError("Features cannot be frozen in the canonical point of a large overlapping convolution.")
    return Hardened(explainer, canonical_filter(kernel, reference, kept)[0], seed=explainer.seed)
