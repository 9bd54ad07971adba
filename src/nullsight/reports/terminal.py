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
_STYLES = {
    "forgeable": "bold red",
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
    """The page's first screen, a line for each finding, and how files were `read`, which is worth checking at once."""
    from nullsight.reports.subject import baselines
    from nullsight.reports.wording.summary import summarise

    console, summary = Console(), summarise(report)
    console.print(text(summary.title, _STYLES[summary.tone]))
    for name, fact in summary.facts.items():
        console.print(text(f"{name}: {fact}"))
    others = [f"{trial.rules}: {trial.count}." for trial in summary.trials[1:]]
    kinds = [f"{kind.rows:>6,} {kind.name:<11}{kind.meaning}" for kind in summary.kinds]
    sections = {
        "What was found": [" ".join(summary.found), *kinds, *others, *summary.rules, *summary.cautions],
        "How bad it is": [" ".join(summary.severity)],
    }
    for heading, lines in sections.items():
        console.print("", text(heading, "bold"), *map(text, lines), sep="\n")
    console.print("", text("What to do", "bold"), sep="\n")
    for place, step in enumerate(summary.steps, 1):
        console.print(text(f"{place}. {step.action} {step.reason}"))
        for line in step.command.splitlines():
            console.print(text(f"   {line}", "cyan"), soft_wrap=True)
    console.print("", _table(report))
    notes = [note for note in read if note not in summary.cautions]
    if any(finding.restated for finding in report.findings):
        notes.insert(0, "A restated row's reasons changed, but too narrowly to count as forged.")
    for note in (*(f"Explanations from {baseline}." for baseline in baselines(report)), *notes):
        console.print(text(f"• {note}", "dim"))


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
