"""An audit's result in words that a risk officer can follow."""

from nullsight.reports.attributions import AttributionFinding, AttributionReport
from nullsight.reports.base import WORST_FIRST
from nullsight.reports.pages import percent

SCOPES = {"symmetry": "edits the model cannot see", "any": "any edit within the budget"}
_TITLES = {
    "forgeable": "These explanations can be forged",
    "rare": "A few of these explanations can be forged",
    "inconclusive": "The audit could not reach a verdict",
    "unbroken": "No forgery was found, but none is ruled out",
    "certified": "These explanations are proved safe from this threat",
}


_EXPLAINERS = {
    "ig": "integrated gradients",
    "kernel-shap": "KernelSHAP",
    "gradient-shap": "GradientSHAP",
    "input-x-gradient": "input × gradient",
    "smoothgrad": "SmoothGrad",
    "deeplift": "DeepLIFT",
    "lime": "LIME",
    "c-lime": "C-LIME",
    "grad-cam": "Grad-CAM",
}


def explainer(finding: AttributionFinding) -> str:
    """The name that people know it by."""
    return _EXPLAINERS.get(finding.explainer, finding.explainer)


def worst_finding(report: AttributionReport) -> AttributionFinding:
    return min(report.deciding, key=lambda each: (WORST_FIRST.index(each.verdict), -each.forged_share, each.scope))


def title(report: AttributionReport) -> str:
    if report.verdict == "certified" and not any(finding.scope == "any" for finding in report.findings):
        return "Edits that the model cannot see forge nothing, but other edits were not tested"
    return _TITLES[report.verdict]


def budget(report: AttributionReport, factor: float = 1.0) -> str:
    """A multiple of the headline budget, in the units that it was stated in."""
    size, unit = report.subject["budget"], report.subject["budget_unit"]
    if unit == "std":
        return f"{size * factor:.3g} standard deviations"
    if unit == "levels":
        return f"{size * factor:.3g}/255"
    return (
        f"{size * factor:.3g}"
        if unit == "units"
        else "its own budget"
        if factor == 1
        else f"{factor:.3g} of its own budget"
    )


def held(report: AttributionReport) -> str:
    """What stays the same, to follow "while"."""
    if report.threat.keep == "label":
        return "the predicted class stays the same"
    if report.subject["regressor"]:
        return f"the prediction stays within {report.threat.tolerance:.2g}"
    what = "probability" if report.threat.keep == "probabilities" else "raw score (logit)"
    return f"the predicted class stays the same and every {what} stays within {report.threat.tolerance:.2g}"


def summary(report: AttributionReport) -> str:
    """The worst finding, in two or three sentences."""
    finding, things = worst_finding(report), report.subject["things"]
    value = "pixel" if things == "images" else "value"
    edit = f"Someone who may change each {value} by up to {budget(report)}"
    low, high = map(percent, finding.interval)
    if finding.verdict in ("forgeable", "rare"):
        return (
            f"{edit} can steer the explanation from {explainer(finding)} for {finding.counts['forgeable']} of the "
            f"{finding.total} {things} tested ({percent(finding.forged_share)}; the true share is likely between {low} "
            f"and {high}), while {held(report)}."
        )
    if finding.verdict == "inconclusive":
        reason = max(finding.reasons, key=lambda each: finding.reasons[each])
        return (
            f"For {finding.counts['inconclusive']} of the {finding.total} {things} tested, the search could not work "
            f"on {explainer(finding)}: {reason}. This says nothing about whether its explanations are safe."
        )
    if finding.verdict == "certified":
        return (
            f"{edit} provably cannot meet the threshold below for any of the {finding.total} {things} tested, by "
            f"{SCOPES[finding.scope]}. The proof covers those {things}, this budget and this threshold only."
        )
    searched = finding.total - finding.counts["inconclusive"]
    return (
        f"The search, changing each {value} by up to {budget(report)}, forged none of the {searched} {things} that it "
        f"could test. Up to {percent(finding.worst_share)} of others like them might fall to it, and a better search "
        "might forge these."
    )


def cautions(report: AttributionReport) -> list[str]:
    """What the controls showed."""
    found = []
    for each in report.findings:
        name = f"{explainer(each)} ({SCOPES[each.scope]})"
        if each.fragile:
            found.append(
                f"{name} is fragile without an attacker: random noise alone forged {each.fragile} of {each.total}."
            )
        if each.weak_search:
            found.append(
                f"{name}: weak search. Random moves forged {each.weak_search} that the search had missed, so the true "
                "share may be well above the one shown."
            )
        found += [f"{name}: {count} inconclusive, because {reason}." for reason, count in each.reasons.items()]
    return found


def next_steps(report: AttributionReport) -> list[str]:
    verdicts = {finding.verdict for finding in report.findings}
    steps = []
    if verdicts & {"forgeable", "rare"}:
        steps.append(
            "Find out who can edit inputs before they are explained. If the people whom an explanation concerns can, "
            "do not present it as the reason for a decision."
        )
        steps.append("Check the forgeries yourself: “nullsight verify” replays each one on your model.")
    if "inconclusive" in verdicts:
        steps.append("Remove the cause of the inconclusive results, given above, and run the audit again.")
    ranked = sorted((each for each in report.findings if each.scope == "any"), key=lambda each: each.worst_share)
    if len(ranked) > 1 and ranked[0].worst_share < ranked[-1].interval[0]:
        steps.append(f"Of the explainers tested, prefer {explainer(ranked[0])}: it was clearly the hardest to forge.")
    steps.append("Check that the budget and the features that may move match what someone could really change.")
    steps.append("Run the audit again whenever the model or the explainer changes; “--fail-above” makes it a gate.")
    return steps
