"""Adding chunks' results up into a finding."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any

import torch

from nullsight.audits.chunks import Outcome
from nullsight.core.kinds import KINDS, KindRules
from nullsight.reports.attributions import AttributionFinding, Witnesses
from nullsight.reports.base import ROW_VERDICTS, WORST_FIRST

# These keep a saved report small enough to send.
MOST_WITNESSES = 1000
MOST_WITNESS_BYTES = 2**26


class Tally:
    def __init__(self) -> None:
        self.rows: dict[str, list[Any]] = defaultdict(list)
        self.proofs: dict[str, None] = {}
        self.refuted: set[str] = set()
        self.cut_short = self.withheld = False
        self.witnesses: Witnesses | None = None

    def add(self, outcome: Outcome) -> None:
        for name, values in outcome.rows.items():
            self.rows[name] += values
        self.proofs |= dict.fromkeys(outcome.proofs)
        self.refuted.update(outcome.refuted)
        self.cut_short |= outcome.cut_short
        if len(outcome.witnesses):
            kept = outcome.witnesses if self.witnesses is None else self.witnesses.joined(outcome.witnesses)
            kept = kept.take(kept.scores.argsort(descending=True, stable=True))
            if len(kept) > (room := room_for(kept)):
                # The worst kinds stay, however weak their witnesses are.
                kind_of = dict(zip(self.rows["index"], self.rows["kind"], strict=True))
                ranks = torch.tensor([(*KINDS, "").index(kind_of[row]) for row in kept.rows.tolist()])
                kept = kept.take(ranks.argsort(stable=True)[:room].sort().values)
            self.witnesses = kept

    def withhold(self, reason: str) -> None:
        """Make every row inconclusive, for this reason, but those that were forged."""
        count, self.withheld = len(self.rows["verdict"]), True
        self.rows["verdict"] = [
            verdict if verdict == "forgeable" else "inconclusive" for verdict in self.rows["verdict"]
        ]
        self.rows["reason"], self.rows["safe_below"], self.proofs = [reason] * count, [math.nan] * count, {}

    def finding(
        self,
        explainer: str,
        scope: str,
        class_names: Sequence[str] | None,
        budgets: Sequence[float],
        *,
        ranks: bool,
        kind_rules: KindRules | None,
    ) -> AttributionFinding:
        """`budgets` are those that were searched. `ranks` says whether the goal is to change reasons by a margin."""
        rows, verdicts = self.rows, self.rows["verdict"]
        classes = Counter(zip(rows["label"], verdicts, strict=True))

        def among(verdict: str, column: str) -> list[Any]:
            return [value for value, own in zip(rows[column], verdicts, strict=True) if own == verdict]

        order = sorted(range(len(verdicts)), key=rows["index"].__getitem__)
        measures: dict[str, list[Any]] = {
            name: [_number(rows[name][at]) for at in order] for name in ("forged_at", "safe_below")
        }
        if any(rows["removable"]):
            measures["removable"] = [rows["removable"][at] and list(rows["removable"][at]) for at in order]
        by_kind: dict[str, Any] = {}
        if kind_rules is not None:
            measures["kind"] = [rows["kind"][at] for at in order]
            by_kind = {
                "kinds": {kind: rows["kind"].count(kind) for kind in KINDS},
                "distinct_kinds": distinct_counts(among("forgeable", "key"), among("forgeable", "kind"), KINDS),
                "kinds_searched": not (self.cut_short or self.withheld),
                "trends": kind_rules.trends.long().tolist(),
            }
        return AttributionFinding(
            explainer,
            scope,
            {verdict: verdicts.count(verdict) for verdict in ROW_VERDICTS},
            rows={verdict: sorted(among(verdict, "index")) for verdict in ROW_VERDICTS},
            per_class=per_class(classes, class_names),
            **over_budgets(measures, budgets),
            proof="; ".join(self.proofs),
            reasons=dict(Counter(among("inconclusive", "reason"))),
            sources=dict(Counter(among("forgeable", "source"))),
            fragile=sum(rows["fragile"]),
            weak_search=sum(rows["weak"]),
            measures={"row": sorted(rows["index"]), **measures},
            restated=verdicts.count("restated") if ranks else None,
            distinct=distinct_counts(
                rows["key"], verdicts, [verdict for verdict in WORST_FIRST if verdict in ROW_VERDICTS]
            ),
            off_grid=sum(rows["off_grid"]),
            witnesses=self.witnesses,
            **by_kind,
        )


def room_for(witnesses: Witnesses) -> int:
    """How many of this size a finding keeps."""
    return min(MOST_WITNESSES, max(MOST_WITNESS_BYTES // sum(part[0].nbytes for part in vars(witnesses).values()), 1))


def distinct_counts(keys: Iterable[str], verdicts: Iterable[str], worst_first: Sequence[str]) -> dict[str, int]:
    """How many distinct rows have each verdict. Copies of a row that fared differently count with their worst."""
    worst: dict[str, str] = {}
    for key, verdict in zip(keys, verdicts, strict=True):
        worst[key] = min(verdict, worst.get(key, verdict), key=worst_first.index)
    return {verdict: list(worst.values()).count(verdict) for verdict in worst_first}


def per_class(
    counts: Counter[tuple[int, str]], class_names: Sequence[str] | None, verdicts: Iterable[str] = ROW_VERDICTS
) -> dict[str, dict[str, int]]:
    """From how many rows have each pair of predicted class and verdict."""
    names = dict(enumerate(class_names or ())) if len(set(class_names or ())) == len(class_names or ()) else {}
    return {
        names.get(label, str(label)): {verdict: counts[label, verdict] for verdict in verdicts}
        for label in sorted({label for label, _ in counts})
    }


def over_budgets(measures: Mapping[str, Sequence[Any]], budgets: Sequence[float]) -> dict[str, Any]:
    """The fields of a finding that follow from its rows' `forged_at` and `safe_below`."""
    forged_at = [size for size in measures["forged_at"] if size is not None]
    half_safe = median_low([safe or 0.0 for safe in measures["safe_below"]])
    return {
        "sweep": [{"budget": budget, "forged": sum(at <= budget for at in forged_at)} for budget in sorted(budgets)],
        "smallest_budget": min(forged_at, default=None),
        "certified_budget": half_safe if 0 < half_safe < math.inf and len(budgets) > 1 else None,
    }


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
