"""`ns.symmetry`: the group P_W ⋉ ker W of a model, and the algebraic paper's moves inside it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.inputs import as_tensor
from nullsight.core.models.model import predict, require_gradients, rows_per_pass
from nullsight.core.models.opening import open_model
from nullsight.core.threat import Threat
from nullsight.errors import InputError
from nullsight.families.networks.passes.layers import Layer, find_layer
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.elements import Generator
from nullsight.families.networks.symmetry.kernels import Kernel
from nullsight.families.networks.symmetry.programmes.polytope import Programme, maximise

Norm = float | str
Bounds = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class Symmetry:
    """The moves that leave every activation of a model unchanged. `shape` is that of one input.

    Every method takes a batch of inputs, or a single one, and returns the same shape and dtype.
    """

    kernel: Kernel
    shape: torch.Size
    device: torch.device

    def __repr__(self) -> str:
        return f"Symmetry(dim={self.dim} of {self.kernel.columns})"

    @property
    def dim(self) -> int:
        """The dimension of ker W for one input; 0 if there is none."""
        return self.kernel.dim

    @property
    def exact(self) -> bool:
        """False where `dim` is only a lower bound (a large graph) or an estimate (a large, doubly deficient W)."""
        return self.kernel.complete and self.kernel.counted and not self.kernel.branched

    @property
    def spectrum(self) -> Tensor:
        """W's singular values over the largest, descending. Small ones that are not zero are a near-kernel."""
        return self.kernel.spectrum

    def project(self, v: Any) -> Tensor:
        """The orthogonal projection onto ker W."""
        v, flat = self._flat(v)
        return self.kernel.project(flat).reshape(v.shape).to(v)

    def translate(
        self, x: Any, epsilon: float, seed: int = 0, *, norm: Norm = "inf", bounds: Bounds | None = None
    ) -> Tensor:
        """Algorithm 2: add a random vector of ker W of size `epsilon`, or the nearest one that stays in `bounds`."""
        x, flat = self._flat(x)
        return self._shift(x, flat, self._random(flat, seed), epsilon, norm, bounds, stretch=True)

    def resemble(
        self, x: Any, other: Any, epsilon: float, *, norm: Norm = "inf", bounds: Bounds | None = None
    ) -> Tensor:
        """Eq 24, corrected: move towards the point of x's orbit that is nearest to `other`, by at most `epsilon`."""
        x, flat = self._flat(x)
        toward = self._flat(other)[1]
        if len(toward) not in (1, len(flat)):
            raise InputError(f"`other` has {len(toward)} rows for {len(flat)} inputs. Pass one, or one each.")
        return self._shift(x, flat, self.kernel.project(toward - flat), epsilon, norm, bounds, stretch=False)

    def rotate(self, x: Any, epsilon: float, seed: int = 0, *, norm: Norm = "inf") -> Tensor:
        """Algorithm 1, corrected: turn x's kernel part in a random plane of ker W, as far as `epsilon` allows.

        The length of x is kept. Where dim < 2, or x has no kernel part, x comes back unchanged.
        """
        x, flat = self._flat(x)
        order = _order(norm, epsilon)
        if self.dim < 2:
            return x.clone()
        part, across = self.kernel.project(flat), self._random(flat, seed)
        radius = part.norm(dim=1, keepdim=True)
        across = across - part * ((across * part).sum(1, keepdim=True) / radius**2).nan_to_num()
        across = across * radius / across.norm(dim=1, keepdim=True)

        def move(angle: Tensor) -> Tensor:
            return (angle.cos() - 1) * part + angle.sin() * across

        low, high = torch.zeros_like(radius), torch.full_like(radius, math.pi)
        budget = self._inside(x, flat, epsilon, order)
        for _ in range(40):
            middle = (low + high) / 2
            fits = move(middle).norm(order, dim=1, keepdim=True) <= budget
            low, high = middle.where(fits, low), high.where(fits, middle)
        return (flat + move(low)).reshape(x.shape).to(x)

    def generator(self, y: Any = None, z: Any = None, *, shift: Any = None) -> Generator:
        """Σ yᵢzᵢᵀ + shift in the Lie algebra (Thm 4.3, corrected). `y` and `shift` are projected onto ker W."""
        none = torch.zeros(0, self.kernel.columns, dtype=torch.float64, device=self.device)
        left = none if y is None else self.kernel.project(self._flat(y)[1])
        right = none if z is None else self._flat(z)[1]
        if len(left) != len(right):
            raise InputError(f"A generator pairs each y with a z, but there are {len(left)} and {len(right)}.")
        return Generator(left, right, (none if shift is None else self.kernel.project(self._flat(shift)[1])).sum(0))

    def rotation(self, p: Any, y: Any) -> Generator:
        """The generator pyᵀ − ypᵀ of a rotation (Prop 4.5, corrected). Both vectors are projected onto ker W."""
        p, y = (self.kernel.project(self._flat(v)[1]) for v in (p, y))
        return Generator(torch.cat([p, -y]), torch.cat([y, p]), p.new_zeros(p.shape[1]))

    def _flat(self, v: Any) -> tuple[Tensor, Tensor]:
        v = as_tensor(v, "vectors")
        v = v if v.is_floating_point() else v.to(torch.get_default_dtype())
        if self.shape not in (v.shape, v.shape[1:]) or not v.numel():
            raise InputError(f"Got shape {tuple(v.shape)}; expected a batch of inputs of shape {tuple(self.shape)}.")
        if not v.isfinite().all():
            raise InputError("The vectors hold NaN or infinite values; expected finite numbers.")
        return v, v.reshape(-1, self.kernel.columns).to(self.device, torch.float64)

    def _random(self, flat: Tensor, seed: int) -> Tensor:
        return self.kernel.project(torch.randn(flat.shape, generator=torch.Generator().manual_seed(seed)).to(flat))

    def _inside(self, x: Tensor, flat: Tensor, epsilon: float, order: float) -> Tensor:
        """The budget, less what rounding the result to x's dtype may add."""
        rounding = (flat.norm(order, dim=1, keepdim=True) + epsilon) * torch.finfo(x.dtype).eps / 2
        return (epsilon - rounding).clamp_min(0)

    def _shift(
        self, x: Tensor, flat: Tensor, move: Tensor, epsilon: float, norm: Norm, bounds: Bounds | None, *, stretch: bool
    ) -> Tensor:
        order = _order(norm, epsilon)
        budget = self._inside(x, flat, epsilon, order)
        factor = (budget / move.norm(order, dim=1, keepdim=True)).nan_to_num(0, 0, 0)
        move = move * (factor if stretch else factor.clamp_max(1))
        if bounds is not None:
            lo, hi = (end.to(flat).expand(self.shape).flatten() - flat for end in Threat(0, bounds=bounds).ends())
            if (lo > 1e-6).any() or (hi < -1e-6).any():
                raise InputError(f"The inputs lie outside the bounds {bounds}. Widen the bounds, or scale the inputs.")
            # Clipping would leave the kernel, so this projects onto the kernel and the box at once.
            lo, hi = torch.maximum(lo.clamp_max(0), -budget), torch.minimum(hi.clamp_min(0), budget)
            move = maximise(self.kernel, Programme(move, torch.ones_like(move)), lo, hi, accuracy=1e-5).move
            move = move * (budget / move.norm(order, dim=1, keepdim=True)).nan_to_num(0, 1, 0).clamp_max(1)
        return (flat + move).reshape(x.shape).to(x)


def _order(norm: Norm, epsilon: float) -> float:
    if torch.as_tensor(epsilon).numel() != 1 or not 0 <= epsilon < math.inf:
        raise InputError(f"epsilon is {epsilon}; expected one finite number that is not negative.")
    if norm not in (2, "inf", math.inf):
        raise InputError(f"norm is {norm!r}; expected 2 or 'inf'.")
    return float(norm)


def symmetry(model: Any, x: Any, *, layer: Layer | None = None) -> Symmetry:
    """The exact symmetry group of `model`, found by tracing it on the example inputs `x` and confirmed on them.

    With `layer`, it is the group of what follows that layer, and acts on the layer's output.
    """
    with open_model(model, x) as (opened, batch):
        require_gradients(opened, "ns.symmetry")
        predict(opened, batch[: min(2, rows_per_pass(batch))])
        kernel, shape = discover(opened, batch, None if layer is None else find_layer(opened.module, layer))
    return Symmetry(kernel, shape, batch.device)
