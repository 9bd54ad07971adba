"""An audit on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from nullsight.errors import printable
from nullsight.reports import wording
from nullsight.reports.attributions import AttributionReport
from nullsight.reports.pages import percent

_STYLES = {
    "forgeable": "bold red",
    "rare": "yellow",
    "inconclusive": "yellow",
    "unbroken": "blue",
    "certified": "green",
}


def text(words: str, style: str = "") -> Text:
    """Words that may be the user's own: never read as markup or as control codes."""
    return Text(printable(words), style)


def show(report: AttributionReport) -> None:
    console = Console()
    console.print(text(wording.title(report), _STYLES[report.verdict]))
    console.print(text(wording.summary(report)))
    table = Table("explainer", "scope", "verdict", "forged", "95% interval", "certified", box=None, pad_edge=False)
    for each in report.findings:
        table.add_row(
            text(each.explainer),
            each.scope,
            text(each.verdict, _STYLES[each.verdict]),
            f"{each.counts['forgeable']} of {each.total}",
            " to ".join(map(percent, each.interval)),
            str(each.counts["certified"]),
        )
    console.print("", table, "")
    for line in (*wording.cautions(report), *report.notes):
        console.print(text(f"• {line}"))


@contextmanager
def progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal or a notebook. Gives the function that advances it."""
    console = Console(stderr=True)
    columns = ("Auditing", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not (shown and (console.is_terminal or console.is_jupyter))
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)
