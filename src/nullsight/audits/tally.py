"""Adding chunks' results up into a finding, in memory that hardly grows with the number of rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from nullsight.audits.chunks import Outcome
from nullsight.reports.attributions import AttributionFinding, Witnesses
from nullsight.reports.base import PER_INPUT

MOST_WITNESSES = 1000
_MOST_WITNESS_BYTES = 2**26


class Tally:
    def __init__(self, budgets: Sequence[float]) -> None:
        self.rows: dict[str, list[int]] = {verdict: [] for verdict in PER_INPUT}
        self.classes: dict[int, Counter[str]] = defaultdict(Counter)
        self.reasons: Counter[str] = Counter()
        self.sources: Counter[str] = Counter()
        self.forged_by = dict.fromkeys(sorted(budgets), 0)
        self.fragile = self.weak = 0
        self.smallest, self.cut_short = math.inf, False
        self.witnesses: Witnesses | None = None

    def add(self, outcome: Outcome) -> None:
        rows = outcome.rows
        for index, label, verdict, reason, source in zip(
            *(rows[key] for key in ("index", "label", "verdict", "reason", "source")), strict=True
        ):
            self.rows[verdict].append(index)
            self.classes[label][verdict] += 1
            self.reasons[reason] += verdict == "inconclusive"
            self.sources[source] += verdict == "forgeable"
        for budget in self.forged_by:
            self.forged_by[budget] += sum(least <= budget for least in rows["budget"])
        self.fragile, self.weak = self.fragile + sum(rows["fragile"]), self.weak + sum(rows["weak"])
        self.smallest, self.cut_short = min(self.smallest, *rows["smallest"]), self.cut_short or any(rows["cut_short"])
        if len(outcome.witnesses):
            self._keep_strongest(outcome.witnesses)

    def _keep_strongest(self, new: Witnesses) -> None:
        parts = vars(new)
        if self.witnesses is not None:
            parts = {key: torch.cat([old, parts[key]]) for key, old in vars(self.witnesses).items()}
        room = _MOST_WITNESS_BYTES // sum(part[0].nbytes for part in parts.values())
        order = parts["scores"].argsort(descending=True, stable=True)[: min(MOST_WITNESSES, max(room, 1))]
        self.witnesses = Witnesses(**{key: part[order] for key, part in parts.items()})

    def finding(
        self, explainer: str, scope: str, class_names: Sequence[str] | None, proof: str, certified_budget: float | None
    ) -> AttributionFinding:
        names = dict(enumerate(class_names or ())) if len(set(class_names or ())) == len(class_names or ()) else {}
        return AttributionFinding(
            explainer,
            scope,
            {verdict: len(rows) for verdict, rows in self.rows.items()},
            rows={verdict: sorted(rows) for verdict, rows in self.rows.items()},
            per_class={
                names.get(label, str(label)): {verdict: self.classes[label][verdict] for verdict in PER_INPUT}
                for label in sorted(self.classes)
            },
            sweep=[{"budget": budget, "forged": count} for budget, count in self.forged_by.items()],
            smallest_budget=self.smallest if math.isfinite(self.smallest) else None,
            certified_budget=certified_budget,
            proof=proof,
            reasons=dict(+self.reasons),
            sources=dict(+self.sources),
            fragile=self.fragile,
            weak_search=self.weak,
            witnesses=self.witnesses,
        )
