"""A gate's result as JUnit XML, which CI servers display."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from nullsight.errors import printable
from nullsight.reports.base import Report
from nullsight.reports.storage import write_whole


def write_junit(report: Report, path: Path, share: float | None, kinds: Sequence[str] | None = None) -> None:
    """One test case a finding. Without a gate's `share`, the forgeable and inconclusive ones fail."""
    suite = ElementTree.Element("testsuite", name="nullsight")
    if report.understated or not report.findings:
        case = ElementTree.SubElement(suite, "testcase", classname="crosscheck", name="understated")
        if report.understated:
            ElementTree.SubElement(case, "failure", message=printable(" ".join(report.understatements())))
    for whole in report.findings:
        finding = whole if kinds is None else whole.counting(kinds)
        case = ElementTree.SubElement(suite, "testcase", classname=printable(finding.explainer), name=finding.scope)
        summary = f"{finding.verdict}: {finding.describe_counts()}"
        ungated = summary if finding.verdict in ("forgeable", "inconclusive") else None
        if (failure := ungated if share is None else finding.failure(share)) and whole in report.deciding:
            ElementTree.SubElement(case, "failure", message=printable(failure))
        ElementTree.SubElement(case, "system-out").text = summary
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    write_whole(path, ElementTree.tostring(suite, "utf-8", xml_declaration=True))
