"""A concept audit on the terminal."""

from rich.console import Console
from rich.table import Table

from nullsight.concepts.report import wording as words
from nullsight.concepts.report.findings import ConceptReport
from nullsight.reports.terminal import text


def show(report: ConceptReport) -> None:
    console = Console()
    console.print(text(words.title(report), "bold"), text(words.importance(report)), sep="\n")
    console.print(text(words.summary(report)))
    table = Table(box=None, pad_edge=False)
    for heading in ("concept", "layer", "magnitude", "p", "verdict", "attacked", "least ε"):
        table.add_column(heading, overflow="fold")
    for finding in report.findings:
        for layer, outcome in finding.layers.items():
            clean = outcome.readings["clean"]
            table.add_row(
                text(finding.concept),
                text(layer),
                f"{clean.magnitude:+.3g}",
                f"{clean.adjusted_p_value:.2g}",
                outcome.verdict,
                words.attacked(outcome),
                words.budget(report, outcome.smallest_epsilon) if outcome.source else "",
            )
    console.print("", table, "")
    remedies = [f"{each.concept}: {words.remedy(each.screen)}" for each in report.findings if each.screen]
    for line in (*remedies, *words.cautions(report)):
        console.print(text(f"• {line}"))
