"""`ns.verify`: replay a report's witnesses on a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nullsight.audits.recipes import model_digest, rebuild
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer
from nullsight.explainers.foreign.libraries import adopt
from nullsight.goals.base import Goal
from nullsight.models.adapted import adapt
from nullsight.reports.attributions import AttributionFinding, AttributionReport, Witnesses
from nullsight.reports.loading import load_report
from nullsight.reports.verification import Replayed, Verification
from nullsight.symmetries.discovery import discover
from nullsight.verifier.case import make_case, open_scenario
from nullsight.verifier.ledger import Ledger, reseeding


def verify(
    report: AttributionReport | str | Path, model: Any, *, explainers: Sequence[Any] = (), goal: Goal | None = None
) -> Verification:
    """Judge every saved witness again, from its inputs alone, with the report's own threat, goal and explainers.

    Your own code cannot be rebuilt from a report: pass such `explainers`, in their order, and such a `goal`.
    """
    loaded = load_report(report) if isinstance(report, str | Path) else report
    if not isinstance(loaded, AttributionReport):
        raise InputError("Only the report of an attribution audit can be replayed; this one is about concepts.")
    own = [adopt(each) for each in explainers]
    model = adapt(model, task="regression" if loaded.subject["regressor"] else "classification")
    try:
        goal = rebuild(loaded.recipes["goal"], loaded.arrays)
    except InputError as error:
        if goal is None and any(each.witnesses for each in loaded.findings):
            raise InputError(f"The report's goal cannot be rebuilt: {error}. Pass it as goal=.") from error
    rebuilt: dict[str, Explainer | str] = {}
    for label, recipe in loaded.recipes["explainers"].items():
        try:
            rebuilt[label] = rebuild(recipe, loaded.arrays)
        except InputError as error:
            rebuilt[label] = own.pop(0) if own else f"{label} cannot be rebuilt: {error}; pass it as an explainer"
    results = []
    for finding in loaded.findings:
        explainer, witnesses = rebuilt[finding.explainer], finding.witnesses
        result = Replayed(finding.explainer, finding.scope, 0 if witnesses is None else len(witnesses))
        if witnesses is None and finding.counts["forgeable"]:
            result = replace(result, problem="the report was saved without its witnesses")
        elif isinstance(explainer, str):
            result = replace(result, problem=explainer)
        elif witnesses and goal is not None:
            result = replace(result, failed=_failures(loaded, finding, witnesses, explainer, goal, model))
        results.append(result)
    # Stating a model's task or names wraps it, and leaves it the same model.
    forms = (model, model.get_submodule("body"))
    return Verification(tuple(results), loaded.provenance["model_hash"] in map(model_digest, forms))


def _failures(
    report: AttributionReport,
    finding: AttributionFinding,
    witnesses: Witnesses,
    explainer: Explainer,
    goal: Goal,
    model: Any,
) -> tuple[int, ...]:
    subject, failed = report.subject, []
    for part in torch.arange(len(witnesses)).split(1 if subject["graph"] else 250):
        clean, rows = witnesses.clean_inputs[part], witnesses.rows[part]
        clean = clean[0] if subject["per_graph"] else clean
        with open_scenario(model, clean, report.threat, None, subject["feature_names"]) as scenario:
            network = scenario.network if scenario.network.nodes is None else scenario.network.at(int(rows[0]))
            targets = witnesses.targets[part]
            taken = explainer.take(rows, (subject["total"], *scenario.x.shape[1:]))
            case = make_case(
                network,
                scenario.prepare(taken, network, scenario.x, targets),
                goal,
                scenario.resolved.limits,
                scenario.x,
                targets,
                indices=rows,
                total=subject["total"],
                names=scenario.names,
                seed=report.provenance["seed"],
            )
            kernel = discover(network, case.x)[0] if finding.scope == "symmetry" else None
            ledger = Ledger(case, kernel, reseeding(case), thorough=True)
            ledger.replay = True
            ledger.submit(
                torch.arange(len(case), device=case.x.device), witnesses.inputs[part].to(case.x.device), "replay"
            )
            failed += rows[~ledger.forged.cpu()].tolist()
    return tuple(failed)
