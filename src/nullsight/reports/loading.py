"""`ns.load_report`."""

import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

from nullsight.errors import InputError
from nullsight.reports.storage import read_report


class ReportKind(NamedTuple):
    """Where a kind's class is, and the function that verifies it. Neither is imported until a report needs it."""

    report: str
    check: str


REPORT_KINDS = {
    "attributions": ReportKind(
        "nullsight.reports.attribution_report:AttributionReport",
        "nullsight.audits.verification.attributions:check_attributions",
    ),
    "comparison": ReportKind("nullsight.reports.comparison:Comparison", ""),
    "crosscheck": ReportKind(
        "nullsight.reports.crosscheck:CrosscheckReport", "nullsight.audits.crosscheck.run:check_crosscheck"
    ),
    "concepts": ReportKind(
        "nullsight.concepts.report.report:ConceptReport", "nullsight.concepts.audit.verification:check_concepts"
    ),
}


def load_report(folder: str | Path) -> Any:
    """The report that was saved in `folder`. Nothing in it is run."""
    kind, data, tensors = read_report(Path(folder))
    if kind not in REPORT_KINDS:
        raise InputError(f"The report in {folder} is of the kind {kind!r}, which this release does not know. Upgrade.")
    try:
        if "parts" in data:
            home = Path(folder) if Path(folder).is_dir() else Path(folder).parent
            data["parts"] = {name: load_report(home / Path(part).name) for name, part in data["parts"].items()}
        report = pkgutil.resolve_name(REPORT_KINDS[kind].report).restored(data, tensors)
        # Working out the verdict reads every count.
        repr(report)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"The report in {folder} is damaged ({error!r}). Restore it, or run the audit again."
        ) from error
    return report
