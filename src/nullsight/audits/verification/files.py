"""Checks that a saved report's files are those that its facts give."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nullsight
from nullsight.reports.attribution_report import AttributionReport
from nullsight.reports.storage import FORMAT_VERSION, checksum, witnesses_name

# The oldest format that each earlier release wrote.
_FORMAT_OF_RELEASE = {"0.1": 1, "0.2": 2, "0.3": 3}
# Another version of Matplotlib draws the same figure in other bytes.
_PICTURE = re.compile(rb"data:image/[a-z+]+;base64,[A-Za-z0-9+/=]+")


def release_of(report: Any) -> str:
    """The version of nullsight that made the audit."""
    return str((getattr(report, "provenance", None) or report.subject["versions"])["nullsight"])


def oldest_format(report: Any) -> int:
    """That the release which made the audit can have written."""
    return _FORMAT_OF_RELEASE.get(".".join(release_of(report).split(".")[:2]), FORMAT_VERSION)


def check_files(place: Path, report: Any) -> tuple[list[str], list[str]]:
    """The signs that the files which `report` was loaded from are not as they were saved, and what cannot be told."""
    path = place / "report.json" if place.is_dir() else place
    problems, unchecked = _alterations(path, report), list[str]()
    derived: dict[str, Callable[[], bytes]] = {"report.html": lambda: report.saved_page().encode()}
    if isinstance(report, AttributionReport):
        from nullsight.reports.rows import rows_csv

        derived["rows.csv"] = lambda: rows_csv(report)
    for name, derive in derived.items():
        if not path.with_name(name).is_file():
            continue
        if release_of(report) != nullsight.__version__:
            unchecked.append(f"{name}, which another release wrote")
            continue
        saved, expected = (content.replace(b"\r\n", b"\n") for content in (path.with_name(name).read_bytes(), derive()))
        if _PICTURE.sub(b"", saved) != _PICTURE.sub(b"", expected):
            problems.append(f"{name} is not what the report's facts give")
        elif saved != expected:
            unchecked.append(f"the pictures in {name}, which are not drawn as they are here")
    return problems, unchecked


def _alterations(path: Path, report: Any) -> list[str]:
    document, problems = json.loads(path.read_bytes()), []
    if document["version"] < oldest_format(report):
        problems.append(f"it is labelled as format {document['version']}, which its release did not write")
    if document.get("checksum", document["version"] < 3) not in (True, checksum(document)):
        problems.append("report.json was changed after it was saved")
    name = document.get("witnesses")
    if name is not None and witnesses_name(path.with_name(Path(name).name).read_bytes()) != name:
        problems.append(f"{name} was changed after it was saved")
    stated = [(stored.get("verdict"), stored.get("forged_share")) for stored in document["findings"]]
    if document.get("verdict") != report.verdict or stated != [
        (finding.verdict, finding.forged_share) for finding in report.findings
    ]:
        problems.append("its verdicts and shares do not follow from its counts")
    return problems
