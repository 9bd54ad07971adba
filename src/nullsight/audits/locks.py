"""Which columns to verify at their source: those whose freezing stops the most forgeries."""

from dataclasses import replace

import torch

from nullsight.audits.simplify import importance
from nullsight.core.ledger import Ledger
from nullsight.core.runner import run, without_expensive_proofs

# An owner can verify a handful of fields, and each lock costs another attack.
MOST_LOCKS = 5


def find_locks(ledger: Ledger) -> list[tuple[int, int]]:
    """Columns in the order in which freezing them helps, each with the number of the ledger's rows still forged."""
    case, units = ledger.case, ledger.case.space.units
    assert units is not None
    locks: list[tuple[int, int]] = []
    while len(locks) < MOST_LOCKS and len(rows := ledger.forged.nonzero()[:, 0]):
        # Each witness has one vote, which it shares among its edits by how much its score rests on them.
        loss = importance(ledger, rows, units)
        votes = torch.nn.functional.normalize(loss.clamp_min(0) + 1e-6 * loss.isfinite(), p=1).sum(0)
        locked = units == votes.argmax()
        case = replace(case, space=case.space.without(locked))
        ledger = run(case, ledger.effort, earlier=[ledger], skipped=~ledger.forged, steps=without_expensive_proofs())
        if ledger.interrupted:
            break
        locks.append((int(votes.argmax()), int(ledger.forged.sum())))
    return locks
