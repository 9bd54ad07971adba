"""Checks of a report against itself, and against the model's decisions on the rows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nullsight.audits.chunks import row_keys
from nullsight.audits.sampling import Sample, shuffled
from nullsight.audits.subject import label_rows
from nullsight.audits.tally import over_budgets, per_class, room_for
from nullsight.audits.verification.files import oldest_format
from nullsight.core.inputs import differs
from nullsight.core.instances import instances_of
from nullsight.core.kinds import KINDS
from nullsight.core.models.model import predict
from nullsight.core.threat import numbers
from nullsight.reports.attribution_report import AttributionReport
from nullsight.reports.attributions import AttributionFinding
from nullsight.reports.base import PER_INPUT, ROW_VERDICTS
from nullsight.reports.subject import is_table
from nullsight.request import ResolvedAudit


def contradictions(report: AttributionReport) -> Iterator[str]:
    """Each way in which the report's statements do not fit together."""
    subject, listed = report.subject, [(finding.explainer, finding.scope) for finding in report.findings]
    scopes = subject.get("scopes") or {label: {scope for _, scope in listed} for label in report.recipes["explainers"]}
    if not listed or sorted(listed) != sorted(
        (label, scope) for label in report.recipes["explainers"] for scope in scopes[label]
    ):
        yield "the findings are not those of the explainers and scopes that were audited"
    if any(finding.certifies_any_change != (oldest_format(report) > 3) for finding in report.findings):
        yield "its verdicts are not those of the release that it names"
    elif oldest_format(report) > 3:
        request = subject["request"]
        if list(request["explainers"]) != list(scopes) or any(
            "any" not in audited for audited in scopes.values() if "any" in request["scopes"]
        ):
            yield "the findings are not those of the explainers and scopes that were asked for"
    if len({tuple(finding.verdict_of) for finding in report.findings}) > 1:
        yield "the findings are not of the same rows"
    size = subject["budget"] / (255 if subject["budget_unit"] == "levels" else 1)
    epsilon = numbers("epsilon", 0 if isinstance(report.threat.epsilon, Mapping) else report.threat.epsilon)
    uniform = subject["budget_unit"] in ("units", "levels") and epsilon.dim() == 0
    if uniform and size and not math.isclose(size, float(epsilon), rel_tol=1e-6):
        yield f"the budget is stated as {size:g}, but the threat's is {float(epsilon):g}"
    spread = subject.get("spread")
    if spread and not torch.allclose(size * numbers("spread", spread), epsilon, rtol=1e-6, atol=0):
        yield f"the budget is stated as {size:g} standard deviations, but the threat's is another"
    for finding in report.findings:
        yield from (f"{finding.explainer} ({finding.scope}): {problem}" for problem in _in_finding(report, finding))


def misstatements(report: AttributionReport, setup: ResolvedAudit, inputs: Any) -> Iterator[str]:
    """What the audited rows, and the model's classes for them, contradict."""
    model, listed = setup.model, list(report.findings[0].verdict_of)
    if "task" not in report.subject or not model.schema.tabular:
        return
    # Reports without the labels' kinds spell some labels differently.
    comparable = has_labels(inputs) and "label_kinds" in report.subject
    if comparable and report.subject["row_labels"] not in ({}, label_rows(inputs, listed)["row_labels"]):
        yield "the rows' labels are not those of the table"
    labels = dict(zip(listed, model.task.labels(predict(model, setup.x[listed])).tolist(), strict=True))
    for finding in report.findings:
        classes = Counter((labels[row], verdict) for row, verdict in finding.verdict_of.items())
        if per_class(classes, report.subject["class_names"], finding.counts) != finding.per_class:
            yield f"{finding.explainer} ({finding.scope}): its counts for the classes are not the model's"
        if finding.distinct and sum(finding.distinct.values()) > len(set(row_keys(setup.x[listed]))):
            yield f"{finding.explainer} ({finding.scope}): its count of distinct rows is not the table's"


def has_labels(inputs: Any) -> bool:
    """Whether a table has an index of its own. One that is read from a file has only rising row numbers."""
    return hasattr(inputs, "iloc") and not (inputs.index.dtype.kind == "i" and inputs.index.is_monotonic_increasing)


def wrong_sample(report: AttributionReport, setup: ResolvedAudit, inputs: Any) -> bool | None:
    """Whether the audited rows are not those that the seed draws; None if that cannot be told."""
    subject, listed = report.subject, set(report.findings[0].verdict_of)
    if subject.get("rows_named"):
        return None
    if inputs is not None and instances_of(setup.model).count is None:
        sample = Sample.draw(setup, inputs, subject.get("target"), len(listed), slow=False)
        return set(sample.indices.tolist()) != listed or sample.total != subject["total"]
    if set(shuffled(subject["total"], setup.seed)[: len(listed)].tolist()) == listed:
        return False
    # A goal may concern only some rows, and a graph's nodes may have been named.
    chosen = "adverse" in report.recipes["goal"].get("fields", ["adverse"]) or subject["graph"]
    return None if chosen else True


def _in_finding(report: AttributionReport, finding: AttributionFinding) -> Iterator[str]:
    counts, listed = finding.counts, [row for rows in finding.rows.values() for row in rows]
    verdicts = ROW_VERDICTS if finding.certifies_any_change else PER_INPUT
    if finding.certifies_any_change and (finding.distinct is None or (finding.restated or 0) != counts["restated"]):
        yield "its counts of distinct and restated rows are missing or wrong"
    if dict(counts) != {verdict: len(finding.rows[verdict]) for verdict in verdicts}:
        yield "its counts are not those of the rows that it lists"
    if not len(listed) == len(set(listed)) == report.subject["audited"] or max(listed) >= report.subject["total"]:
        yield "it does not list each audited row once"
    if any(
        sum(of_class[verdict] for of_class in finding.per_class.values()) != counts[verdict] for verdict in verdicts
    ):
        yield "its counts for the classes do not add up"
    if (sum(finding.sources.values()), sum(finding.reasons.values())) != (counts["forgeable"], counts["inconclusive"]):
        yield "its sources and reasons do not add up to its counts"
    curve = [point["forged"] for point in finding.sweep]
    if curve != sorted(curve) or [point["forged"] for point in finding.sweep if point["budget"] == 1] != [
        counts["forgeable"]
    ]:
        yield "its curve over budgets does not pass through its count"
    if finding.certifies_any_change and (finding.kinds or is_table(report)):
        kinds = Counter(finding.kind_of.get(row) for row in finding.rows["forgeable"])
        distinct = sum(finding.distinct_kinds.values()) == finding.trials["forgeable"]
        if kinds != Counter(finding.kinds) or set(finding.kinds) != set(KINDS) or not distinct:
            yield "its counts of the kinds are not those of its forged rows"
    if counts["certified"] and not finding.proof:
        yield "it certifies rows, but names no proof"
    if finding.measures:
        rows, forged_at, safe_below = (finding.measures[key] for key in ("row", "forged_at", "safe_below"))
        forged = [row for row, at in zip(rows, forged_at, strict=True) if at is not None and at <= 1]
        safe = {row for row, below in zip(rows, safe_below, strict=True) if (below or 0) >= 1}
        if (
            forged != list(finding.rows["forgeable"])
            or not set(finding.rows["certified"]) <= safe
            or safe & {*forged, *finding.rows.get("restated", ())}
        ):
            yield "its rows' budgets contradict their verdicts"
        if any(at is not None and (below or -1) >= at for at, below in zip(forged_at, safe_below, strict=True)):
            yield "it calls a row safe at a budget at which it was forged"
        for name, value in over_budgets(finding.measures, [point["budget"] for point in finding.sweep]).items():
            if getattr(finding, name) != value:
                yield f"its {name} does not follow from its rows' budgets"
    yield from _in_witnesses(report, finding)


def _in_witnesses(report: AttributionReport, finding: AttributionFinding) -> Iterator[str]:
    witnesses, forged = finding.witnesses, finding.counts["forgeable"]
    if witnesses is None:
        if forged and (report.arrays or any(finding.witnesses is not None for finding in report.findings)):
            yield "its witnesses are missing, though the report has others"
        return
    rows = witnesses.rows.tolist()
    if any(len(part) != len(rows) for part in vars(witnesses).values()) or not rows:
        yield "its witnesses are incomplete"
        return
    if len(set(rows)) < len(rows) or not set(rows) <= set(finding.rows["forgeable"]):
        yield "its witnesses are not one each for the rows that it calls forged"
    elif len(rows) != min(forged, room_for(witnesses)):
        yield f"it counts {forged} forged rows, but has {len(rows)} witnesses"
    # Each node of a graph is attacked on the same input, and a table may have some rows twice.
    elif len(rows) > 2 and not report.subject["graph"] and not differs(witnesses.inputs, witnesses.inputs[:1]).any():
        yield "its witnesses are one row repeated"
