"""The base of explainers that change another explainer's input or result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from nullsight.core.explainer import Explainer


@dataclass(frozen=True, eq=False)
class Wrapper(Explainer):
    """To a search and to the judge, it behaves as `inner` does."""

    inner: Explainer

    uses_gradients = False
    # Whether it can wrap an explainer of text.
    takes_text: ClassVar[bool] = False

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.inner.differentiable

    @property
    def random(self) -> bool:
        return self.inner.random

    @property
    def repeatable(self) -> bool:
        return self.inner.repeatable

    @property
    def seeded(self) -> Explainer:
        """`inner`, with this one's seed."""
        return self.inner if self.seed == self.inner.seed else replace(self.inner, seed=self.seed)

    def surrogate(self, x: Tensor) -> Explainer:
        surrogate = self.inner.surrogate(x)
        return self if surrogate is self.inner else replace(self, inner=surrogate, seed=surrogate.seed)

    @property
    def reads_every_column(self) -> bool:  # type: ignore[override]
        return self.inner.reads_every_column

    def approximation(self) -> Explainer:
        inner = self.inner.approximation()
        return self if inner is self.inner else replace(self, inner=inner)

    def take(self, rows: Tensor | slice, shape: Sequence[int]) -> Self:
        inner = self.inner.take(rows, shape)
        return self if inner is self.inner else replace(self, inner=inner)
