"""The page of an attribution audit, and its first screen for a notebook."""

from nullsight.reports import subject
from nullsight.reports.attributions import AttributionResults
from nullsight.reports.cards.registry import plainest
from nullsight.reports.curve import budget_curve
from nullsight.reports.intervals import wilson
from nullsight.reports.pages import render
from nullsight.reports.wording import findings, remedies
from nullsight.reports.wording.commands import named_threat
from nullsight.reports.wording.summary import summarise

# How many forgeries are shown for the worst finding, and for how many findings in all.
_CARDS_OF_WORST, _ILLUSTRATED = 2, 8
_MOST_COLUMNS = 300


def page(report: AttributionResults) -> str:
    deciding = report.worst_first[: len(report.deciding)]
    cards = [
        card
        for place, finding in enumerate(deciding[:_ILLUSTRATED])
        for card in plainest(report, finding, 1 if place else _CARDS_OF_WORST)
    ]
    columns, summary = subject.allowances(report), summarise(report)
    steps = [*summary.steps, *(step for finding in deciding for step in remedies.remedies(report, finding))]
    return render(
        "attributions.html",
        report=report,
        summary=summary,
        deciding=deciding,
        cards=cards,
        curve=budget_curve(deciding),
        columns=columns if len(columns) <= _MOST_COLUMNS else [],
        findings=findings,
        remedies=remedies,
        subject=subject,
        wilson=wilson,
        commands=[step for step in dict.fromkeys(steps) if step.command],
        named_threat=named_threat(report),
    )


def notebook_cell(report: AttributionResults) -> str:
    return render("notebook.html", report=report, summary=summarise(report), subject=subject)
