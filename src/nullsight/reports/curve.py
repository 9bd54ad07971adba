"""The share of rows that are forged, and that are proved safe, at each budget."""

from collections.abc import Sequence

import numpy as np

from nullsight.reports.attributions import AttributionFinding
from nullsight.reports.pages import drawing, embedded, number
from nullsight.reports.subject import SCOPES, explainer

_ACROSS, _POINTS = 2, 400


def shares_at(finding: AttributionFinding, budgets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares forged and proved safe at each of these multiples of the headline budget."""
    if not finding.measures:
        # The first two formats have only the counts at a few budgets, and proofs at the headline one.
        counts = np.array([[point["forged"] * (point["budget"] <= at) for point in finding.sweep] for at in budgets])
        return counts.max(1) / finding.total, (budgets <= 1) * finding.counts["certified"] / finding.total
    forged_at, safe_below = (np.array(finding.measures[name], float) for name in ("forged_at", "safe_below"))
    return (forged_at <= budgets[:, None]).mean(1), (safe_below >= budgets[:, None]).mean(1)


def budget_curve(findings: Sequence[AttributionFinding]) -> str | None:
    """A panel for each finding that was searched at several budgets and has something to show; None if none has."""
    widest = max(point["budget"] for finding in findings for point in finding.sweep)
    budgets = widest * np.arange(1, _POINTS + 1) / _POINTS
    curves = [(finding, *shares_at(finding, budgets)) for finding in findings if len(finding.sweep) > 1]
    # A forgery at the widest budget alone would be a single point.
    if not (curves := [(finding, forged, safe) for finding, forged, safe in curves if (forged + safe)[:-1].any()]):
        return None
    across = min(_ACROSS, len(curves))
    down = -(-len(curves) // across)
    with drawing(9, 0.4 + 2.3 * down) as figure:
        for place, (finding, forged, safe) in enumerate(curves, 1):
            axes = figure.add_subplot(down, across, place)
            parts = {"Forged": "#d9534a", "Neither forged nor proved safe": "#e6eaee", "Proved safe": "#8cc5a2"}
            axes.stackplot(budgets, forged, 1 - forged - safe, safe, colors=parts.values(), labels=parts, step="post")
            axes.axvline(1, color="#1c2430", linestyle=":", linewidth=1.2)
            ticks = np.linspace(0, widest, 5)
            axes.set_xticks(ticks, [f"{number(tick, 2)} ×" for tick in ticks])
            axes.set_yticks([0, 0.5, 1], ["0%", "50%", "100%"])
            axes.set(xlim=(0, widest), ylim=(0, 1), xlabel="Size of the edit, as a multiple of the edit limit")
            axes.set_title(f"{explainer(finding)}: {SCOPES[finding.scope]}", fontsize=10)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return embedded(figure)
