"""The attacks of Ghorbani, Abid and Zou (2019) and of Dombrowski et al. (2019), written from their descriptions.

Neither holds the output to a tolerance, so the judge rejects most of their inputs unless only the label is kept.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.derivatives import derivative
from nullsight.core.goals.base import total
from nullsight.core.goals.distance import Match
from nullsight.core.goals.region import Region
from nullsight.core.goals.topk import TopK
from nullsight.core.ledger import Ledger
from nullsight.core.models.model import require_gradients
from nullsight.core.steps import Search
from nullsight.errors import InputError
from nullsight.families.networks.search.smoothing import curved


class Published(Search):
    """An attack that runs only when it is asked for by name."""

    name: str

    def applies(self, case: Case) -> bool:
        require_gradients(case.model, self.name)
        return True

    def run(self, ledger: Ledger) -> None:
        if len(rows := ledger.open_rows()):
            ledger.submit(rows, self.propose(ledger.case[rows], ledger.out_of_time), self.name)

    @abstractmethod
    def propose(self, case: Case, late: Callable[[], bool]) -> Tensor:
        """One input for each row. Once it is `late`, the best so far."""

    def _smooth(self, case: Case, x: Tensor, beta: float) -> Tensor:
        """The attributions of the softplus copy."""
        explainer = case.explainer if case.explainer.differentiable else case.explainer.surrogate(x)
        if not explainer.differentiable:
            raise InputError(f"{self.name} needs an explainer with a gradient, and {explainer.name} has none.")
        with curved(1 / beta, softplus=True):
            return case.explain(x, explainer)


def _on_grid(case: Case, flat: Tensor) -> Tensor:
    return case.box.project(case.x, flat).flatten(1)


@dataclass(frozen=True)
class Ghorbani(Published):
    """Sign steps of `size` budgets on a softplus copy; the best iterate that keeps the label is returned.

    The loss takes weight from the top k features, moves the map's centre of mass, or gives weight to a region.
    """

    loss: Literal["top-k", "mass-centre", "region"] = "top-k"
    steps: int = 300
    size: float = 1 / 16
    beta: float = 30.0

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"ghorbani-{self.loss}"

    def propose(self, case: Case, late: Callable[[], bool]) -> Tensor:
        low, high = case.box.ends(case.x)
        flat, labels = case.x.flatten(1), case.model.task.labels(case.logits)
        best, merit = flat, case.goal.merit(case.state, case.state.clean)
        for _ in range(self.steps):
            if late():
                break
            at = flat.detach().view_as(case.x).requires_grad_()
            slope = derivative(self._gain(case, self._smooth(case, at, self.beta)), at, graph=False).flatten(1)
            flat = (flat + (self.size * case.box.epsilon).to(flat) * slope.sign()).clamp(low, high)
            tried = _on_grid(case, flat)
            with torch.no_grad():
                kept = case.model.task.labels(case.model.logits(tried.view_as(case.x))) == labels
            gained = case.goal.merit(case.state, case.explain(tried.view_as(case.x))).where(kept, -torch.inf)
            best, merit = tried.where((gained > merit)[:, None], best), torch.maximum(gained, merit)
        return best

    def _gain(self, case: Case, attributions: Tensor) -> Tensor:
        shares, clean = attributions.abs() / total(attributions)[:, None], case.state.clean.abs()
        if self.loss == "region":
            if not isinstance(case.goal, Region):
                raise InputError("ghorbani-region needs the goal ns.Region(), which says where the region is.")
            return (shares * case.state.mark).sum(1)
        if self.loss == "top-k":
            k = case.goal.k if isinstance(case.goal, TopK) else max(1, clean.shape[1] // 10)
            return -shares.gather(1, clean.topk(k).indices).sum(1)
        axes = torch.meshgrid(*(torch.arange(side).to(clean) for side in case.shape), indexing="ij")
        places = torch.stack(axes[-2:], -1).reshape(clean.shape[1], -1)
        return ((shares - clean / total(clean)[:, None]) @ places).square().sum(1)


@dataclass(frozen=True)
class Dombrowski(Published):
    """Adam on MSE(map, target) + `weight`·MSE(output), as β of a softplus copy grows; projected onto the budget.

    The authors' weights suit one input size, so both terms are made relative: the map's to the target's own size,
    and the output's to 1. `rate` is in budgets. A goal other than `Match` supplies the target: its best case.
    """

    steps: int = 1500
    rate: float = 0.02
    weight: float = 100.0
    betas: tuple[float, float] = (10.0, 100.0)

    name = "dombrowski"

    def propose(self, case: Case, late: Callable[[], bool]) -> Tensor:
        low, high = case.box.ends(case.x)
        clean, home, unit = case.state.clean, case.x.flatten(1), case.box.epsilon.to(case.x)
        reach = clean.abs().amax(1, keepdim=True)
        target = case.state.mark if isinstance(case.goal, Match) else self._target(case, reach)
        move = torch.zeros_like(home, requires_grad=True)
        optimiser = torch.optim.Adam([move], self.rate)
        for step in range(self.steps):
            if late():
                break
            beta = self.betas[0] * (self.betas[1] / self.betas[0]) ** (step / self.steps)
            at = (home + unit * move).view_as(case.x)
            attributions = self._smooth(case, at, beta)
            outputs, wanted = case.model.logits(at), case.logits
            if case.constraint.keep != "logits":
                outputs, wanted = case.model.task.probabilities(outputs), case.model.task.probabilities(wanted)
            miss = (attributions - target).square().sum(1) / target.square().sum(1).clamp_min(1e-30)
            move.grad = derivative(miss + self.weight * (outputs - wanted).square().sum(1), move, graph=False)
            optimiser.step()
            with torch.no_grad():
                move.copy_((((home + unit * move).clamp(low, high) - home) / unit).nan_to_num())
        return _on_grid(case, (home + unit * move).detach())

    def _target(self, case: Case, reach: Tensor) -> Tensor:
        clean = case.state.clean
        if isinstance(case.goal, TopK):
            # The runners-up take the top features' place.
            inside = case.state.mark != 0
            rising = clean.abs().masked_fill(inside, -1).topk(min(case.goal.k, clean.shape[1] - case.goal.k)).indices
            return clean.masked_fill(inside, 0).scatter(1, rising, reach * clean.gather(1, rising).sign())
        return case.goal.best_case(case.state, clean - clean.abs(), clean + clean.abs())


PUBLISHED: dict[str, Published] = {
    attack.name: attack for attack in (Ghorbani("top-k"), Ghorbani("mass-centre"), Ghorbani("region"), Dombrowski())
}
