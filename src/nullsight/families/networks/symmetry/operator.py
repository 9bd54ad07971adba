"""W, the linear part of everything affine that reads the input, as a product and an adjoint."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nullsight.core.derivatives import derivative
from nullsight.families.networks.passes.dispatch import tree_leaves, tree_map
from nullsight.families.networks.symmetry.tracing import LinearStep, Node, Tracer


def _needed(steps: Sequence[LinearStep], pinned: set[int]) -> tuple[list[LinearStep], list[int]]:
    """The pinned nodes that do not follow from other pinned nodes, and the steps that lead to them."""
    settled, outputs = pinned & {0}, sorted(pinned & {0})
    for step in steps:
        if step.reads <= settled:
            settled.update(step.results)
        else:
            outputs += [node for node in step.results if node in pinned]
            settled.update(node for node in step.results if node in pinned)
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if wanted.intersection(step.results):
            wanted |= step.reads
            kept.append(step)
    return kept[::-1], outputs


class Operator:
    """The recorded steps, replayed without their offsets. Maps [rows, columns] to [rows, outputs], in float64.

    Several programs (one for each branch that the model was seen to take) are stacked.
    """

    def __init__(
        self,
        programs: Sequence[tuple[list[LinearStep], list[int]]],
        shape: Sequence[int],
        device: torch.device,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        def convert(leaf: Any) -> Any:
            return leaf.detach().to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        self.programs = [
            ([replace(step, args=tree_map(convert, step.args)) for step in steps], outputs)
            for steps, outputs in programs
        ]
        self.shape, self.device, self.dtype = tuple(shape), device, dtype
        self.columns = math.prod(shape)

    @classmethod
    def from_tracers(cls, tracers: Sequence[Tracer], source: Tensor) -> Operator:
        """`source` is the batch of one input that the tracers followed."""
        return cls([_needed(tracer.steps, tracer.pinned) for tracer in tracers], source.shape[1:], source.device)

    def to(self, dtype: torch.dtype) -> Operator:
        return Operator(self.programs, self.shape, self.device, dtype)

    @cached_property
    def outputs(self) -> int:
        return len(self._one(torch.zeros(self.columns, dtype=self.dtype, device=self.device)))

    @property
    def strides(self) -> set[int]:
        """The strides of its convolutions and poolings, and their product: candidates for a patch size."""
        sizes = []
        for step in self._steps():
            name = getattr(step.function, "__name__", "")
            if name in ("convolution", "avg_pool2d", "im2col"):
                sizes.append(step.args[3 if name == "convolution" else 1][-1])
            elif name == "unfold":
                sizes.append(step.args[2])
        return {*sizes, math.prod(sizes)} if sizes else set()

    def forward(self, v: Tensor) -> Tensor:
        if len(v) == 1 or self._sparse:
            return torch.stack([self._one(row) for row in v])
        return torch.vmap(self._one)(v)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._vjp(y.new_zeros(len(y), self.columns), y)

    def gram(self, v: Tensor) -> Tensor:
        """WᵀWv, at the cost of one product and one adjoint."""
        return self._vjp(v, None)

    def matrix(self) -> Tensor:
        """W as a dense [outputs, columns] matrix, built from its shorter side."""
        short = min(self.outputs, self.columns)
        product = self.adjoint if short == self.outputs else self.forward
        identity = torch.eye(short, dtype=self.dtype, device=self.device)
        built = torch.cat([product(part) for part in identity.split(128)])
        return built if short == self.outputs else built.T

    def _vjp(self, at: Tensor, y: Tensor | None) -> Tensor:
        with torch.enable_grad():
            at = at.detach().requires_grad_()
            image = self.forward(at)
            return derivative(image * (image.detach() if y is None else y), at, graph=False, last=True)

    def _steps(self) -> list[LinearStep]:
        return [step for steps, _ in self.programs for step in steps]

    @cached_property
    def _sparse(self) -> bool:
        leaves = tree_leaves([step.args for step in self._steps()])
        return any(isinstance(leaf, Tensor) and leaf.layout != torch.strided for leaf in leaves)

    def _one(self, v: Tensor) -> Tensor:
        # A model that ignores its input has one row of zeros.
        parts = [] if any(outputs for _, outputs in self.programs) else [v[:1] * 0]
        for steps, outputs in self.programs:
            values = {0: v.reshape(1, *self.shape)}
            for step in steps:
                args = tree_map(
                    lambda leaf, known=values: known[leaf.index] if isinstance(leaf, Node) else leaf, step.args
                )
                values.update(zip(step.results, tree_leaves(step.function(*args, **step.kwargs)), strict=True))
            parts += [values[node].reshape(-1) for node in outputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
