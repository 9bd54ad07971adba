"""For each row, the least budget at which it was forged and the greatest at which it is proved safe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.audits.simplify import shrink
from nullsight.core.challenge import challenge
from nullsight.core.ledger import Ledger
from nullsight.core.runner import provers, run
from nullsight.core.standing import Standing

# Multiples of the headline budget. Searches are costly and only bracket a witness, whose size is then measured.
SMALLER, LARGER = (0.5, 0.25), (2.0,)
# The multiples at which proofs are tried, in the order of a bisection; and fewer of them, for large inputs.
_PROVED, _PROVED_IF_LARGE = (0.25, 0.5, 0.7, 0.35, 2**-4, 0.125, 2**-6, 2.0, 4.0), (0.5, 2.0)
# Witnesses at the smallest budget that was searched may be far smaller still. This many are scaled down to see.
_SCALED_DOWN = 8


@dataclass(frozen=True)
class Budgets:
    """In multiples of the headline budget, and NaN where there is none.

    `ledgers` has each budget's attack, and `proofs` the ledgers of the proofs at other budgets than the headline one.
    """

    forged_at: Tensor
    safe_below: Tensor
    ledgers: Mapping[float, Ledger]
    proofs: tuple[Ledger, ...] = ()


def at_headline(standing: Standing) -> Budgets:
    """What the one attack shows."""
    ledger, strict = standing.ledger, standing.strict
    # A row that could move, and that a proof has closed, is safe at any budget.
    safe = torch.where(strict.closed & strict.case.space.has_room(strict.case.x), torch.inf, 1.0).double()
    forged_at = ledger.smallest.clamp_max(1).where(ledger.forged, torch.nan)
    return Budgets(forged_at, safe.where(standing.certified, torch.nan), {1.0: ledger})


def measure(standing: Standing, narrower: Budgets | None) -> Budgets:
    """Smaller budgets are tried only on rows that fell, and larger ones on the rest. `narrower` is another scope's."""
    headline = standing.ledger
    case, effort, ledgers = headline.case, replace(headline.effort, brief=True), {1.0: headline}
    forged_at = at_headline(standing).forged_at.nan_to_num(torch.inf)

    def attack(budget: float, before: Ledger, skipped: Tensor) -> Ledger:
        earlier = [before, *([narrower.ledgers[budget]] if narrower and budget in narrower.ledgers else [])]
        ledgers[budget] = run(replace(case, space=case.space.scaled(budget)), effort, earlier=earlier, skipped=skipped)
        return ledgers[budget]

    ledger, previous = headline, 1.0
    for budget in SMALLER[: 1 if case.large else None]:
        ledger = attack(
            budget, ledger if ledger.forged.any() else headline, (forged_at > previous) | (forged_at <= budget)
        )
        forged_at, previous = (
            forged_at.minimum(budget * ledger.smallest.clamp(max=1).where(ledger.forged, torch.inf)),
            budget,
        )
    shrink(ledger, ledger.forged.nonzero()[: 1 if case.large else _SCALED_DOWN, 0], (0.5,) * (1 if case.large else 3))
    forged_at = forged_at.minimum(previous * ledger.smallest)
    for budget in LARGER:
        ledger = attack(budget, headline, headline.forged | headline.closed)
        # The wider search may chance on a witness that fits the headline budget too.
        fits = (ledger.forged & (budget * ledger.smallest <= 1)).nonzero()[:, 0]
        headline.submit(fits, ledger.inputs[fits], "a wider search")
        size = budget * ledger.smallest.clamp(max=1)
        forged_at = forged_at.minimum(size.where(headline.forged | (size > 1), budget).where(ledger.forged, torch.inf))
    safe_below, proofs = _safe_below(standing, forged_at)
    return Budgets(forged_at.where(forged_at.isfinite(), torch.nan), safe_below, ledgers, proofs)


def _safe_below(standing: Standing, forged_at: Tensor) -> tuple[Tensor, tuple[Ledger, ...]]:
    strict, proofs = standing.strict, []
    case, effort, steps = strict.case, replace(strict.effort, brief=True), provers(strict.case)
    safe = at_headline(standing).safe_below.nan_to_num(0, torch.inf)
    # No proof is tried from the least budget on at which a row changed, or a proof failed.
    limit = forged_at.minimum(strict.smallest).minimum(torch.where(standing.certified, torch.inf, 1.0))
    for budget in () if not steps else _PROVED_IF_LARGE if case.large else _PROVED:
        if (wanted := (safe < budget) & (budget < limit) & ~standing.ledger.closed).any():
            scaled = replace(case, space=case.space.scaled(budget))
            proofs.append(ledger := run(scaled, effort, skipped=~wanted, steps=steps))
            # Within a budget that allows no edit, a row is safe too.
            proved = wanted & (ledger.excluded | ~scaled.space.has_room(case.x))
            safe[proved] = budget
            limit = limit.where(proved | ~wanted, budget * ledger.smallest.clamp_max(1))
    for ledger in proofs:
        challenge(ledger)
    return safe.where(safe > 0, torch.nan), tuple(proofs)
