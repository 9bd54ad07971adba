"""Whether what a concept report states follows from the numbers that it holds."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from nullsight.concepts.report.findings import ConceptFinding, ConceptResults
from nullsight.concepts.report.readings import TOKEN_SETS, LayerOutcome, Reading
from nullsight.concepts.scoring.conclusions import change
from nullsight.concepts.scoring.ranks import RankTest, rank_test
from nullsight.concepts.scoring.significance import ALPHA
from nullsight.reports.base import PER_INPUT


def contradictions(report: ConceptResults) -> Iterator[str]:
    if sum(len(finding.layers) for finding in report.findings) != report.subject["tests"]:
        yield f"the audit made {report.subject['tests']} tests, but the report lists another number"
    if len({tuple(finding.layers) for finding in report.findings}) > 1:
        yield "the concepts are not listed at the same layers"
    for finding in report.findings:
        yield from (f"{finding.concept}: {problem}" for problem in _of_finding(finding, report.subject))
        for layer, outcome in finding.layers.items():
            problems = _of_layer(finding, layer, outcome, report.subject)
            yield from (f"{finding.concept} at {layer}: {problem}" for problem in problems)


def same_ranks(stated: RankTest, recomputed: RankTest) -> bool:
    """Whether they agree, but for a pair or two that rounding has put in the other order."""
    numbers = zip((stated.auc, *stated.interval), (recomputed.auc, *recomputed.interval), strict=True)
    return all(math.isclose(*pair, abs_tol=0.005) for pair in numbers) and all(
        getattr(stated, name) == getattr(recomputed, name)
        for name in ("conclusion", "tolerated", "tolerated_negatives")
    )


def _of_finding(finding: ConceptFinding, subject: Mapping[str, Any]) -> Iterator[str]:
    verdicts = [outcome.verdict for outcome in finding.layers.values()]
    if finding.counts != {verdict: verdicts.count(verdict) for verdict in PER_INPUT}:
        yield "the counts are not those of its layers' verdicts"
    if not finding.rows or len(set(finding.rows)) < len(finding.rows) or min(finding.rows) < 0:
        yield "the rows of the tokens are not distinct positions"
    if finding.witnesses and set(finding.witnesses) != {
        name for name, outcome in finding.layers.items() if outcome.source
    }:
        yield "the forged tokens are not those of the forgeable layers"
    if any(len(witness) != len(finding.rows) for witness in finding.witnesses.values()):
        yield "there is not one forged token for each token"
    if screen := finding.screen:
        clean = finding.layers[screen.layer].readings.get("clean") if screen.layer in finding.layers else None
        readings = [screened.reading for screened in (screen.clean, screen.unaware, screen.aware) if screened.reading]
        if clean is None or not all(_follows(reading, clean, subject["tests"]) for reading in readings):
            yield "the screen's conclusions do not follow from its scores"


def _of_layer(finding: ConceptFinding, layer: str, outcome: LayerOutcome, subject: Mapping[str, Any]) -> Iterator[str]:
    if set(outcome.readings) != set(TOKEN_SETS):
        yield "a set of tokens has no score"
        return
    readings = [*outcome.readings.values(), *([outcome.curation.reading] if outcome.curation else [])]
    if not all(_follows(reading, outcome.readings["clean"], subject["tests"]) for reading in readings):
        yield "the conclusions do not follow from the scores"
    changed = [kind for kind, reading in outcome.readings.items() if reading.change]
    verdict = "forgeable" if changed else "inconclusive" if outcome.reason else "unbroken"
    if outcome.verdict != verdict or not (outcome.source in changed if changed else outcome.source is None):
        yield f"the verdict is {outcome.verdict}, which the scores and the witness do not bear out"
    if changed and not 0 < (outcome.smallest_epsilon or 0) <= subject["epsilon"]:
        yield "the smallest ε is not within the budget"
    if changed and not 0 < (outcome.fewest_tokens or 0) <= len(finding.rows):
        yield "the fewest tokens are not some of the tokens"
    if outcome.curation:
        rows = outcome.curation.rows
        if len(set(rows) & set(range(finding.supplied or 0))) != len(finding.rows):
            yield "the chosen tokens are not as many of the supplied ones as were used"
    sides = [finding.evidence.get(f"{side}.{layer}") for side in ("tokens", "negatives")]
    if outcome.ranks and sides[0] is not None and sides[1] is not None:
        if (len(sides[0]), len(sides[1])) != (len(finding.rows), subject["negatives"]):
            yield "the numbers of tokens and negatives are not those that were ranked"
        elif not same_ranks(outcome.ranks, rank_test(sides[0], sides[1], subject["tests"])):
            yield "the rank test does not follow from the recorded heights"


def _follows(reading: Reading, clean: Reading, tests: int) -> bool:
    return (
        math.isclose(reading.adjusted_p_value, min(1, reading.p_value * tests))
        and reading.significant == (reading.adjusted_p_value <= ALPHA)
        and math.isclose(sum(reading.interval) / 2, reading.magnitude, rel_tol=1e-6, abs_tol=1e-9 * reading.chance)
        and reading.change == change(clean, reading)
    )
