"""`ns.load_report`."""

import pkgutil
from pathlib import Path
from typing import Any

from nullsight.errors import InputError
from nullsight.reports.storage import read_report

_KINDS = {
    "attributions": "nullsight.reports.attributions:AttributionReport",
    "concepts": "nullsight.concepts.report.findings:ConceptReport",
}


def load_report(folder: str | Path) -> Any:
    """The report that was saved in `folder`. Nothing in it is run."""
    kind, data, tensors = read_report(Path(folder))
    if kind not in _KINDS:
        raise InputError(f"The report in {folder} is of the kind {kind!r}, which this release does not know. Upgrade.")
    try:
        report = pkgutil.resolve_name(_KINDS[kind]).restored(data, tensors)
        # Working out the verdict reads every count.
        repr(report)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"The report in {folder} is damaged ({error!r}). Restore it, or run the audit again."
        ) from error
    return report
