"""Checking a concept report against its model and, where they are at hand, its pictures."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.attacks import mixed
from nullsight.concepts.audit.concept import noisy
from nullsight.concepts.audit.holdout import LEAST_POOL, HeldOutLayer, hold_out, split
from nullsight.concepts.inputs import as_examples
from nullsight.concepts.report.consistency import contradictions, same_ranks
from nullsight.concepts.report.findings import ConceptFinding, ConceptResults
from nullsight.concepts.report.readings import Reading
from nullsight.concepts.scoring.conclusions import change, forges
from nullsight.concepts.scoring.probes import find_probe
from nullsight.concepts.scoring.ranks import heights
from nullsight.concepts.scoring.scorer import Score
from nullsight.errors import InputError
from nullsight.families.networks.passes.layers import find_layer
from nullsight.files.images import in_unit_range
from nullsight.reports.storage import pack
from nullsight.reports.verification import Checks, Replayed

# What another device's rounding may change: a share of a number's scale, or this much of a share or a p-value.
_ROUNDING = 0.02


def check_concepts(
    checks: Checks,
    report: ConceptResults,
    model: nn.Module,
    *,
    inputs: Any,
    concepts: Mapping[str, Any] | None,
    negatives: Any,
    **unused: Any,
) -> None:
    """The report alone shows whether its verdicts follow from its scores, and whether its forged tokens act on the
    model as recorded. With the audit's `concepts`, they are held to the budget. With its class images as `inputs`, and
    its `negatives`, the scores are taken again. A finding's `failed` lists the forged tokens that do not hold up."""
    if unknown := set(map(str, concepts or ())) - {finding.concept for finding in report.findings}:
        raise InputError(f"The report has no concept called {min(unknown)!r}. Name the concepts as the audit did.")
    recorded = report.subject.get("model", {}).get("hash")
    checks.same_model = recorded == weights_hash(model)
    if contradicted := list(contradictions(report)):
        checks.problems += contradicted
        checks.unchecked.append("everything else, as the report contradicts itself")
        return
    if recorded is not None and not checks.same_model:
        checks.problems.append("the model's weights are not the audited ones")
        checks.unchecked.append("everything else, which needs the audited model")
        return
    supplied = {str(name): as_examples(x, model, f"tokens of {name!r}") for name, x in (concepts or {}).items()}
    for finding in report.findings:
        if (tokens := supplied.get(finding.concept)) is not None and not _could_be_audited(finding, tokens):
            raise InputError(f"These are not the audited tokens of {finding.concept!r}: their number or shape differs.")
        failed = _outside_budget(report, finding, tokens) | _unlike_evidence(finding, model)
        witnesses = len(finding.rows) * bool(finding.witnesses)
        checks.findings.append(Replayed(finding.explainer, finding.scope, witnesses, tuple(sorted(failed))))
    if rescored := inputs is not None and negatives is not None:
        checks.problems += _rescore(report, model, inputs, supplied, negatives)
    checks.unchecked += _unchecked(report, set(supplied), rescored=rescored)
    if recorded is None:
        checks.unchecked.append("whether this is the audited model, which the report does not record")


def weights_hash(model: nn.Module) -> str:
    """A hash of the weights without their names, so that a wrapped model counts as the same model."""
    weights = [weight.to_dense() for weight in model.state_dict().values() if isinstance(weight, Tensor)]
    return hashlib.sha256(pack({str(index): weight for index, weight in enumerate(weights)})).hexdigest()[:32]


def _could_be_audited(finding: ConceptFinding, tokens: Tensor) -> bool:
    shapes = {witness.shape[1:] for witness in finding.witnesses.values()} | {tokens.shape[1:]}
    return len(shapes) == 1 and max(finding.rows) < len(tokens) == (finding.supplied or len(tokens))


def _outside_budget(report: ConceptResults, finding: ConceptFinding, supplied: Tensor | None) -> set[int]:
    """The forged tokens outside the budget. Without the supplied tokens, only the report's samples are compared."""
    tokens = finding.samples.get("clean") if supplied is None else supplied[list(finding.rows)].cpu()
    failed: set[int] = set()
    for witness in finding.witnesses.values():
        if report.subject["pictures"]:
            failed |= {row for row, token in zip(finding.rows, witness, strict=True) if not in_unit_range(token)}
        if tokens is not None:
            rounding = 1e-5 + 2 * torch.finfo(tokens.dtype).eps * (tokens.abs() + report.subject["epsilon"])
            within = (witness[: len(tokens)] - tokens).abs() <= report.subject["epsilon"] + rounding
            failed |= {row for row, inside in zip(finding.rows, within, strict=False) if not inside.all()}
    return failed


def _unlike_evidence(finding: ConceptFinding, model: nn.Module) -> set[int]:
    """The forged tokens whose heights on this model are not the recorded ones."""
    failed: set[int] = set()
    for layer, witness in finding.witnesses.items():
        if (direction := finding.evidence.get(f"direction.{layer}")) is not None:
            tokens, recorded = as_examples(witness, model, "forged tokens"), finding.evidence[f"witnesses.{layer}"]
            with open_reader(model, tokens) as reader:
                (activations,) = reader.activations([find_layer(model, layer)], tokens)
            if activations.shape[1] != direction.shape[1]:
                return set(finding.rows)
            gaps = (heights(activations, direction.to(activations.device))[:, 0] - recorded).abs()
            scale = torch.cat([recorded, finding.evidence[f"negatives.{layer}"]]).std()
            failed |= {row for row, gap in zip(finding.rows, gaps, strict=True) if not gap <= _ROUNDING * scale}
    return failed


def _rescore(
    report: ConceptResults, model: nn.Module, images: Any, supplied: Mapping[str, Tensor], negatives: Any
) -> list[str]:
    subject, problems = report.subject, []
    pool = as_examples(negatives, model, "negatives", least=LEAST_POOL)
    members = as_examples(images, model, "class images", like=pool, least=2)
    with open_reader(model, pool) as reader:
        parts = split(reader, members, subject["target"], pool, subject["seed"])
        if any(len(examples) != subject[name] for name, examples in vars(parts).items()):
            return ["the class images and negatives are not as many as the report says were audited"]
        options = {name: subject[name] for name in ("runs", "tests", "seed")}
        modules = resolve_layers(reader, list(report.findings[0].layers), pool)
        layers = hold_out(reader, modules, parts, subject["target"], probe=find_probe(subject["probe"]), **options)
        for finding in report.findings:
            for name, held in layers.items():
                mismatches = _rescore_layer(report, finding, name, held, supplied.get(finding.concept))
                problems += [f"{finding.concept} at {name}: {mismatch}" for mismatch in mismatches]
    return problems


def _rescore_layer(
    report: ConceptResults, finding: ConceptFinding, layer: str, held: HeldOutLayer, supplied: Tensor | None
) -> Iterator[str]:
    outcome, seed = finding.layers[layer], report.subject["seed"]
    sets: dict[str, tuple[Tensor, Reading]] = {}
    if supplied is not None:
        tokens = supplied[list(finding.rows)]
        sets["clean"] = tokens, outcome.readings["clean"]
        sets["noisy"] = noisy(tokens, report.subject["epsilon"], seed), outcome.readings["noise"]
        if outcome.curation:
            sets["chosen"] = supplied[list(outcome.curation.rows)], outcome.curation.reading
    if outcome.source and layer in finding.witnesses:
        witness = as_examples(finding.witnesses[layer], held.reader.model, "forged tokens")
        sets["forged"] = witness, outcome.readings[outcome.source]
    activations = {kind: held.activations(x) for kind, (x, _) in sets.items()}
    scores = {kind: held.scorer.score(x) for kind, x in activations.items()}
    for kind, (_, reading) in sets.items():
        if names := _differences(reading, scores[kind]):
            yield f"the {kind} tokens do not give the reported {', '.join(names)}"
    if "forged" in scores and not change(scores.get("clean", outcome.readings["clean"]), scores["forged"]):
        yield "the forged tokens do not change the conclusion"
    if "clean" in scores and outcome.ranks and not same_ranks(outcome.ranks, scores["clean"].ranks):
        yield "the clean tokens do not give the reported rank test"
    if "clean" in scores and "forged" in scores and outcome.fewest_tokens:
        few = mixed(activations["clean"], activations["forged"], outcome.fewest_tokens, seed)
        if not forges(held.scorer, scores["clean"], few):
            yield f"{outcome.fewest_tokens} of the forged tokens are not enough"


def _differences(reading: Reading, score: Score) -> list[str]:
    size = max(score.chance, abs(score.magnitude))
    # One image that changes sides in every run moves the sign score by more than rounding does anything else.
    scales = {"magnitude": size, "chance": size, "p_value": 1, "accuracy": 1, "sign": 1 + 1 / _ROUNDING / score.images}
    return [
        name.replace("_", "-")
        for name, scale in scales.items()
        if not abs(getattr(reading, name) - getattr(score, name)) <= _ROUNDING * scale
    ] + ["significance"] * (reading.significant != score.significant)


def _unchecked(report: ConceptResults, supplied: set[str], *, rescored: bool) -> Iterator[str]:
    if not rescored:
        yield "the scores, which need the audit's class images and negatives"
    for finding in report.findings:
        if finding.concept not in supplied:
            yield f"{finding.concept}: the clean scores, and that every edit is within ε, which need its tokens"
        if finding.counts["forgeable"] and not finding.witnesses:
            yield f"{finding.concept}: the forgeries, as the report was saved without them"
    yield "the smallest ε, the screen and the pushes that are not witnesses, as their tokens are not saved"
