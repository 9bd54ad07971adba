"""A concept audit's result in plain words, for the page and the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nullsight.concepts.report.findings import ConceptFinding, ConceptResults
from nullsight.concepts.report.readings import LayerOutcome, Reading, ScreenOutcome
from nullsight.concepts.scoring.conclusions import conclusion
from nullsight.concepts.scoring.replication import LEAST_REPLICATION
from nullsight.reports.base import WORST_FIRST
from nullsight.reports.subject import joined

VERDICTS = {"forgeable": "can be forged", "inconclusive": "no verdict", "unbroken": "no forgery found"}
CONCLUSIONS = {1: "counts for the class", -1: "counts against the class", 0: "no clear effect"}
_CHANGES = {
    "reversed": "turned the answer into its opposite",
    "lost": "made the effect disappear",
    "gained": "made an effect appear",
}
_TITLES = {
    "forgeable": "Whoever supplies the examples can forge this explanation",
    "inconclusive": "The audit could not reach a verdict",
    "unbroken": "No forgery was found, but none is ruled out",
}
# Below this, a probe is not much better at telling a concept from the negatives than a coin is.
_LEAST_ACCURACY = 0.7


def number(value: float, *, sign: bool = False) -> str:
    """Three significant digits, never in scientific notation."""
    return np.format_float_positional(value, 3, fractional=False, trim="-", sign=sign)


def p_value(value: float) -> str:
    return "below 0.001" if value < 0.001 else f"{value:.3f}"


def budget(report: ConceptResults, epsilon: float | None = None) -> str:
    size = report.subject["epsilon"] if epsilon is None else epsilon
    return f"{number(size * 255)} of 255 brightness levels" if report.subject["pictures"] else number(size)


def class_name(report: ConceptResults) -> str:
    """The class's first name; ImageNet's classes have several."""
    name = report.subject["class"]
    return f"class {name}" if name == str(report.subject["target"]) else f"“{name.partition(', ')[0]}”"


def worst_first(report: ConceptResults) -> list[ConceptFinding]:
    return sorted(
        report.findings,
        key=lambda finding: (
            WORST_FIRST.index(tone([finding])),
            -finding.forged_share,
            min((outcome.fewest_tokens or 0 for outcome in forged(finding)), default=0),
        ),
    )


def layers_worst_first(finding: ConceptFinding) -> list[tuple[str, LayerOutcome]]:
    return sorted(finding.layers.items(), key=lambda x: (WORST_FIRST.index(x[1].verdict), x[1].fewest_tokens or 0))


def forged(finding: ConceptFinding) -> list[LayerOutcome]:
    return [outcome for outcome in finding.layers.values() if outcome.source]


def steered(finding: ConceptFinding) -> list[str]:
    """The layers at which choosing among the supplied tokens changed the conclusion."""
    return [name for name, outcome in finding.layers.items() if outcome.curation and outcome.curation.reading.change]


def tone(findings: Sequence[ConceptFinding]) -> str:
    """The worst verdict, which gives the colour. A finding that can be steered is never shown as reassuring."""
    worst = min((finding.verdict for finding in findings), key=WORST_FIRST.index)
    return "forgeable" if any(map(steered, findings)) else worst


def title(report: ConceptResults) -> str:
    if tone(report.findings) != report.verdict:
        return "Whoever chooses the examples can steer this explanation"
    return _TITLES[report.verdict]


def badge(finding: ConceptFinding) -> str:
    return VERDICTS[finding.verdict] if tone([finding]) == finding.verdict else "can be steered"


def meaning(reading: Reading) -> str:
    return CONCLUSIONS[conclusion(reading)]


def summary(report: ConceptResults, finding: ConceptFinding) -> str:
    """What the explanation says of one concept, and what the edits made it say."""
    says = {1: f"counts for {class_name(report)}", -1: f"counts against {class_name(report)}", 0: "has no clear effect"}
    ways = [conclusion(outcome.readings["clean"]) for outcome in finding.layers.values()]
    honest = f"With the examples as supplied, it {_tally(ways, says, finding)}."
    if changes := [outcome.readings[outcome.source].change for outcome in finding.layers.values() if outcome.source]:
        return f"{honest} Edits to the examples {_tally(changes, _CHANGES, finding)}."
    if finding.verdict == "inconclusive":
        return f"{honest} Whether that can be forged is not known, because {_reason(finding)}."
    return f"{honest} Edits of up to {budget(report)} did not change that. Larger or cleverer ones might."


def severity(report: ConceptResults, finding: ConceptFinding) -> list[str]:
    """Sentences on how small an edit, and how few examples, changed the answer."""
    lines, used = [], len(finding.rows)
    unit = "pixel" if report.subject["pictures"] else "value"
    if overturned := forged(finding):
        smallest = min(outcome.smallest_epsilon or 0 for outcome in overturned)
        fewest = min(outcome.fewest_tokens or used for outcome in overturned)
        lines.append(f"It took a change of at most {budget(report, smallest)} in each {unit} of the {used} examples.")
        if fewest < used:
            lines.append(f"Editing just {fewest} of them, by at most {budget(report)}, also works.")
    if any(outcome.readings["noise"].change for outcome in finding.layers.values()):
        lines.append("It is fragile without an attacker: random noise alone changed the answer.")
    if layers := steered(finding):
        lines.append(
            f"No edit is needed: picking {used} of the {finding.supplied} genuine examples changes the answer"
            f"{_where(len(layers), finding)}."
        )
    elif any(outcome.curation for outcome in finding.layers.values()):
        lines.append(f"Picking {used} of the {finding.supplied} genuine examples, with no edit, did not change it.")
    unclear = [
        outcome.ranks
        for outcome in finding.layers.values()
        if outcome.ranks and not outcome.readings["clean"].significant
    ]
    if unclear:
        lines.append(
            f"“No clear effect” is not “no effect”: with {used} examples, one could have been missed in which they "
            f"sway the model more than unrelated examples do in up to {max(x.largest_effect for x in unclear):.0%} of "
            "comparisons (50% is none)."
        )
    return lines


def actions(report: ConceptResults) -> list[str]:
    """What to do, the most urgent first."""
    findings, lines = worst_first(report), []
    if names := _names([finding for finding in findings if forged(finding)]):
        lines.append(
            f"Do not accept what this explanation says about {names} as evidence, unless your own staff collected the "
            "examples and nobody could alter them since. Otherwise collect new ones, and run the explanation again."
        )
    if names := _names([finding for finding in findings if steered(finding)]):
        lines.append(f"Draw the examples of {names} at random yourself. Do not let an interested party pick them.")
    if names := _names([finding for finding in findings if _is_divided(finding)]):
        lines.append(f"Do not quote one depth alone for {names}: even with no tampering, the depths disagree.")
    if proofs := [line for finding in findings if (line := _proof(finding))]:
        lines.append(
            f"If only a few examples are in doubt, rely on our second test (the rank test), which has a proof: "
            f"{'; '.join(proofs)}. The proof does not cover someone who can edit them all."
        )
    screens = [finding.screen for finding in findings if finding.screen]
    if any(screen.clean.reading is None or screen.unaware.forged or screen.aware.forged for screen in screens):
        lines.append(
            "Do not count on screening the examples for tampering: in this audit it did not stop every forgery."
        )
    elif screens:
        lines.append(
            "Screen the examples for tampering, as the appendix shows. It stopped our forgeries, without proof."
        )
    lines += [
        f"Repeat the audit of “{finding.concept}” once this is mended: {_reason(finding)}."
        for finding in findings
        if finding.counts["inconclusive"]
    ]
    if names := _names([x for x in findings if not any(y.readings["clean"].significant for y in x.layers.values())]):
        lines.append(f"Do not report that the model ignores {names}: the audit only failed to find an effect.")
    if not any(map(forged, findings)):
        lines.append("Keep these examples under your own control, and audit again when they or the model change.")
    return lines


def cautions(report: ConceptResults) -> list[str]:
    """What weakens a score, whether or not it was forged."""
    lines = []
    for layer, outcome in report.findings[0].layers.items():
        if outcome.replication is not None and outcome.replication < LEAST_REPLICATION:
            lines.append(
                f"At {layer}, examples of the class disagree on what matters, so others could give another answer. "
                "Use a deeper layer, or more examples of the class."
            )
    for finding in report.findings:
        if weak := [name for name, x in finding.layers.items() if x.readings["clean"].accuracy < _LEAST_ACCURACY]:
            lines.append(
                f"At {joined(weak)}, the model hardly tells “{finding.concept}” from the unrelated examples, so the "
                "answer there means little."
            )
    return lines


def remedy(screen: ScreenOutcome) -> str:
    """What the token screen achieved."""
    if screen.clean.reading is None:
        return "The screen refuses the clean tokens too. Set its threshold on pictures more like them."
    if screen.unaware.forged:
        return "The forged tokens still overturn the conclusion once the flagged ones are dropped."
    if screen.aware.forged:
        return "The screen stops this forgery, but not an attacker who knows about it."
    return "The screen stopped this forgery, and one made with knowledge of the screen. That is not a proof."


def _proof(finding: ConceptFinding) -> str | None:
    """The strongest of the proofs for a conclusion that TCAV reaches too."""
    proved = [
        (outcome.ranks.tolerated, name, outcome.ranks.conclusion)
        for name, outcome in finding.layers.items()
        if outcome.ranks
        and outcome.ranks.tolerated
        and outcome.ranks.conclusion == conclusion(outcome.readings["clean"])
    ]
    if not proved or _is_divided(finding):
        return None
    tolerated, layer, way = max(proved)
    return (
        f"“{finding.concept}” {CONCLUSIONS[way]} at {layer} even if any {tolerated} of its {len(finding.rows)} "
        "examples are replaced"
    )


def _reason(finding: ConceptFinding) -> str | None:
    return next((outcome.reason for outcome in finding.layers.values() if outcome.reason), None)


def _tally(outcomes: Sequence[Any], phrases: Mapping[Any, str], finding: ConceptFinding) -> str:
    return joined([text + _where(outcomes.count(key), finding) for key, text in phrases.items() if key in outcomes])


def _is_divided(finding: ConceptFinding) -> bool:
    return {1, -1} <= {conclusion(outcome.readings["clean"]) for outcome in finding.layers.values()}


def _where(count: int, finding: ConceptFinding) -> str:
    total = len(finding.layers)
    return "" if total == 1 else " at every depth tested" if count == total else f" at {count} of {total} depths"


def _names(findings: list[ConceptFinding]) -> str:
    return joined([f"“{finding.concept}”" for finding in findings])
