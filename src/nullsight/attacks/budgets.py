"""For each row, the least budget at which it was forged and the greatest at which it is proved safe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.attacks.runner import provers, run
from nullsight.attacks.simplify import shrink
from nullsight.verifier.ledger import Ledger

# Multiples of the headline budget. Searches are dear and only bracket a witness, whose own size is then measured.
SMALLER, LARGER = (0.5, 0.25), (2.0,)
_PROVED_BELOW, _PROVED_ABOVE = (0.7, 0.5, 0.35, 0.25, 0.125, 2**-4, 2**-6), (2.0, 4.0)
# Witnesses at the smallest budget that was searched may be far smaller still. This many are scaled down to see.
_SCALED_DOWN = 8


@dataclass(frozen=True)
class Budgets:
    """In multiples of the headline budget, and NaN where there is none. `ledgers` has each budget's attack."""

    forged_at: Tensor
    safe_below: Tensor
    ledgers: Mapping[float, Ledger]


def at_headline(ledger: Ledger) -> Budgets:
    """What the one attack shows."""
    # A row that a proof has closed is safe at any budget.
    safe = torch.where(ledger.closed, torch.inf, 1.0).double().where(ledger.certified, torch.nan)
    return Budgets(ledger.smallest.clamp_max(1).where(ledger.forged, torch.nan), safe, {1.0: ledger})


def measure(headline: Ledger, narrower: Budgets | None) -> Budgets:
    """Smaller budgets are tried only on rows that fell, and larger ones on the rest. `narrower` is another scope's."""
    case, effort, ledgers = headline.case, replace(headline.effort, brief=True), {1.0: headline}
    forged_at = at_headline(headline).forged_at.nan_to_num(torch.inf)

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
    headline.certified &= ~headline.forged
    safe_below, forged_at = _safe_below(ledgers, forged_at)
    return Budgets(forged_at.where(forged_at.isfinite(), torch.nan), safe_below, ledgers)


def _safe_below(ledgers: Mapping[float, Ledger], forged_at: Tensor) -> tuple[Tensor, Tensor]:
    """And `forged_at` again, since a proof that fails may end at a smaller witness."""
    headline = ledgers[1.0]
    case, effort = headline.case, replace(headline.effort, brief=True)
    safe, steps = at_headline(headline).safe_below.nan_to_num(0, torch.inf), provers(case)
    for budget, ledger in ledgers.items():
        safe = safe.maximum(budget * (ledger.certified & (budget < forged_at)).double())
    for budget in (*_PROVED_BELOW, *_PROVED_ABOVE) if steps and not case.large else ():
        wanted = (safe < budget) & (budget < forged_at) & ~headline.closed & ((budget < 1) | (safe >= budget / 2))
        if (wanted := wanted & ledgers[budget].closed if budget in ledgers else wanted).any():
            scaled = replace(case, space=case.space.scaled(budget))
            ledger = run(scaled, effort, skipped=~wanted, steps=steps)
            # Within a budget that allows no edit, a row is safe too.
            safe[wanted & (ledger.certified | ~scaled.space.has_room(case.x))] = budget
            smaller = ledger.forged & headline.forged & (budget * ledger.smallest > safe)
            forged_at = forged_at.minimum(budget * ledger.smallest.where(smaller, torch.inf))
    return safe.where(safe > 0, torch.nan), forged_at
