"""Checking the report of `ns.audit` against its model and, where they are at hand, its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nullsight.audits.sampling import first_look
from nullsight.audits.verification.consistency import contradictions, has_labels, misstatements, wrong_sample
from nullsight.audits.verification.replay import Replay, forged_claims, recoded, safe_claims
from nullsight.core.constraint import OutputConstraint
from nullsight.core.explainer import Explainer
from nullsight.core.goals.base import Goal
from nullsight.core.kinds import KindRules
from nullsight.core.models.opening import adapt
from nullsight.core.schema import schema_class
from nullsight.core.sources import OnDemand, open_source
from nullsight.defences.fingerprints import data_digest, model_digest
from nullsight.defences.recipes import digest, rebuild
from nullsight.errors import InputError
from nullsight.explainers.adopted.libraries import adopt
from nullsight.explainers.registry import default_names
from nullsight.reports.attribution_report import AttributionReport
from nullsight.reports.verification import Checks, Replayed
from nullsight.request import AuditRequest, ResolvedAudit, resolve_audit


def check_attributions(
    checks: Checks,
    report: AttributionReport,
    model: Any,
    *,
    inputs: Any,
    explainers: Sequence[Any],
    goal: Goal | None,
    **unused: Any,
) -> None:
    subject, described = report.subject, adapt(model)
    inputs, own = open_source(inputs, lazy=True), [adopt(explainer) for explainer in explainers]
    if inputs is None and subject.get("needs_graph"):
        raise InputError("A report does not hold the graph's edges. Pass the audited graph as inputs=.")
    if hasattr(inputs, "iloc") and "table" in subject:
        # A file of text forgets that a column was in single precision, which moves a tree's thresholds.
        single = [column["name"] for column in subject["table"]["columns"] if column["dtype"] == "float32"]
        inputs = inputs.astype({name: "float32" for name in single if name in inputs.select_dtypes("float")})
    checks.problems += contradictions(report)
    stored = next((finding.witnesses for finding in report.findings if finding.witnesses), None)
    try:
        goal = rebuild(report.recipes["goal"], report.arrays)
        if report.findings[0].certifies_any_change and goal.describe() != report.goal:
            checks.problems.append("the goal is not the one that the report describes")
    except InputError as error:
        if goal is None and stored is not None:
            raise InputError(f"The report's goal cannot be rebuilt: {error}. Pass it as goal=.") from error
    task = subject.get("task", "regression" if subject["regressor"] else "classification")
    names = None if "table" in subject or getattr(described, "feature_names", None) else subject["feature_names"]
    if "task" in subject and getattr(described, "cutoff", None) not in (None, subject["cutoff"]):
        checks.problems.append("the model's cut-off is not the audited one")
    stated = adapt(described, task=task, cutoff=subject.get("cutoff"), feature_names=names)
    request = AuditRequest(
        own, report.threat, goal, None, report.provenance["seed"], {}, True, subject.get("every_column", False)
    )
    if inputs is not None:
        request = replace(request, reference=_specimens(report, None) if {"table", "words"} & set(subject) else None)
    rows = (
        _specimens(report, None if stored is None else stored.clean_inputs)
        if inputs is None
        else first_look(inputs, request.seed)
    )
    with resolve_audit(stated, rows, request) as setup:
        # Stating a model's task or names wraps it, and leaves it the same model.
        same = report.provenance["model_hash"] in {model_digest(form, setup.model) for form in (described, stated)}
        same &= subject.get("boundary", 0) == setup.model.task.boundary
        exact = setup.model.white_box
        if not same and stored is None:
            other = "the model is not the audited one, and no witness ties the report to it"
            (checks.problems if exact and "task" in subject else checks.unchecked).append(other)
        x = None if inputs is None or isinstance(inputs, OnDemand) else setup.x
        schema = setup.model.schema
        # Formats 1 to 3 took a table's values bit for bit.
        if x is not None and report.provenance["data_hash"] not in {
            data_digest(schema, [x]),
            digest([x, *schema.identity()]),
        }:
            checks.problems.append("the rows are not the audited ones")
            x = None
        if x is not None:
            checks.problems += misstatements(report, setup, inputs)
        _check_coverage(checks, report, setup, inputs if x is not None or isinstance(inputs, OnDemand) else None)
        _check_findings(checks, report, setup, own, x)
    checks.same_model = same


def _specimens(report: AttributionReport, clean: Tensor | None) -> Any:
    """Inputs like the audited ones, from which the model is opened as it was."""
    subject, kind = report.subject, schema_class(report.subject)
    if clean is None and kind.numeric:
        low, high = (end.expand(subject["shape"]) for end in report.threat.ends())
        middle = ((low + high) / 2).nan_to_num(0, 0, 0).clamp(low, high).round()
        clean = middle[None] if "table" in subject else middle[None].float()
    if clean is not None:
        clean = clean[0] if subject["per_graph"] else clean[: 1 if subject["graph"] else 3]
    return kind.stand_ins(subject, clean)


def _check_coverage(checks: Checks, report: AttributionReport, setup: ResolvedAudit, inputs: Any) -> None:
    """That no row or explainer was left out."""
    request = report.subject.get("request")
    if (wrong := wrong_sample(report, setup, inputs)) is None:
        checks.unchecked.append("that the audited rows are those which the seed draws")
    elif wrong:
        checks.problems.append("the audited rows are not those which the seed draws")
    if report.subject["row_labels"] and not has_labels(inputs):
        checks.unchecked.append("the rows' labels, which need a table with its index")
    unnamed = request is not None and inputs is not None and "explainers" not in request["options"]
    if unnamed and len(report.recipes["explainers"]) != len(default_names(setup.model, setup.x)):
        checks.problems.append("no explainer was named, but the findings are not those of the usual ones")


def _check_findings(
    checks: Checks, report: AttributionReport, setup: ResolvedAudit, own: list[Explainer], x: Tensor | None
) -> None:
    schema, own = setup.model.schema, list(own)

    def recode(values: Tensor) -> Tensor:
        return recoded(values, report.subject["categories"], schema)

    arrays = {key: recode(array) for key, array in report.arrays.items()}
    rebuilt: dict[str, Explainer | str] = {}
    for label, recipe in report.recipes["explainers"].items():
        try:
            rebuilt[label] = rebuild(recipe, arrays)
        except InputError as error:
            rebuilt[label] = own.pop(0) if own else f"{label} cannot be rebuilt: {error}; pass it as an explainer"
    for finding in report.findings:
        explainer, stored, name = (
            rebuilt[finding.explainer],
            finding.witnesses,
            f"{finding.explainer} ({finding.scope})",
        )
        result = Replayed(finding.explainer, finding.scope, 0 if stored is None else len(stored))
        if missing := finding.counts["forgeable"] - result.witnesses:
            checks.unchecked.append(f"{name}: {missing} forgeries, whose witnesses were not saved")
        if (proofs := len(safe_claims(finding))) and not finding.certifies_any_change:
            checks.unchecked.append(f"{name}: {proofs} rows' certificates, which claim less than today's provers do")
        elif proofs and (x is None or isinstance(explainer, str)):
            needs = "the audited rows" if x is None else "the explainer's baseline"
            checks.unchecked.append(f"{name}: {proofs} rows' certificates, at any budget, which need {needs}")
        if isinstance(explainer, str):
            checks.findings.append(replace(result, problem=explainer if stored else ""))
            continue
        if stored is not None:
            stored = replace(stored, clean_inputs=recode(stored.clean_inputs), inputs=recode(stored.inputs))
        rules = None
        if finding.kinds:
            keep, tolerance, shares = report.subject["default_constraint"]
            rules = KindRules(torch.tensor(finding.trends).double(), OutputConstraint(keep, tolerance, tuple(shares)))
        replay = Replay(setup, replace(finding, witnesses=stored), explainer, report.subject["total"], rules)
        if stored:
            failed, wrong = replay.witnesses(stored)
            result = replace(result, failed=tuple(failed))
            checks.problems += [f"{name}: its stored {values} are not this model's" for values in wrong]
        if x is not None:
            target = setup.classes(setup.model, report.subject.get("target"), report.subject["total"])
            checks.problems += [f"{name}: {problem}" for problem in replay.against_rows(x, target)]
            result = replace(result, proofs=proofs * finding.certifies_any_change)
            asked = "symmetry" in report.subject.get("request", {}).get("scopes", ())
            if (
                asked
                and "symmetry" not in report.subject["scopes"][finding.explainer]
                and replay.has_symmetry(x, target)
            ):
                checks.problems.append(
                    f"{finding.explainer}: its finding on edits that the model cannot see is missing"
                )
        checks.findings.append(result)
    if any(result.columns for result in report.rigging.values()):
        checks.unchecked.append("the checks for a rigged explainer, which ns.crosscheck makes again")
    if any(finding.worst_kind for finding in report.findings):
        checks.unchecked.append("the columns' trends, and that no search could find a worse kind of forgery")
    if any(map(forged_claims, report.findings)):
        refuted = "" if x is None else ", beyond that no quick proof contradicts it"
        checks.unchecked.append(f"that a forgery as small as each row's forged_at exists{refuted}")
    checks.unchecked.append("that the rows suit the model and the threat, where an audit would withhold its verdict")
    checks.unchecked.append(
        "that no search could forge the rows called unbroken or restated, and the measures beside the findings"
    )
