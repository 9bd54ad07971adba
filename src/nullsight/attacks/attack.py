"""`ns.attack`: forge the explanations of a batch of inputs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from nullsight.attacks.runner import in_scope, run
from nullsight.attacks.simplify import simplify
from nullsight.data.schema import Schema
from nullsight.data.sources import open_source
from nullsight.errors import InputError, suggest
from nullsight.goals.base import Goal
from nullsight.models.guard import guarded
from nullsight.models.model import evaluate
from nullsight.proofs.networks.prover import DualBounds
from nullsight.searches.published import PUBLISHED, Published
from nullsight.threats.threat import Threat
from nullsight.verifier.case import Case
from nullsight.verifier.ledger import FULL_PROOF, Effort, Ledger, deadline_after
from nullsight.verifier.scenario import Brief, check_scope, open_scenario
from nullsight.verifier.verdicts import verdicts

NO_SYMMETRY = "no edit was found that the model cannot see"


@dataclass(frozen=True)
class AttackResult:
    """What the judge accepted. Every field has one entry for each row of x.

    Attributes:
        inputs: The best valid input found, and x itself where there is none. For a table it is a tensor, with each
            category as its position among the column's; see `frame`.
        forged: Whether that input meets the goal's threshold.
        score: How far the input gets; the threshold is 1.
        clean: The explanation of x.
        attributions: The explanation of `inputs`.
        drift: How far the output moved, in the terms of the threat's `keep`.
        sources: The search that found it.
        reasons: Why the search could not work, where it could not, and otherwise an empty string.
    """

    inputs: Any
    forged: Tensor
    score: Tensor
    clean: Tensor
    attributions: Tensor
    drift: Tensor
    sources: tuple[str, ...]
    reasons: tuple[str, ...]
    _source: tuple[Schema, Tensor, Any] = field(repr=False, compare=False)
    _ledger: Ledger = field(repr=False, compare=False)

    @cached_property
    def certified(self) -> Tensor:
        """Whether it is proved that no edit meets the goal. It is never true together with `forged`.

        A network's dear proofs take longer than the attack, so they are made when this is first read.
        """
        ledger, prover = self._ledger, DualBounds()
        proved, rows = ledger.certified.clone(), ledger.survivors()
        with guarded(ledger.case.model.module):
            if len(rows) and not ledger.interrupted and prover.applies(case := ledger.case[rows]):
                if not evaluate(case.model, ledger.case.x).allclose(ledger.case.logits, atol=1e-6):
                    raise InputError("The model has changed since the attack. Attack it again.")
                proved[rows] = prover.excludes(case, Effort(proof=FULL_PROOF))
        return proved

    def frame(self) -> Any:
        """`inputs` as the model takes them: with the columns, dtypes, categories and index of the rows passed."""
        schema, found, given = self._source
        return schema.restore(found, given)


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
    method: str | Published | None = None,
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
            `"ghorbani-region"`, `"dombrowski"`, or a `Ghorbani` or `Dombrowski` object.
        time_budget: Seconds, after which the search stops with what it has.
    """
    check_scope(scope)
    effort = Effort(thorough=True, deadline=deadline_after(time_budget))
    if isinstance(method, str):
        if method not in PUBLISHED:
            raise InputError(f"There is no attack called {method!r}. {suggest(method, PUBLISHED)}")
        method = PUBLISHED[method]
    if method is not None and scope != "any":
        raise InputError(f"{method.name} does not stay in the kernel. Use scope='any'.")
    x = open_source(x)
    with open_scenario(model, x, Brief([explainer], threat, goal, reference, seed)) as scenario:
        case, schema = scenario.case(explainer, target), scenario.model.schema
        ledger = run(case, effort, steps=[method]) if method is not None else _ensemble(case, scope, effort)
        found, reasons = ledger or Ledger(case, effort), verdicts(ledger)[1] if ledger else [NO_SYMMETRY] * len(case)
        before, after = (each.reshape(len(case), *case.shape) for each in (case.state.clean, found.attributions))
        return AttackResult(
            schema.shown(found.inputs),
            found.forged,
            found.score,
            schema.present(before),
            schema.present(after),
            case.drift(found.logits),
            tuple(found.sources),
            tuple(reasons),
            (schema, found.inputs, x),
            found,
        )


def _ensemble(case: Case, scope: str, effort: Effort) -> Ledger | None:
    """None if the scope has no edits."""
    # An invariant explainer's symmetry holds no head start for the other scope.
    narrow = (
        in_scope(case, "symmetry", case.x) if scope == "symmetry" or case.explainer.response != "invariant" else None
    )
    ledger = None if narrow is None else run(narrow, effort if scope == "symmetry" else replace(effort, brief=True))
    if scope == "any":
        ledger = run(case, effort, earlier=[] if ledger is None else [ledger])
    if ledger is not None and not case.model.gradients and case.goal.at_any_margin() is not None:
        # Searches over jumps leave edits that do nothing, and a wider lead is no better a forgery of the reasons.
        simplify(ledger, ledger.forged.nonzero()[:, 0])
    return ledger
