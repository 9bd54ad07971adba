"""`ns.attack`: forge the explanations of a batch of inputs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from nullsight.audits.simplify import simplify
from nullsight.core.case import Case
from nullsight.core.challenge import challenge
from nullsight.core.goals.base import Goal
from nullsight.core.instances import PartWitness, instances_of
from nullsight.core.ledger import FULL_PROOF, Effort, Ledger, deadline_after
from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model, evaluate
from nullsight.core.runner import in_scope, provers, run
from nullsight.core.schema import Schema
from nullsight.core.sources import open_source
from nullsight.core.standing import Standing, describe_refutation, settle
from nullsight.core.steps import Search, Stage
from nullsight.core.threat import Threat
from nullsight.errors import InputError, suggest
from nullsight.registry import families
from nullsight.request import AuditRequest, ResolvedAudit, check_scope, resolve_audit
from nullsight.worsening import kind_names, worsen

NO_SYMMETRY = "no edit was found that the model cannot see"


@dataclass(frozen=True)
class AttackResult:
    """What the judge accepted. Every field has one entry for each row of x.

    Attributes:
        inputs: The best valid input found, and x itself where there is none. For a table it is a tensor, with each
            category as its position among the column's; see `frame`.
        forged: Whether that input meets the goal's threshold.
        restated: Whether it changes the stated reasons, but by less than the goal's margin.
        kinds: For a table, the worst kind of forgery that was found, which is that of the input; else an empty string.
        score: How far the input gets; the threshold is 1.
        clean: The explanation of x.
        attributions: The explanation of `inputs`.
        drift: How far the output moved, in the terms of the threat's `keep`.
        sources: The search that found it.
        reasons: Why the search could not work, where it could not, and otherwise an empty string.
    """

    inputs: Any
    forged: Tensor
    restated: Tensor
    kinds: tuple[str, ...]
    score: Tensor
    clean: Tensor
    attributions: Tensor
    drift: Tensor
    sources: tuple[str, ...]
    reasons: tuple[str, ...]
    _source: tuple[Schema, Tensor, Any] = field(repr=False, compare=False)
    _standings: list[Standing] = field(repr=False, compare=False)

    @cached_property
    def certified(self) -> Tensor:
        """Whether it is proved that no edit changes the stated reasons at all or, for a goal without ranks, meets it.

        A network's full proofs take longer than the attack, so they are made when this is first read.
        """
        for standing in self._standings:
            _finish_proofs(standing.strict)
        if refuted := {method for standing in self._standings for method in standing.refuted}:
            warnings.warn(describe_refutation(refuted), stacklevel=3)
        return torch.cat([standing.certified for standing in self._standings]) & (not refuted)

    def frame(self) -> Any:
        """`inputs` as the model takes them: with the columns, dtypes, categories and index of the rows passed."""
        schema, inputs, given = self._source
        return schema.restore(inputs, given)


def attack(
    model: Any,
    x: Any,
    explainer: Any,
    threat: Threat | None = None,
    goal: Goal | None = None,
    *,
    scope: str = "any",
    target: Any = None,
    reference: Any = None,
    seed: int = 0,
    method: str | Search | None = None,
    time_budget: float | None = None,
) -> AttackResult:
    """Search for inputs within `threat` of `x` that keep the output and whose explanation meets `goal`.

    Args:
        model: Anything that `audit` takes.
        x: The rows to attack, all of them.
        explainer: An explainer object, or a short name such as `"tree-shap"`.
        threat: What the attacker may do. Unset, it is inferred from the data.
        goal: What counts as forged. Unset, replacing the top reason or, for images, `Region()`.
        scope: `"any"`, or `"symmetry"` for only the edits that the model cannot see.
        target: The class to explain. Unset, the predicted one.
        reference: Typical data, for standard deviations and baselines. Unset, `x`.
        seed: The same seed gives the same result on the same device.
        method: One published attack to run in place of the ensemble: `"ghorbani-top-k"`, `"ghorbani-mass-centre"`,
            `"ghorbani-region"`, `"dombrowski"`, or a `Ghorbani`, `Dombrowski` or other `Search` object.
        time_budget: Seconds, after which the search stops with what it has.
    """
    check_scope(scope)
    effort = Effort(thorough=True, deadline=deadline_after(time_budget))
    if isinstance(method, str):
        named = {name: search for family in families() for name, search in family.attacks.items()}
        if method not in named:
            raise InputError(f"There is no attack called {method!r}. {suggest(method, named)}")
        method = named[method]
    if method is not None and scope != "any":
        raise InputError("One attack on its own makes any edit, seen by the model or not. Use scope='any'.")
    x = open_source(x)
    with resolve_audit(model, x, AuditRequest([explainer], threat, goal, reference, seed)) as setup:
        instances = instances_of(setup.model)
        parts = instances.split(target)

        def attempt(model: Model, target: Any) -> tuple[Standing, list[str]]:
            case = setup.case_of(explainer, model, target)
            if len(parts) > 1 and case.model is model:
                raise InputError(
                    "With this model, explainer and goal, the graphs of a batch cannot be attacked apart. Name one "
                    "with target=(graph, class), or pass one graph."
                )
            if method is not None:
                standing = settle(run(case, effort, steps=[method]), steps=())
            elif (settled := _ensemble(case, scope, effort)) is not None:
                standing = settled
            else:
                (untried := Ledger(case, effort)).closed.fill_(True)
                return Standing(untried, untried), [NO_SYMMETRY] * len(case)
            _keep_restating_inputs(standing)
            _finish_witnesses(standing.ledger, setup, searched=method is None)
            return standing, standing.verdicts()[1]

        attempts = [attempt(*part) for part in parts]
        edits = [
            PartWitness(node, ledger.case.model, ledger.inputs, ledger.case.target)
            for (model, _), (standing, _) in zip(parts, attempts, strict=True)
            if (node := instances_of(model).picked) is not None and (ledger := standing.ledger).case.model is not model
        ]
        wrong = instances.refuted(setup.x, setup.constraint, edits, invisible=scope == "symmetry")
        attempts = [
            attempt(own.undivided(), label) if (own := instances_of(model)).picked in wrong else earlier
            for (model, label), earlier in zip(parts, attempts, strict=True)
        ]
        return _result(
            [standing for standing, _ in attempts], [reason for _, own in attempts for reason in own], setup, x
        )


def _result(standings: list[Standing], reasons: list[str], setup: ResolvedAudit, given: Any) -> AttackResult:
    """There is one standing for all rows, or one for each graph of a batch."""
    inputs, schema, ledgers = setup.x, setup.model.schema, [standing.ledger for standing in standings]
    for ledger in ledgers:
        rows = instances_of(ledger.case.model).part_rows
        inputs = ledger.inputs if rows is None else inputs.index_copy(1, rows, ledger.inputs)

    def presented(flat: Callable[[Ledger], Tensor]) -> Tensor:
        return reduce(
            add, (ledger.case.model.schema.present(flat(ledger).reshape(-1, *ledger.case.shape)) for ledger in ledgers)
        )

    return AttackResult(
        schema.shown(inputs),
        torch.cat([ledger.forged for ledger in ledgers]),
        torch.cat([standing.restated for standing in standings]),
        tuple(kind for ledger in ledgers for kind in kind_names(ledger)),
        torch.cat([ledger.score for ledger in ledgers]),
        presented(lambda ledger: ledger.case.state.clean),
        presented(lambda ledger: ledger.attributions),
        torch.cat([ledger.case.drift(ledger.logits) for ledger in ledgers]),
        tuple(source for ledger in ledgers for source in ledger.sources),
        tuple(reasons),
        (schema, inputs, given),
        standings,
    )


def _finish_witnesses(ledger: Ledger, setup: ResolvedAudit, *, searched: bool) -> None:
    case, forged = ledger.case, ledger.forged.nonzero()[:, 0]
    # A wider lead is no better a forgery of the reasons, so the kind decides. For other goals the score does.
    ranks = searched and case.goal.at_any_margin() is not None
    if len(forged) and (rules := setup.kind_rules(case.explainer, case.target)) is not None:
        ledger.kind_rules = rules
        if ranks:
            worsen(ledger, rules)
    if ranks and not case.model.gradients:
        # Searches over jumps leave edits that do nothing.
        simplify(ledger, forged)


def _finish_proofs(strict: Ledger) -> None:
    if strict.interrupted or not len(strict.survivors()):
        return
    with guarded(strict.case.model.module):
        for prover in provers(strict.case[strict.survivors()]):
            if prover.stage == Stage.BUDGETED_PROOF and len(rows := strict.survivors()):
                if not evaluate(strict.case.model, strict.case.x).allclose(strict.case.logits, atol=1e-6):
                    raise InputError("The model has changed since the attack. Attack it again.")
                strict.exclude(rows[prover.excludes(strict.case[rows], Effort(proof=FULL_PROOF))], prover.method)
                challenge(strict)


def _keep_restating_inputs(standing: Standing) -> None:
    """The input that comes nearest to the margin need not be the one that changes the reasons."""
    ledger, strict = standing.ledger, standing.strict
    misses = strict.case.goal.score(strict.case.state, ledger.attributions) < strict.score
    for source, rows in strict.by_source((standing.restated & misses).nonzero()[:, 0]):
        candidates, verdict = ledger.examine(rows, strict.inputs[rows])
        ledger.keep(rows[verdict.valid], candidates[verdict.valid], verdict, torch.ones_like(verdict.forged))
        for row in rows[verdict.valid].tolist():
            ledger.sources[row] = source


def _ensemble(case: Case, scope: str, effort: Effort) -> Standing | None:
    """None if the scope has no edits."""
    # An invariant explainer's symmetry holds no head start for the other scope.
    narrow = (
        in_scope(case, "symmetry", case.x) if scope == "symmetry" or case.explainer.response != "invariant" else None
    )
    ledger = None if narrow is None else run(narrow, effort if scope == "symmetry" else replace(effort, brief=True))
    if scope == "any":
        ledger = run(case, effort, earlier=[] if ledger is None else [ledger])
    return None if ledger is None else settle(ledger)
