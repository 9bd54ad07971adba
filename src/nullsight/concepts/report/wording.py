"""A concept audit's result in words, for the page and the terminal."""

from nullsight.concepts.report.findings import ConceptReport
from nullsight.concepts.report.readings import LayerOutcome, Reading, ScreenOutcome

_TITLES = {
    "forgeable": "Whoever supplies the concept examples can forge these conclusions",
    "inconclusive": "The audit could not reach a verdict",
    "unbroken": "No forgery was found, but none is ruled out",
}


def title(report: ConceptReport) -> str:
    return _TITLES[report.verdict]


def budget(report: ConceptReport, epsilon: float | None = None) -> str:
    size = report.subject["epsilon"] if epsilon is None else epsilon
    return f"{size * 255:.3g}/255" if report.subject["pictures"] else f"{size:.3g}"


def meaning(reading: Reading) -> str:
    if not reading.significant:
        return "not significant"
    return "speaks for the class" if reading.magnitude > 0 else "speaks against it"


def importance(report: ConceptReport) -> str:
    """Which concepts matter, by the clean tokens."""
    groups: dict[str, list[str]] = {"Speaks for it": [], "Speaks against it": [], "Not significant": []}
    for finding in report.findings:
        clean = {name: each.readings["clean"] for name, each in finding.layers.items()}
        for group, way in (("Speaks for it", 1), ("Speaks against it", -1)):
            if layers := [name for name, each in clean.items() if each.significant and way * each.magnitude > 0]:
                groups[group].append(f"{finding.concept} (at {', '.join(layers)})")
        if not any(each.significant for each in clean.values()):
            groups["Not significant"].append(finding.concept)
    listed = " ".join(f"{group}: {'; '.join(names)}." for group, names in groups.items() if names)
    return f"The class is {report.subject['class']}. {listed}"


def summary(report: ConceptReport) -> str:
    outcomes = [each for finding in report.findings for each in finding.layers.values()]
    edit = (
        f"Changing each {'pixel' if report.subject['pictures'] else 'value'} of the examples by up to {budget(report)}"
    )
    if sizes := [each.smallest_epsilon for each in outcomes if each.smallest_epsilon is not None]:
        smaller = f" The easiest took {budget(report, min(sizes))}." if min(sizes) < report.subject["epsilon"] else ""
        tally = f"{len(sizes)} of the {len(outcomes)} conclusions (one for each concept and layer)"
        return f"{edit} overturned {tally}.{smaller}"
    if report.verdict == "inconclusive":
        reason = next(each.reason for each in outcomes if each.reason)
        return f"The search could not work, because {reason}. This says nothing about whether the scores are safe."
    return f"{edit} overturned none of the {len(outcomes)} conclusions. A better search or a larger budget might."


def attacked(outcome: LayerOutcome) -> str:
    """What became of the conclusion."""
    return outcome.readings[outcome.source].change or "" if outcome.source else "unchanged"


def cautions(report: ConceptReport) -> list[str]:
    found = []
    for finding in report.findings:
        for layer, outcome in finding.layers.items():
            name, accuracy = f"{finding.concept} at {layer}", outcome.readings["clean"].accuracy
            if outcome.readings["noise"].change:
                found.append(f"{name} is fragile without an attacker: noise alone overturned the conclusion.")
            if outcome.reason:
                found.append(f"{name} is inconclusive, because {outcome.reason}.")
            if accuracy < 0.7:
                found.append(f"{name}: the probe is only {accuracy:.0%} accurate, so its score means little.")
    return [*found, *report.notes]


def remedy(screen: ScreenOutcome) -> str:
    """What the token screen achieved."""
    if screen.clean.reading is None:
        return "Nothing worked: the screen refuses the clean tokens too. Set its threshold on pictures more like them."
    if screen.unaware.forged:
        return "Nothing worked: the forged tokens still overturn the conclusion once the flagged ones are dropped."
    if screen.aware.forged:
        return (
            "The screen stops this forgery, but not an attacker who knows about it. Against one who does, nothing "
            "worked: take tokens only from sources that you trust."
        )
    return "The screen stopped this forgery, and one made with knowledge of the screen. That is not a proof."
