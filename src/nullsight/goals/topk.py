"""Replacing the top reasons."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

import torch
from torch import Tensor

from nullsight.errors import InputError
from nullsight.goals.base import Aim, Goal, Plan, Setting, check_share, direction, strongest, total, weakest


@dataclass(frozen=True)
class TopK(Goal):
    """Half of the top k features are overtaken by others, each by `margin`/k of the clean Σ|attribution|.

    For k = 1 it also counts when the top feature's attribution reaches that size with the opposite sign. Features rank
    by magnitude or, if `signed`, by their contribution towards the explained class.
    """

    k: int = 1
    _: KW_ONLY
    signed: bool = False
    margin: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.k, Integral) or self.k < 1:
            raise InputError(f"k is {self.k!r}; expected a whole number of at least 1.")
        check_share("margin", self.margin)

    @property
    def exhaustive(self) -> bool:
        return self.k == 1

    @property
    def half(self) -> int:
        return (self.k + 1) // 2

    def describe(self) -> str:
        size = f"{100 * self.margin / self.k:.3g}% of the original explanation's total weight"
        if self.k == 1:
            return f"another feature overtakes the top reason by {size}, or the top reason reverses its sign by as much"
        return f"{self.half} of the top {self.k} reasons are overtaken by other features, each by {size}"

    def mark(self, clean: Tensor, setting: Setting) -> Tensor:
        """±1 on the top k features, with the sign that turns an attribution into a contribution."""
        if self.k > 1 and self.k + self.half > clean.shape[1]:
            raise InputError(
                f"TopK({self.k}) needs {self.k + self.half} features, so that half of the top can be replaced, but the "
                f"explanation has {clean.shape[1]}. Choose a smaller k."
            )
        sign = setting.sign[:, None].to(clean)
        top = (clean * sign if self.signed else clean.abs()).topk(self.k).indices
        return torch.zeros_like(clean).scatter(1, top, sign.expand(-1, self.k))

    def score(self, aim: Aim, a: Tensor) -> Tensor:
        rank, inside = self._rank(aim, a), aim.mark != 0
        challenger = rank.masked_fill(inside, -torch.inf).topk(self.half).values[:, -1]
        holder = rank.masked_fill(~inside, torch.inf).topk(self.half, largest=False).values[:, -1]
        lead = challenger - holder
        if self.k == 1:
            lead = torch.maximum(lead, (self._reversal(aim) * a).sum(1))
        return lead / self._lead(aim)

    def replaced(self, aim: Aim, a: Tensor) -> Tensor:
        """How many of the top k have left it, by any margin."""
        return (aim.mark.gather(1, self._rank(aim, a).topk(self.k).indices) == 0).sum(1)

    def merit(self, aim: Aim, a: Tensor) -> Tensor:
        score = self.score(aim, a)
        return score if self.k == 1 else self.replaced(aim, a) + score / (2 + 2 * score.abs())

    def dream(self, aim: Aim, lower: Tensor, upper: Tensor) -> Tensor:
        inside = aim.mark != 0
        if self.signed:
            overtaken = torch.where(inside == (self._sign(aim) > 0), lower, upper)
        else:
            overtaken = torch.where(inside, weakest(lower, upper), strongest(lower, upper))
        if self.k > 1:
            return overtaken
        reversed_ = torch.where(inside, torch.where(aim.clean < 0, upper, lower), overtaken)
        return torch.where((self.score(aim, reversed_) > self.score(aim, overtaken))[:, None], reversed_, overtaken)

    def follow(self, aim: Aim, a: Tensor, width: float = 1.0) -> Plan:
        rank, inside = self._rank(aim, a), aim.mark != 0
        outsiders = rank.masked_fill(inside, -torch.inf).topk(min(self.k, a.shape[1] - self.k))
        weights = inside.to(a.dtype).scatter(1, outsiders.indices, 1.0)
        if self.k > 1:
            # Effort goes to the features near the edge of the top k, where it changes the count.
            edge = rank.topk(self.k + 1).values[:, -2:].mean(1, keepdim=True)
            scale = width * torch.maximum(self._lead(aim)[:, None], 0.25 * edge.abs())
            ahead = torch.where(inside, edge - rank, rank - edge) / scale
            weights = weights / (1 + torch.where(ahead > 0, ahead, ahead / 2).square())
        plan = self._plan(aim, direction(a) * weights * ~inside, weights * inside)
        if self.k > 1:
            return plan
        reversal = self._reversal(aim) / self._lead(aim)[:, None]
        reverse = ((reversal * a).sum(1) > plan.value(a))[:, None]
        return Plan(reversal.where(reverse, plan.gain), None if plan.slope is None else plan.slope * ~reverse)

    def starts(self, aim: Aim, lower: Tensor, upper: Tensor) -> Iterator[Plan]:
        if self.k > 1:
            dream = self.dream(aim, lower, upper)
            for a, width in ((dream, 1.0), (aim.clean, 1.0), (dream, 4.0), ((dream + aim.clean) / 2, 0.5)):
                yield self.follow(aim, a, width)
            return
        yield Plan(self._reversal(aim) / self._lead(aim)[:, None])
        inside, features = aim.mark != 0, aim.clean.shape[1]
        reach = torch.where(self._sign(aim) > 0, upper, -lower) if self.signed else torch.cat([upper, -lower], 1)
        sides = reach.shape[1] // features
        reach = reach.masked_fill(inside.repeat(1, sides), -torch.inf)
        for _ in range(sides * (features - 1)):
            best = reach.argmax(1, keepdim=True)
            reach.scatter_(1, best, -torch.inf)
            raised = torch.zeros_like(lower).scatter(1, best % features, (1 - 2 * (best // features)).to(lower))
            yield self._plan(aim, raised, inside.to(lower))

    def _plan(self, aim: Aim, raised: Tensor, lowered: Tensor) -> Plan:
        lead = self._lead(aim)[:, None]
        if self.signed:
            return Plan(self._sign(aim) * (raised.abs() - lowered) / lead)
        return Plan(raised / lead, lowered / lead)

    def _lead(self, aim: Aim) -> Tensor:
        return self.margin / self.k * total(aim.clean)

    def _sign(self, aim: Aim) -> Tensor:
        return aim.mark.sum(1, keepdim=True).sign()

    def _rank(self, aim: Aim, a: Tensor) -> Tensor:
        return a * self._sign(aim) if self.signed else a.abs()

    def _reversal(self, aim: Aim) -> Tensor:
        return -aim.mark.abs() * aim.clean.sign()


def top_reason(features: int, *, signed: bool = False) -> TopK:
    """A table's default goal. Among hundreds of features none holds a tenth of the weight, so it asks for less."""
    return TopK(1, signed=signed, margin=min(0.1, 25 / features))
