"""`ns.repair`: choose a method and its strength, and judge the result by a fresh attack."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.special import bdtr
from torch import Tensor

from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.explainer import Explainer, tables_of
from nullsight.core.goals.base import Goal, check_share
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.model import Model, predict
from nullsight.core.models.opening import adapt, open_model
from nullsight.core.models.scoring import read_labels, score_predictions
from nullsight.core.sources import open_source
from nullsight.core.threat import Threat
from nullsight.defences.repair import measures
from nullsight.defences.repair.method import Method
from nullsight.defences.repair.result import Repair
from nullsight.errors import InputError, check_count
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.wrapper import Wrapper
from nullsight.registry import families
from nullsight.request import AuditRequest, ResolvedAudit, resolve_audit

# The share of decisions that a repair must keep, unless the user says otherwise.
_AGREEMENT = 0.97
# A fifth of the rows choose the strength and another fifth judge it, up to a number that measures 3% to within 0.5%.
_FEWEST_ROWS, _MOST_HELD_OUT = 100, 5000
# The reasons have collapsed once fewer than this share of the rows that had another top reason still do.
_VARIETY = 0.25
# A built-in explainer with this cosine to the user's can stand in for it.
_LIKE = 0.99
_FLATTERED = "If the original was trained on the reference rows, these scores overstate what the repair loses."


def repair(
    model: Any,
    reference: Any,
    explainer: Any,
    threat: Threat | None = None,
    *,
    goal: Goal | None = None,
    labels: Any = None,
    agreement: float = _AGREEMENT,
    seed: int = 0,
) -> Any:
    """A new model of the same kind and library, whose explanations are harder to forge. The original is untouched.

    What it gained and cost is printed to standard error. A repair that does not help, or that wins by giving everyone
    one reason, raises an `InputError`. `attempt_repair` takes the same arguments, and returns the figures.

    Args:
        model: A torch module, a scikit-learn MLP or a tree ensemble, alone or at the end of a pipeline.
        reference: Typical rows, such as the training set. Two fifths are held out.
        explainer: An explainer object, or a short name such as `"ig"`.
        threat: What the attacker may do. Unset, it is inferred from the data.
        goal: What counts as forged. Unset, replacing the top reason.
        labels: The true label of each reference row. They are used only to report accuracy.
        agreement: The share of decisions that must stay as they are. The strongest repair that keeps it is chosen.
        seed: The same seed gives the same model on the same device.
    """
    account = attempt_repair(
        model, reference, explainer, threat, goal=goal, labels=labels, agreement=agreement, seed=seed
    )
    if account.refusal:
        raise InputError(str(account))
    print(account, file=sys.stderr)
    return account.model


def attempt_repair(
    model: Any,
    reference: Any,
    explainer: Any,
    threat: Threat | None = None,
    *,
    goal: Goal | None = None,
    labels: Any = None,
    agreement: float = _AGREEMENT,
    rows: int = 200,
    seed: int = 0,
) -> Repair:
    """As `repair`, but silent, and a refusal is part of the result. Up to `rows` unseen rows are attacked."""
    check_share("agreement", agreement)
    check_count("rows", rows)
    model, reference = adapt(model), open_source(reference)
    with resolve_audit(model, reference, AuditRequest([explainer], threat, goal, None, seed)) as setup:
        trial, notes = _Trial.of(setup, explainer, rows)
        original, task = setup.model, setup.model.task
        methods: list[Method] = [family.repair for family in families() if family.repair]
        if (
            method := next((candidate for candidate in methods if candidate.applies(original, trial.spec)), None)
        ) is None:
            raise InputError(
                f"There is no repair for this model with {trial.spec.explainer.name}. Networks for tables (torch "
                "modules and scikit-learn's MLPs) can be repaired, and so can tree ensembles with TreeSHAP."
            )
        truth = None if labels is None else read_labels(task, labels, len(setup.x))[trial.unseen]
        before, failing, case = trial.measure(original, truth)
        account = Repair(None, "", method.name, None, len(trial.unseen), len(case), None, None, before, None, notes)
        if not before.forged:
            return replace(account, refusal=f"none of {len(case)} rows was forged, so there is nothing to repair.")
        strength, candidate, obstacle = trial.strongest(method, agreement)
        if strength is None:
            return replace(account, refusal=f"even the weakest repair {obstacle}.")
        with trial.opened(candidate) as repaired:
            after, still, new = trial.measure(repaired, truth)
            changed = measures.changed(
                task, *(predict(version, setup.x[trial.unseen]) for version in (original, repaired))
            )
        # A row that has lost the class which the goal concerns gets no letter, so it is neither mended nor broken.
        stays = task.gives(new.logits, new.target) | (setup.goal.concerns is None)
        refusal = _refusal(replace(before, forged=int(failing[stays].sum())), after, failing[stays], still[stays])
        if (alike := case.target == new.target).any() and case.state.clean[alike].equal(new.state.clean[alike]):
            refusal = "the explainer gives the same numbers for the new model, so it is still explaining the old one."
        same = float((measures.top_reasons(case) == measures.top_reasons(new)).double().mean())
        account = replace(account, notes=(*notes, *[_FLATTERED] * (labels is not None)))
        account = replace(account, strength=strength, changed=changed, same_reason=same, after=after, refusal=refusal)
        return account if refusal else replace(account, model=candidate)


@dataclass(frozen=True, eq=False)
class _Trial:
    """The reference rows in three parts, by position: to fit on, to choose the strength on, and to judge on."""

    setup: ResolvedAudit
    spec: AttackSpec
    fitting: Tensor
    choosing: Tensor
    unseen: Tensor
    most_attacked: int

    @classmethod
    def of(cls, setup: ResolvedAudit, explainer: Any, rows: int) -> tuple[_Trial, tuple[str, ...]]:
        """With notes for the reader."""
        model, x = setup.model, setup.x
        if len(x) < _FEWEST_ROWS:
            raise InputError(
                f"The reference has {len(x)} rows; a repair needs {_FEWEST_ROWS}, since it holds some out."
            )
        spec = setup.spec(explainer, model, x, setup.classes(model, None, len(x)), len(x))
        portable = _portable(spec.explainer)
        if portable.take(slice(1), x.shape) is not portable:
            raise InputError("The explainer has a baseline for each row. A repair needs one that suits any row.")
        notes = []
        if portable.name != spec.explainer.name:
            notes.append(f"{spec.explainer.name} is tied to the old model, so {portable.name} stood in for it.")
        if model.task.kind is None:
            notes.append("The outputs were read as class scores. For a regressor, state the task, and repair it again.")
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(setup.seed))
        held = min(len(x) // 5, _MOST_HELD_OUT)
        parts = order[2 * held :], order[held : 2 * held], order[:held]
        return cls(setup, replace(spec, explainer=portable), *parts, rows), tuple(notes)

    @contextmanager
    def opened(self, candidate: Any) -> Iterator[Model]:
        """A candidate, read afresh from the user's kind of object, with what the user stated of the original."""
        (old, reference), new = self.setup.given, candidate
        if isinstance(old, Adapted) and not isinstance(new, Adapted):
            stated = {name: getattr(old, name) for name in ("task", "cutoff", "feature_names", "class_names")}
            new = old.changed(body=new) if old.original is None else adapt(new, **stated)
        explainer = self.spec.explainer
        tables = {f"explainer's {what}": table for what, table in tables_of(explainer).items()}
        every_column = self.setup.model.schema.names != getattr(new, "feature_names", None)
        with open_model(new, reference, tables, every_column=every_column) as (model, _):
            yield replace(model, task=self.setup.model.task)

    def case(self, model: Model, rows: Tensor) -> Case:
        """The first of these rows that the goal concerns under the original model, so that both meet the same ones."""
        original, x = self.setup.model, self.setup.x
        classes = self.setup.classes(original, None, len(x))
        if classes is not None:
            rows = rows[original.task.gives(predict(original, x[rows]), classes[rows]).cpu()]
            if not len(rows):
                raise InputError("No held-out row gets the class that the goal concerns. Pass more reference rows.")
        rows = rows[: self.most_attacked]
        return make_case(model, self.spec, x[rows], None if classes is None else classes[rows], rows)

    def measure(self, model: Model, truth: Tensor | None) -> tuple[measures.Outcome, Tensor, Case]:
        """With the mask of the attacked rows that cannot be called safe."""
        case = self.case(model, self.unseen)
        forged, restated, unclear = measures.attacked(case)
        logits = predict(model, self.setup.x[self.unseen])
        scores = {} if truth is None else score_predictions(model.task, logits, truth)
        narrowly = None if case.goal.at_any_margin() is None else int((restated & ~unclear).sum())
        outcome = measures.Outcome(int(forged.sum()), int(unclear.sum()), measures.commonest(case), scores, narrowly)
        return outcome, forged | unclear, case

    def strongest(self, method: Method, agreement: float) -> tuple[float | None, Any, str]:
        """The greatest strength that keeps enough decisions and reasons, its model, and what stopped a greater one."""
        original, x = self.setup.model, self.setup.x
        build: Callable[[float], Any] = method.prepare(original, self.spec, x[self.fitting])
        logits, variety = predict(original, x[self.choosing]), measures.commonest(self.case(original, self.choosing))
        # Where a decision is given to under a tenth of the rows, 3% of all rows could be every one of them.
        allowed = (1 - agreement) * min(1.0, 10 * measures.rarer_share(original.task, logits) or 1.0) + 1e-9
        # Decisions say nothing of the order of the rows on either side, which scores are used for too.
        affordable = method.auc_cost * (1 - agreement) / (1 - _AGREEMENT) + 1e-9
        low, high, best, obstacle = 0, len(method.strengths), None, ""
        while low < high:
            middle = (low + high) // 2
            with self.opened(candidate := build(method.strengths[middle])) as model:
                outputs = predict(model, x[self.choosing])
                if (changed := measures.changed(model.task, logits, outputs)) > allowed:
                    high, obstacle = middle, f"changes {changed:.1%} of the decisions, and {allowed:.1%} may change"
                elif (cost := measures.ranking_cost(model.task, logits, outputs)) > affordable:
                    high, obstacle = middle, f"would cost about {cost:.3f} of AUC, and may cost {affordable:.3f}"
                elif _collapsed(variety, share := measures.commonest(self.case(model, self.choosing))):
                    high, obstacle = middle, f"gives {share:.0%} of the rows the same top reason"
                else:
                    low, best = middle + 1, candidate
        return method.strengths[low - 1] if low else None, best, obstacle


def _portable(explainer: Explainer) -> Explainer:
    """An explainer that explains whichever model it is given. A library's object holds on to its own."""
    if isinstance(explainer, Wrapper):
        return replace(explainer, inner=_portable(explainer.inner))
    if not isinstance(explainer, BlackBox) or type(explainer) is BlackBox:
        return explainer
    if (likeness := explainer.behaviour.likeness) is None or likeness.cosine < _LIKE:
        raise InputError(
            f"{explainer.name} is tied to the original model, so it cannot explain a new one. Pass one of nullsight's "
            "explainers, or ns.BlackBox with a function that explains the model that it is given."
        )
    return likeness.explainer


def _collapsed(before: float, after: float) -> bool:
    return 1 - after < _VARIETY * (1 - before)


def _refusal(before: measures.Outcome, after: measures.Outcome, failing: Tensor, still: Tensor) -> str:
    if _collapsed(before.commonest, after.commonest):
        return f"it gives {after.commonest:.0%} of the rows the same top reason, which then says little of any of them."
    mended, broken = int((failing & ~still).sum()), int((still & ~failing).sum())
    # Either the forgeries halve, or a sign test at 5% says that the fall is not chance.
    if mended <= broken or (2 * (mended - broken) < before.forged and bdtr(broken, mended + broken, 0.5) > 0.05):
        return "it does not clearly lower the forgeries."
    return ""
