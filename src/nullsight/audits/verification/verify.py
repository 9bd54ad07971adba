"""`ns.verify`: check everything in a report that can be recomputed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nullsight.audits.verification.files import check_files
from nullsight.core.goals.base import Goal
from nullsight.errors import InputError
from nullsight.reports.base import Report
from nullsight.reports.loading import REPORT_KINDS, load_report
from nullsight.reports.verification import Checks, Verification


def verify(
    report: Report | str | Path,
    model: Any,
    *,
    inputs: Any = None,
    explainers: Sequence[Any] = (),
    goal: Goal | None = None,
    concepts: Mapping[str, Any] | None = None,
    negatives: Any = None,
) -> Verification:
    """Check a report's counts, and judge its witnesses again, with its own threat, goal and explainers.

    The result is true if nothing contradicts the report. It lists the `problems`, and what was left `unchecked`.

    Args:
        report: A report, or the folder that it was saved to.
        model: The audited model.
        inputs: The audited inputs, or a concept audit's class images. With them, each row is proved safe again at
            its `safe_below`, and each witness is tied to its row.
        explainers: Those of the report's explainers that are your own code, in their order.
        goal: The report's goal, if that is your own code.
        concepts: A concept audit's tokens, by name.
        negatives: A concept audit's negatives.
    """
    saved = isinstance(report, str | Path)
    loaded = load_report(report) if isinstance(report, str | Path) else report
    if not REPORT_KINDS[loaded.kind].check:
        raise InputError("A comparison holds a report for each model. Verify each of those, with its own model.")
    checks, given = Checks(), {"explainers": explainers, "goal": goal, "concepts": concepts, "negatives": negatives}
    try:
        if saved:
            checks.problems, checks.unchecked = check_files(Path(str(report)), loaded)
        resolve_name(REPORT_KINDS[loaded.kind].check)(checks, loaded, model, inputs=inputs, **given)
    except (KeyError, TypeError, IndexError, AttributeError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"The report{f' in {report}' * saved} is damaged ({error!r}). Restore it, or audit again."
        ) from error
    return checks.result()
