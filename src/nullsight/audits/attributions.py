"""`ns.audit`: the main job."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nullsight.attacks.ensemble import deadline_after
from nullsight.audits.chunks import Chunk, Task
from nullsight.audits.execution import Checkpoint, run_chunks
from nullsight.audits.recipes import Recorder, digest, model_digest, versions
from nullsight.audits.remedies import try_fixes
from nullsight.audits.sampling import Sample, first_look
from nullsight.audits.subject import describe_kernel, describe_subject
from nullsight.audits.tally import Tally
from nullsight.audits.yardstick import linear_yardstick
from nullsight.defences.chains import read_chain
from nullsight.defences.proofs import Prover, largest_budget
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer
from nullsight.explainers.blackbox import BlackBox
from nullsight.explainers.foreign import adopt
from nullsight.explainers.registry import default_names, named_explainer
from nullsight.goals.base import Goal
from nullsight.reports.attributions import AttributionFinding, AttributionReport
from nullsight.reports.terminal import progress_bar
from nullsight.symmetries.discovery import discover, examples_of
from nullsight.symmetries.kernels import Kernel
from nullsight.threats.threat import Threat
from nullsight.verifier.case import SCOPES, Setup, check_scope, check_seed, open_setup
from nullsight.verifier.response import confirm_response
from nullsight.verifier.verdicts import is_random

_BUDGETS = (0.25, 0.5, 1.0, 2.0)
_FOLLOW_UP_ROWS = 100


def audit(
    model: Any,
    inputs: Any,
    *,
    explainers: Any = None,
    threat: Threat | None = None,
    goal: Goal | None = None,
    target: Any = None,
    reference: Any = None,
    seed: int = 0,
    epsilon: Any = None,
    frozen: Any = None,
    rows: int | str | None = None,
    scopes: Sequence[str] = SCOPES,
    sweep: bool = True,
    fixes: bool = True,
    time_budget: float | None = None,
    executor: Executor | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
) -> AttributionReport:
    """Find out whether the explanations of `model` on `inputs` can be forged. Nothing else is required.

    explainers: explainer objects (nullsight's, Captum's, shap's or lime's) or short names such as "ig".
    threat: taken literally. Without one it is inferred from the data, and `epsilon` and `frozen` amend that.
    target: the class to explain, one for each row, or for a graph (nodes, class). Unset, the predicted class.
    reference: typical data, for standard deviations, baselines and fixes. Unset, the inputs.
    rows: how many rows to sample, or "all". Unset: 1,000 of a table, 100 small images, 10 photos or nodes.
    sweep, fixes: whether to try other budgets too, and the fixes for what is forged.
    checkpoint: a folder that keeps finished work; with `resume`, an interrupted audit goes on from it.
    """
    check_seed(seed)
    scopes = [scopes] if isinstance(scopes, str) else list(scopes)
    for scope in scopes or [""]:
        check_scope(scope)
    deadline = deadline_after(time_budget)
    looks = first_look(inputs, seed), threat, first_look(reference, seed)
    with open_setup(model, *looks, epsilon=epsilon, frozen=frozen) as setup:
        chosen = _explainers(setup, explainers, seed)
        slow = any(isinstance(getattr(each, "inner", each), BlackBox) for each in chosen)
        sample = Sample.draw(setup, inputs, target, rows, seed, slow=slow)
        examples = examples_of(setup.x).clone()
        kernel = discover(setup.network, examples)[0] if "symmetry" in scopes else None
        notes = [] if kernel is None else describe_kernel(kernel, setup.resolved.limits)
        if kernel is not None and not kernel.dim_without(setup.resolved.limits.epsilon == 0):
            kernel = None
        shared = Task(
            chosen[0],
            setup.default_goal() if goal is None else goal,
            setup.resolved.limits,
            setup.names,
            sample.total,
            int(seed),
            tuple(scope for scope in SCOPES if scope in scopes and (scope == "any" or kernel is not None)) or ("any",),
            _BUDGETS if sweep else (1.0,),
            "other",
            read_chain(setup.network, setup.x),
            False,
            deadline,
        )
        tasks = [_task(replace(shared, explainer=each), sample, kernel) for each in chosen]
        labels = _distinct([task.explainer.name for task in tasks])

        recorder = Recorder(setup.network.module, setup.names)
        recipes = {
            "goal": recorder.record(shared.goal),
            "explainers": {label: recorder.record(task.explainer) for label, task in zip(labels, tasks, strict=True)},
        }
        hashes = {
            "model": model_digest(setup.network.module),
            "data": digest(sample.contents()),
            "reference": digest([setup.reference]) if reference is not None else "the data",
        }
        kept = None
        if checkpoint is not None:
            options = [
                recipes,
                setup.resolved.threat.settings(),
                sample.indices,
                sample.classes,
                int(seed),
                shared.scopes,
                sweep,
            ]
            stamp = hashes | {
                "options": digest(options),
                "versions": json.dumps(versions()),
                "device": setup.x.device.type,
            }
            kept = Checkpoint(Path(checkpoint), stamp, resume=resume)

        tallies = {(task, scope): Tally(shared.budgets) for task in tasks for scope in shared.scopes}
        chunks = (sample.chunk(task, part) for part in sample.parts() for task in tasks)
        with progress_bar(len(sample.indices) * len(tasks), shown=progress) as advance:
            for chunk, outcomes in run_chunks(chunks, kernel, examples, executor, kept):
                for scope, outcome in outcomes.items():
                    tallies[chunk.task, scope].add(outcome)
                advance(len(chunk.indices))
            cut_short = any(tally.cut_short for tally in tallies.values())
            few = sample.parts()[0][:_FOLLOW_UP_ROWS]
            findings = [
                _finding(
                    label,
                    scope,
                    tallies[task, scope],
                    sample.chunk(task, few),
                    kernel,
                    setup,
                    fixes=fixes and not cut_short,
                )
                for label, task in zip(labels, tasks, strict=True)
                for scope in shared.scopes
            ]
            first = sample.chunk(tasks[0], sample.indices[:1000]) if setup.x.dim() == 2 else None
            yardstick = None if first is None or cut_short else linear_yardstick(first, setup.reference)
        if cut_short:
            notes.append("The time budget ran out, so shares are lower bounds and unfinished rows are inconclusive.")
        provenance = {"seed": int(seed), **versions(), "device": str(setup.x.device), "dtype": str(setup.x.dtype)}
        return AttributionReport(
            findings,
            setup.resolved.threat,
            shared.goal.describe(),
            list(setup.resolved.choices) + (_default_choice(setup) if explainers is None else []),
            notes,
            describe_subject(setup, sample, threat, epsilon),
            yardstick,
            provenance | {f"{name}_hash": value for name, value in hashes.items()},
            recipes,
            recorder.arrays,
        )


def _explainers(setup: Setup, given: Any, seed: int) -> list[Explainer]:
    listed = default_names(setup.x) if given is None else given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise InputError("explainers is empty. Pass at least one, or leave it unset for the defaults.")
    categories = getattr(setup.network.module, "categories", {})
    coded = [index for index, name in enumerate(setup.names or ()) if name in categories]
    return [
        named_explainer(each, setup.reference, coded=coded, graph=setup.network.graph, seed=seed)
        if isinstance(each, str)
        else adopt(each)
        for each in listed
    ]


def _default_choice(setup: Setup) -> list[str]:
    if setup.images:
        return ["No explainer was named, so the gradient and integrated gradients (from the mean colour) were tested."]
    return [
        "No explainer was named, so the usual ones were tested, against the reference data's mean or a sample of it."
    ]


def _task(task: Task, sample: Sample, kernel: Kernel | None) -> Task:
    """Try the explainer on a few rows, and learn what holds for all."""
    few = sample.chunk(task, sample.parts()[0][: 1 if sample.setup.x[0].numel() > 4096 else 16])
    task = replace(task, explainer=sample.setup.prepare(task.explainer, few.network, few.x, few.target))
    case = replace(few, task=task).case()
    if is_random(case):
        return replace(task, random_model=True)
    return task if kernel is None else replace(task, response=confirm_response(case, kernel))


def _distinct(names: list[str]) -> list[str]:
    return [
        name if (before := names[:at].count(name)) == 0 else f"{name} ({before + 1})" for at, name in enumerate(names)
    ]


def _finding(
    label: str, scope: str, tally: Tally, few: Chunk, kernel: Kernel | None, setup: Setup, *, fixes: bool
) -> AttributionFinding:
    task, certified_budget = few.task, None
    case = replace(
        few, x=few.x[:32], indices=few.indices[:32], target=None if few.target is None else few.target[:32]
    ).case()
    prover = Prover(case, kernel if scope == "symmetry" else None, task.response, task.chain)
    method = "" if task.random_model else prover.method
    if method and len(task.budgets) > 1 and (scope == "any" or task.response == "affine") and not tally.cut_short:
        rows = torch.arange(len(case), device=case.x.device)
        proved = largest_budget(
            lambda budget: prover.excludes(rows, budget, tight=scope == "symmetry" and not case.large),
            len(case),
            case.x.device,
            steps=6,
        )
        certified_budget = float(proved.median()) or None
    finding = tally.finding(label, scope, getattr(setup.network.module, "class_names", None), method, certified_budget)
    if fixes and finding.verdict == "forgeable":
        return replace(finding, fix=try_fixes(finding, few, kernel, setup.reference))
    return finding
