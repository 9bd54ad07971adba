"""A concept audit on the terminal."""

from rich.console import Console

from nullsight.concepts.report import wording as words
from nullsight.concepts.report.findings import ConceptResults
from nullsight.reports.terminal import text


def show(report: ConceptResults) -> None:
    console = Console()
    console.print(text(words.title(report), "bold"))
    for finding in words.worst_first(report):
        console.print("", text(f"{finding.concept}: {words.badge(finding)}", "bold"), sep="\n")
        console.print(text(" ".join([words.summary(report, finding), *words.severity(report, finding)])))
    console.print("", text("What to do", "bold"), sep="\n")
    for line in (*words.actions(report), *words.cautions(report)):
        console.print(text(f"• {line}"))
    for note in report.notes:
        console.print(text(note, "dim"))
