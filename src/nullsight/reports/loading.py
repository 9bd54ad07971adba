"""`ns.load_report`."""

import json
import pkgutil
from pathlib import Path
from typing import Any

from nullsight.errors import InputError
from nullsight.reports.storage import checksum, read_report, witnesses_name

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


def alterations(place: Path, report: Any) -> list[str]:
    """The signs that the files which `report` was loaded from are not as they were saved."""
    path = place / "report.json" if place.is_dir() else place
    document, found = json.loads(path.read_bytes()), []
    if document.get("checksum", document["version"] < 3) not in (True, checksum(document)):
        found.append("report.json was changed after it was saved")
    name = document.get("witnesses")
    if name is not None and witnesses_name(path.with_name(Path(name).name).read_bytes()) != name:
        found.append(f"{name} was changed after it was saved")
    stated = [(each.get("verdict"), each.get("forged_share")) for each in document["findings"]]
    if document.get("verdict") != report.verdict or stated != [
        (each.verdict, each.forged_share) for each in report.findings
    ]:
        found.append("its verdicts and shares do not follow from its counts")
    return found
