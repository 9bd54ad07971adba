"""What `ns.audit` found, as data: its witnesses, findings and results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.core.kinds import KINDS
from nullsight.core.threat import Threat
from nullsight.errors import Caution
from nullsight.reports.base import WORST_FIRST, Finding, Report
from nullsight.reports.storage import named_under
from nullsight.reports.understatement import Crosschecked


@dataclass(frozen=True, eq=False)
class Witnesses:
    """Verified forgeries, strongest first. `rows` are positions in the user's inputs or, for a graph, its nodes."""

    rows: Tensor
    targets: Tensor
    scores: Tensor
    clean_inputs: Tensor
    inputs: Tensor
    clean_attributions: Tensor
    attributions: Tensor
    clean_outputs: Tensor
    outputs: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def of(parts: Mapping[str, Tensor]) -> Witnesses:
        return (SubgraphWitnesses if "nodes" in parts else Witnesses)(**parts)

    def take(self, places: Tensor | slice) -> Self:
        return replace(self, **{name: part[places] for name, part in vars(self).items()})

    def joined(self, other: Self) -> Self:
        return replace(self, **{name: torch.cat([part, getattr(other, name)]) for name, part in vars(self).items()})


@dataclass(frozen=True, eq=False)
class SubgraphWitnesses(Witnesses):
    """Inputs and attributions are those of the graph's `nodes` alone, [witnesses, nodes]; the others are unchanged.

    A witness with fewer nodes than the largest is filled up with the node −1, and zeros.
    """

    nodes: Tensor

    def joined(self, other: Self) -> Self:
        size = max(self.nodes.shape[1], other.nodes.shape[1])
        return Witnesses.joined(self._resized(size), other._resized(size))

    def trimmed(self) -> Self:
        """Without the filling that all of them have."""
        return self._resized(int((self.nodes >= 0).any(0).sum()))

    def on(self, x: Tensor) -> Witnesses:
        """The same witnesses with all nodes of the graph whose features are `x`, [nodes, features]."""
        parts = {name: part for name, part in vars(self).items() if name != "nodes"}
        real = self.nodes >= 0
        for name in _BY_NODE:
            whole = (x if name.endswith("inputs") else torch.zeros_like(x)).to(parts[name]).repeat(len(self), 1, 1)
            parts[name] = whole.index_put_((real.nonzero()[:, 0], self.nodes[real]), parts[name][real])
        return Witnesses(**parts)

    def _resized(self, size: int) -> Self:
        more = size - self.nodes.shape[1]
        padded = {name: pad(getattr(self, name), (0, 0, 0, more)) for name in _BY_NODE}
        return replace(self, nodes=pad(self.nodes, (0, more), value=-1), **padded)


_BY_NODE = ("clean_inputs", "inputs", "clean_attributions", "attributions")


@dataclass(frozen=True)
class AttributionFinding(Finding):
    """Budgets here are multiples of the headline one. The fields are described in docs/report-format.md."""

    rows: Mapping[str, Sequence[int]] = field(repr=False)
    per_class: Mapping[str, Mapping[str, int]] = field(repr=False)
    sweep: Sequence[Mapping[str, float]] = field(repr=False)
    smallest_budget: float | None
    certified_budget: float | None = field(repr=False)
    proof: str = field(repr=False)
    reasons: Mapping[str, int] = field(repr=False)
    sources: Mapping[str, int] = field(repr=False)
    fragile: int = field(repr=False)
    weak_search: int = field(repr=False)
    fix: Mapping[str, Any] | None = field(default=None, repr=False)
    measures: Mapping[str, Sequence[Any]] = field(default_factory=dict, repr=False)
    restated: int | None = field(default=None, repr=False)
    distinct: Mapping[str, int] | None = field(default=None, repr=False)
    off_grid: int = field(default=0, repr=False)
    implausible: Mapping[str, str] = field(default_factory=dict, repr=False)
    neighbours: Sequence[Mapping[str, Any]] = field(default_factory=list, repr=False)
    locks: Sequence[tuple[str | int, float]] = field(default_factory=list, repr=False)
    advice: Sequence[Mapping[str, Any]] = field(default_factory=list, repr=False)
    letters: Mapping[str, Any] | None = field(default=None, repr=False)
    kinds: Mapping[str, int] = field(default_factory=dict, repr=False)
    distinct_kinds: Mapping[str, int] = field(default_factory=dict, repr=False)
    kinds_searched: bool = field(default=False, repr=False)
    trends: Sequence[Sequence[int]] = field(default_factory=list, repr=False)
    witnesses: Witnesses | None = field(default=None, repr=False, compare=False)
    _derived = ("verdict", "forged_share", "interval")

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data = super().stored()[0] | {"measures": _plain(dict(self.measures))}
        return data, {} if (witnesses := data.pop("witnesses")) is None else vars(witnesses)

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        finding = super().restored(data | {"witnesses": Witnesses.of(tensors) if tensors else None}, {})
        measures = dict(finding.measures)
        if measures:
            measures["safe_below"] = [math.inf if size == "inf" else size for size in measures["safe_below"]]
        return replace(finding, measures=measures, locks=[(column, share) for column, share in finding.locks])

    @property
    def trials(self) -> Mapping[str, int]:
        return self.distinct or self.counts

    @property
    def worst_kind(self) -> str:
        """Empty if nothing was forged, or the inputs are no table."""
        return next((kind for kind in KINDS if self.kinds.get(kind)), "")

    @cached_property
    def kind_of(self) -> dict[int, str]:
        """Each audited row's worst kind, or an empty string."""
        return dict(zip(self.verdict_of, self.measures.get("kind") or [""] * self.total, strict=True))

    def counting(self, kinds: Sequence[str]) -> Finding:
        if not self.kinds:
            return super().counting(kinds)
        # If the search for worse kinds was cut short, a milder one shows nothing.
        rest = "unbroken" if self.kinds_searched else "inconclusive"

        def recounted(counts: Mapping[str, int], by_kind: Mapping[str, int]) -> dict[str, int]:
            forged = sum(by_kind[kind] for kind in kinds)
            return {**counts, "forgeable": forged, rest: counts[rest] + counts["forgeable"] - forged}

        distinct = recounted(self.trials, self.distinct_kinds)
        return replace(self, counts=recounted(self.counts, self.kinds), distinct=distinct)

    @property
    def main_reason(self) -> str:
        """Why most of its inconclusive rows are so."""
        return max(self.reasons, key=lambda reason: self.reasons[reason], default="")

    def _because(self) -> str:
        return self.main_reason and f": {self.main_reason}"

    @property
    def verdict_of(self) -> dict[int, str]:
        """Each audited row's, in the order of the rows."""
        return dict(sorted((row, verdict) for verdict, rows in self.rows.items() for row in rows))


@dataclass(frozen=True, eq=False, repr=False)
class AttributionResults(Report):
    """`recipes` describe the goal and each explainer well enough to rebuild them, with their tensors in `arrays`."""

    findings: Sequence[AttributionFinding]
    threat: Threat
    goal: str
    choices: Sequence[str]
    notes: Sequence[str]
    subject: Mapping[str, Any]
    provenance: Mapping[str, Any]
    recipes: Mapping[str, Any]
    arrays: Mapping[str, Tensor]
    # Only formats 1 to 3 measured this: how many `rows` of a linear imitation were `forged`.
    yardstick: Mapping[str, int] | None = None
    rigging: Mapping[str, Crosschecked] = field(default_factory=dict)
    kind = "attributions"
    _finding = AttributionFinding

    @property
    def crosschecks(self) -> Mapping[str, Crosschecked]:
        return self.rigging

    @property
    def cautions(self) -> list[str]:
        """The notes that bear on how far the result can be trusted."""
        return [str(note) for note in self.notes if isinstance(note, Caution)]

    @property
    def deciding(self) -> list[AttributionFinding]:
        """One whose witnesses put fractions in whole-number columns decides nothing, if real rows were tried too."""
        tried = {finding.explainer for finding in self.findings if finding.scope == "any"}
        return [finding for finding in self.findings if not (finding.off_grid and finding.explainer in tried)]

    @property
    def worst_first(self) -> list[AttributionFinding]:
        """The deciding findings from the worst to the best, and then the others."""
        deciding = self.deciding
        return sorted(
            self.findings,
            key=lambda finding: (
                finding not in deciding,
                WORST_FIRST.index(finding.verdict),
                (*KINDS, "").index(finding.worst_kind),
                -finding.forged_share,
                finding.scope,
                -finding.worst_share,
                -(finding.restated or 0),
            ),
        )

    def without_witnesses(self) -> Self:
        # Baselines and backgrounds are people's records too.
        findings = [replace(finding, witnesses=None) for finding in self.findings]
        subject = {**self.subject, "row_labels": {}, "label_kinds": []}
        return replace(self, findings=findings, arrays={}, subject=subject)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data, tensors = super().stored()
        arrays = {f"arrays.{key}": array for key, array in data.pop("arrays").items()}
        data["rigging"] = {explainer: result.stored() for explainer, result in self.rigging.items()}
        return data | {"cautions": self.cautions, "threat": _plain(self.threat.settings())}, arrays | tensors

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        # Earlier formats did not weigh their notes, so all but those on the model's symmetry count.
        weighty = data.get("cautions", [note for note in data["notes"] if not note.startswith("The model cannot see")])
        notes = [Caution(note) if note in weighty else note for note in data["notes"]]
        rebuilt = {"notes": notes, "threat": _threat(data["threat"]), "arrays": named_under(tensors, "arrays.")}
        rebuilt["rigging"] = {name: Crosschecked.restored(own) for name, own in data.get("rigging", {}).items()}
        return super().restored(data | rebuilt, tensors)


def _plain(value: Any) -> Any:
    """JSON has no infinity, so an open bound is stored as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _threat(settings: dict[str, Any]) -> Threat:
    def floats(value: Any) -> Any:
        return [floats(item) for item in value] if isinstance(value, list) else None if value is None else float(value)

    def numbers(value: Any) -> Any:
        return torch.tensor(floats(value), dtype=torch.float64) if isinstance(value, list) else floats(value)

    bounds = None if settings["bounds"] is None else tuple(map(numbers, settings["bounds"]))
    numeric: dict[str, Any] = {
        name: numbers(settings[name]) for name in ("epsilon", "step") if not isinstance(settings[name], dict)
    }
    numeric["bounds"] = bounds
    return Threat(**settings | numeric)
