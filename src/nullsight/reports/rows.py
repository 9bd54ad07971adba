"""An audit's result row by row."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nullsight.core.inputs import as_json
from nullsight.errors import InputError, listed, printable
from nullsight.files.labels import restored_labels
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.cards.base import Card
from nullsight.reports.cards.registry import cards_of
from nullsight.reports.storage import write_whole

# Where a spreadsheet may begin a cell, in any locale, and would read what follows as a formula.
_FORMULA = re.compile(r"""(^|[;,\n])(?=[\s"]*[=+\-@＝＋－＠])""")


def row_frame(report: AttributionResults) -> pd.DataFrame:
    return pd.concat([_lines(report, finding) for finding in report.findings], ignore_index=True)


def _labels(report: AttributionResults, rows: Iterable[int]) -> list[Any]:
    stored = [report.subject["row_labels"].get(str(row), row) for row in rows]
    return restored_labels(stored, report.subject.get("label_kinds", ()))


def _lines(report: AttributionResults, finding: AttributionFinding) -> pd.DataFrame:
    verdicts, cards = finding.verdict_of, {card.row: card for card in cards_of(report, finding)}
    # Reports from before these were measured have none.
    unmeasured = [None] * len(verdicts)
    removable = finding.measures.get("removable", unmeasured)
    return pd.DataFrame(
        {
            "row": _labels(report, verdicts),
            "position": list(verdicts),
            "explainer": finding.explainer,
            "scope": finding.scope,
            "verdict": list(verdicts.values()),
            "kind": list(finding.kind_of.values()),
            **{name: np.array(finding.measures.get(name, unmeasured), float) for name in ("forged_at", "safe_below")},
            "removable": [reason[1] if reason else "" for reason in removable],
            "removable_place": np.array([reason and reason[0] for reason in removable], float),
            "edits": np.array([cards[row].edits if row in cards else None for row in verdicts], float),
            "edited": [cards[row].edited() if row in cards else "" for row in verdicts],
            "implausible": [
                cards[row].doubt if row in cards else finding.implausible.get(str(row), "") for row in verdicts
            ],
        }
    )


def write_rows(report: AttributionResults, path: Path) -> None:
    write_whole(path, rows_csv(report))


def rows_csv(report: AttributionResults) -> bytes:
    """`report.frame()` as a CSV file in which a spreadsheet reads all text as text."""

    def as_text(cell: Any) -> Any:
        return _FORMULA.sub(r"\1'", printable(str(cell))) if isinstance(cell, str | tuple) else cell

    # Excel reads UTF-8 only after a byte-order mark.
    return row_frame(report).map(as_text).to_csv(index=False).encode("utf-8-sig")


def find_card(report: AttributionResults, row: Any, explainer: str | None, scope: str | None) -> Card:
    """The card of the row with this label, from the worst of the chosen findings that has one."""
    chosen = [
        finding
        for finding in report.worst_first
        if explainer in (None, finding.explainer) and scope in (None, finding.scope)
    ]
    if not chosen:
        known = [(finding.explainer, finding.scope) for finding in report.findings]
        raise InputError(f"No finding has explainer={explainer!r} and scope={scope!r}. There are {listed(known)}.")
    audited = chosen[0].verdict_of
    meant = {at for at, label in zip(audited, _labels(report, audited), strict=True) if as_json(label) == as_json(row)}
    if card := next((card for finding in chosen for card in cards_of(report, finding) if card.row in meant), None):
        return card
    verdicts = {finding.verdict_of[at] for finding in chosen for at in meant}
    if not verdicts:
        raise InputError(f"The row {row!r} was not audited. Pass a label from the 'row' column of report.frame().")
    if "forgeable" in verdicts:
        raise InputError(
            f"The row {row!r} was forged, but the report does not hold its witness: it was saved without witnesses, or "
            "kept only the strongest. Audit that row again."
        )
    raise InputError(f"The row {row!r} has no forgery to plot: it is {' or '.join(sorted(verdicts))}.")
