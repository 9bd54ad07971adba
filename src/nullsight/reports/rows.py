"""An audit's result row by row."""

import math
from typing import Any

import numpy as np
import pandas as pd

from nullsight.data.inputs import differs
from nullsight.reports.attributions import AttributionFinding, AttributionReport, Witnesses

_MOST_LISTED = 12


def row_label(report: AttributionReport, row: int) -> Any:
    return report.subject["row_labels"].get(str(row), row)


def column_name(report: AttributionReport, column: int) -> str:
    names = report.subject["feature_names"]
    return names[column] if names else f"feature {column}"


def cell(report: AttributionReport, column: int, value: float) -> str:
    """One value of a table as its owner would write it."""
    if math.isnan(value):
        return "blank"
    levels = report.subject["categories"].get(column_name(report, column))
    return (
        levels[round(value)]
        if levels
        else np.format_float_positional(value, 6 + max(0, len(f"{abs(value):.0f}") - 6), fractional=False, trim="-")
    )


def edits(report: AttributionReport, witnesses: Witnesses, index: int) -> tuple[int, str]:
    """How many values one witness changes, and which, in words."""
    before, after = witnesses.clean_inputs[index].flatten(), witnesses.inputs[index].flatten()
    changed = differs(before, after).nonzero()[:, 0].tolist()
    if len(report.subject["shape"]) > 1:
        return len(changed), f"{len(changed):,} values"
    listed = [
        f"{column_name(report, at)}: {cell(report, at, float(before[at]))} → {cell(report, at, float(after[at]))}"
        for at in changed[:_MOST_LISTED]
    ]
    return len(changed), "; ".join(listed + [f"and {len(changed) - len(listed)} more"] * (len(changed) > len(listed)))


def row_frame(report: AttributionReport) -> pd.DataFrame:
    return pd.concat([_lines(report, finding) for finding in report.findings], ignore_index=True)


def _lines(report: AttributionReport, finding: AttributionFinding) -> pd.DataFrame:
    verdicts = dict(sorted((row, verdict) for verdict, rows in finding.rows.items() for row in rows))
    stored = finding.witnesses
    edited = {} if stored is None else {row: edits(report, stored, at) for at, row in enumerate(stored.rows.tolist())}
    # Reports from before these were measured have none.
    unmeasured = [None] * len(verdicts)
    return pd.DataFrame(
        {
            "row": [row_label(report, row) for row in verdicts],
            "explainer": finding.explainer,
            "scope": finding.scope,
            "verdict": list(verdicts.values()),
            **{name: np.array(finding.measures.get(name, unmeasured), float) for name in ("forged_at", "safe_below")},
            "edits": np.array([edited[row][0] if row in edited else None for row in verdicts], float),
            "edited": [edited[row][1] if row in edited else "" for row in verdicts],
            "implausible": [finding.implausible.get(str(row), "") for row in verdicts],
        }
    )
