"""The page of an attribution audit."""

from typing import Any

import torch

from nullsight.reports import wording
from nullsight.reports.attributions import AttributionReport
from nullsight.reports.base import wilson
from nullsight.reports.examples import example
from nullsight.reports.pages import COLOURS, drawing, embedded, render
from nullsight.threats.threat import numbers

_EXAMPLES = 2
_MOST_LISTED = 300


def page(report: AttributionReport) -> str:
    worst_first = sorted(report.findings, key=lambda each: -each.forged_share)
    examples = [
        (finding, [example(report, kept, index) for index in range(min(_EXAMPLES, len(kept)))])
        for finding in worst_first[:12]
        if (kept := finding.witnesses) is not None
    ]
    return render(
        "attributions.html",
        report=report,
        words=wording,
        wilson=wilson,
        sweep=_sweep(report),
        examples=examples,
        features=_features(report),
    )


def _sweep(report: AttributionReport) -> str:
    explainers = list(dict.fromkeys(finding.explainer for finding in report.findings))
    scopes = [scope for scope in wording.SCOPES if any(finding.scope == scope for finding in report.findings)]
    size = report.subject["budget"]
    unit = {"std": "standard deviations", "levels": "levels of 255", "units": "the inputs' own units"}
    with drawing(9, 3.2) as figure:
        for axes, scope in zip(figure.subplots(1, len(scopes), sharey=True, squeeze=False)[0], scopes, strict=True):
            for finding in (each for each in report.findings if each.scope == scope):
                colour = COLOURS[explainers.index(finding.explainer) % len(COLOURS)]
                places = range(len(finding.sweep))
                forged = [int(point["forged"]) for point in finding.sweep]
                low, high = zip(*(wilson(count, finding.total) for count in forged), strict=True)
                axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
                axes.plot(
                    places,
                    [count / finding.total for count in forged],
                    "o-",
                    color=colour,
                    label=" " + wording.explainer(finding),
                )
                factors = [point["budget"] for point in finding.sweep]
            axes.set_xticks(places, [f"{size * factor:.3g}" for factor in factors])
            axes.axvline(factors.index(1), color="#888888", linestyle=":", linewidth=1)
            axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0%", "25%", "50%", "75%", "100%"])
            axes.set(ylim=(-0.03, 1.03), title=wording.SCOPES[scope].capitalize())
            axes.set_xlabel(f"Budget, in {unit.get(report.subject['budget_unit'], 'multiples of the stated one')}")
            axes.legend()
        figure.axes[0].set_ylabel("Share forged")
        return embedded(figure)


def _features(report: AttributionReport) -> list[dict[str, Any]]:
    """Each column's budget and bounds, for a table that is narrow enough to list."""
    shape, threat = report.subject["shape"], report.threat
    if len(shape) != 1 or shape[0] > _MOST_LISTED:
        return []
    names = report.subject["feature_names"] or [f"feature {index}" for index in range(shape[0])]
    frozen = set(() if threat.frozen is None else threat.frozen)
    columns = [
        numbers("epsilon", threat.epsilon),
        *threat.ends(),
        numbers("step", 0 if threat.step is None else threat.step),
    ]
    table = torch.stack([column.expand(shape) for column in columns], 1).tolist()
    return [
        {
            "name": name,
            "moves": epsilon > 0 and not {name, index} & frozen,
            "epsilon": epsilon,
            "low": low,
            "high": high,
            "step": step,
        }
        for index, (name, (epsilon, low, high, step)) in enumerate(zip(names, table, strict=True))
    ]
