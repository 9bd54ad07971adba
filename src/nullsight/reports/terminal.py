"""An audit on the terminal."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from nullsight.errors import printable
from nullsight.reports.attributions import AttributionResults
from nullsight.reports.pages import percent

_LOG = logging.getLogger("nullsight.progress")
# Seconds between lines of progress: often enough that a CI server sees the job is alive.
_QUIET = 10
# Of how bad it is, the terminal gives only the plainest case and what it shows.
_SENTENCES = 2
_STYLES = {
    "forgeable": "bold red",
    "understated": "bold red",
    "rare": "yellow",
    "inconclusive": "yellow",
    "restated": "yellow",
    "unbroken": "blue",
    "certified": "green",
}


def text(words: str, style: str = "") -> Text:
    """Words that may be the user's own: never read as markup or as control codes."""
    return Text(printable(words), style)


def show(report: AttributionResults, read: Sequence[str] = ()) -> None:
    """The worst finding and what to do, in a screenful; and how files were `read`, which is worth checking at once."""
    from nullsight.reports.subject import frozen, limit
    from nullsight.reports.wording.summary import summarise

    console, summary = Console(), summarise(report)
    console.print(text(summary.title, _STYLES[summary.tone]), "", _table(report), "", sep="\n")
    forged = any(kind.rows for kind in summary.kinds)
    found = [f"{kind.rows:>4,} {kind.name:<11}{kind.meaning}" for kind in summary.kinds if kind.rows]
    found = [*report.understatements(), *found] if forged else [" ".join(summary.found)]
    found += [f"{trial.rules}: {trial.count}." for trial in summary.trials[1:]]
    console.print(*map(text, [*found, " ".join(summary.severity[:_SENTENCES]), *summary.cautions]), "", sep="\n")
    for place, step in enumerate(summary.steps, 1):
        console.print(text(f"{place}. {step.action}", "bold"))
        for line in step.command.splitlines():
            console.print(text(f"   {line}", "cyan"), soft_wrap=True)
    # A pass means little without the rules that it was reached under.
    rules = [f"The edit limit: {limit(report)}.", frozen(report, 3)] if forged else summary.rules
    notes = [
        f"{summary.facts['Model']}. {summary.facts['Data']}.",
        *rules,
        *(note for note in read if note not in summary.cautions),
    ]
    console.print("", *(text(note, "dim") for note in notes if note), sep="\n")


def _table(report: AttributionResults) -> Table:
    table = Table(
        "explainer", "scope", "verdict", "forged", "95% interval", "restated", "proved", box=None, pad_edge=False
    )
    for finding in report.worst_first:
        table.add_row(
            text(finding.explainer),
            finding.scope,
            text(finding.verdict, _STYLES[finding.verdict])
            if finding in report.deciding
            else text("not counted", "dim"),
            f"{finding.counts['forgeable']} of {finding.total}",
            " to ".join(map(percent, finding.interval)),
            "" if finding.restated is None else str(finding.restated),
            str(finding.counts["certified"]),
        )
    return table


@contextmanager
def progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal or a notebook, or else a log. Gives the function to advance it."""
    console = Console(stderr=True)
    drawn = console.is_terminal or console.is_jupyter
    columns = ("Auditing", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not (shown and drawn)) as bar:
        task, began, due = bar.add_task("", total=total), time.monotonic(), 0.0

        def advance(done: int) -> None:
            nonlocal due
            bar.advance(task, done)
            if shown and not drawn and ((elapsed := time.monotonic() - began) >= due or bar.finished):
                _LOG.info("Auditing: %d%% searched after %d s", bar.tasks[0].percentage, elapsed)
                due = elapsed + _QUIET

        advance(0)
        yield advance


@contextmanager
def logged_progress() -> Iterator[None]:
    """Send the log of progress to standard error, as the command does. The library leaves logging to its user."""
    handler, level = logging.StreamHandler(sys.stderr), _LOG.level
    _LOG.addHandler(handler)
    _LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        _LOG.removeHandler(handler)
        _LOG.setLevel(level)
