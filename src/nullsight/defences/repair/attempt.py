"""`ns.repair`: choose a method and its strength, and judge the result by a fresh attack."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.special import bdtr
from torch import Tensor

from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.explainer import Explainer, tables_of
from nullsight.core.goals.base import Goal, check_share
from nullsight.core.inputs import feature_mask
from nullsight.core.kinds import FAULTS, KINDS
from nullsight.core.ledger import Effort
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.model import Model, predict
from nullsight.core.models.opening import adapt, open_model
from nullsight.core.models.scoring import read_labels, score_predictions
from nullsight.core.runner import run
from nullsight.core.sources import open_source
from nullsight.core.threat import Threat
from nullsight.defences.repair import measures
from nullsight.defences.repair.method import Aim, Method
from nullsight.defences.repair.result import Repair
from nullsight.errors import InputError, check_count
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.wrapper import Wrapper
from nullsight.registry import families
from nullsight.request import AuditRequest, ResolvedAudit, resolve_audit
from nullsight.worsening import kind_names, worsen

# The share of decisions that a repair must keep, unless the user says otherwise.
_AGREEMENT = 0.97
# A fifth of the rows choose the strength and another fifth judge it, up to a number that measures 3% to within 0.5%.
_FEWEST_ROWS, _MOST_HELD_OUT = 100, 5000
# The reasons have collapsed once fewer than this share of the rows that had another top reason still do.
_VARIETY = 0.25
# A built-in explainer with this cosine to the user's can stand in for it.
_LIKE = 0.99
# A repair is strong enough once no more than this share of the faulty rows still are. Others become so by chance.
_FAULTS_LEFT = 0.1
_NO_FAULTS = (
    "every forgery follows its own facts, so the model has no fault to repair. Verify the edited fields, or lower "
    "`agreement` to make the model less sensitive to them."
)
_FLATTERED = "If the original was trained on the reference rows, these scores overstate what the repair loses."


def repair(
    model: Any,
    reference: Any,
    explainer: Any,
    threat: Threat | None = None,
    *,
    goal: Goal | None = None,
    labels: Any = None,
    monotone: Mapping[str | int, int] | None = None,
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
        labels: The true label of each reference row. They are used only to report accuracy and calibration.
        monotone: For trees, columns in which the prediction, or the second class's probability, must only rise (1) or
            fall (−1), as in `{"income": -1}`.
        agreement: The share of decisions that must stay as they are. The strongest repair that keeps it is chosen.
            Under 0.97, a repair of trees steadies every reason, and not only the faulty ones.
        seed: The same seed gives the same model on the same device.
    """
    account = attempt_repair(
        model, reference, explainer, threat, goal=goal, labels=labels, monotone=monotone, agreement=agreement, seed=seed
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
    monotone: Mapping[str | int, int] | None = None,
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
        aim = Aim(_directions(monotone or {}, original, method), broad=agreement < _AGREEMENT)
        truth = None if labels is None else read_labels(task, labels, len(setup.x))[trial.unseen]
        before, attack, case = trial.measure(original, truth)
        account = Repair(None, "", method.name, None, len(trial.unseen), len(case), None, None, before, None, notes)
        if not (before.forged or aim.monotone):
            return replace(account, refusal=f"none of {len(case)} rows was forged, so there is nothing to repair.")
        if method.aims_at_faults and not (aim.broad or aim.monotone or any(map(before.kinds.get, FAULTS))):
            return replace(account, refusal=_NO_FAULTS)

        strength, candidate, obstacle = trial.strongest(method, agreement, aim)
        if strength is None:
            return replace(account, refusal=f"even the weakest repair {obstacle}.")
        with trial.opened(candidate) as repaired:
            after, again, new = trial.measure(repaired, truth)
            logits = [predict(version, setup.x[trial.unseen]) for version in (original, repaired)]
        # A row that has lost the class which the goal concerns gets no letter, so it is neither mended nor broken.
        stays = task.gives(new.logits, new.target) | (setup.goal.concerns is None)
        counted = [(), FAULTS] if before.kinds else [()]
        helps = any(_falls(attack.failing(kinds)[stays], again.failing(kinds)[stays]) for kinds in counted)
        refusal = "" if helps or aim.monotone else "it does not clearly lower the forgeries."
        if _collapsed(before.commonest, after.commonest):
            refusal = f"it gives {after.commonest:.0%} of the rows the same top reason, which then says little of any."
        if (alike := case.target == new.target).any() and case.state.clean[alike].equal(new.state.clean[alike]):
            refusal = "the explainer gives the same numbers for the new model, so it is still explaining the old one."
        adverse = 1 if setup.goal.concerns is None else int(case.target[0])
        was, now = (task.labels(outputs) == adverse for outputs in logits)
        return replace(
            account,
            model=None if refusal else candidate,
            refusal=refusal,
            strength=strength,
            changed=measures.changed(task, *logits),
            same_reason=float((measures.top_reasons(case) == measures.top_reasons(new)).double().mean()),
            letters_changed=float((measures.letters(case) != measures.letters(new)).any(1)[stays].double().mean()),
            newly=None if task.regressor or task.classes > 2 else (int((now > was).sum()), int((now < was).sum())),
            adverse=task.class_names[adverse] if task.class_names and task.classes == 2 else str(adverse),
            after=after,
            notes=(*notes, *[_FLATTERED] * (labels is not None)),
        )


def _directions(monotone: Mapping[str | int, int], model: Model, method: Method) -> dict[int, int]:
    schema, directions = model.schema, {}
    if monotone and not (method.aims_at_faults and model.task.classes <= 2):
        raise InputError("monotone needs a tree ensemble with one output, or two classes.")
    for name, sign in monotone.items():
        column = int(feature_mask([name], schema.shape, schema.names, "monotone").nonzero()[0])
        if sign not in (1, -1) or column in schema.levels:
            raise InputError(
                f"monotone gives {name!r} the direction {sign!r}; expected 1 or -1, for a column of numbers."
            )
        directions[column] = sign
    return directions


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

    def concerned(self, rows: Tensor) -> Tensor:
        """The first of these rows that the goal concerns under the original model, so that both meet the same ones."""
        original, x = self.setup.model, self.setup.x
        if (classes := self.setup.classes(original, None, len(x))) is not None:
            rows = rows[original.task.gives(predict(original, x[rows]), classes[rows]).cpu()]
            if not len(rows):
                raise InputError("No held-out row gets the class that the goal concerns. Pass more reference rows.")
        return rows[: self.most_attacked]

    def case(self, model: Model, rows: Tensor) -> Case:
        x, rows = self.setup.x, self.concerned(rows)
        classes = self.setup.classes(self.setup.model, None, len(x))
        return make_case(model, self.spec, x[rows], None if classes is None else classes[rows], rows)

    def measure(self, model: Model, truth: Tensor | None) -> tuple[measures.Outcome, measures.Attacked, Case]:
        case, logits = self.case(model, self.unseen), predict(model, self.setup.x[self.unseen])
        rules = replace(self.setup, model=model).kind_rules(case.explainer, case.target)
        attack = measures.attacked(case, rules)
        outcome = measures.Outcome(
            int(attack.forged.sum()),
            int(attack.unclear.sum()),
            measures.commonest(case),
            {} if truth is None else score_predictions(model.task, logits, truth),
            None if case.goal.at_any_margin() is None else int((attack.restated & ~attack.unclear).sum()),
            {kind: attack.kinds.count(kind) for kind in KINDS if rules},
            *measures.calibration(model.task, logits, truth),
        )
        return outcome, attack, case

    def strongest(self, method: Method, agreement: float, aim: Aim) -> tuple[float | None, Any, str]:
        """The greatest strength that keeps enough decisions and reasons, its model, and what stopped a greater one.

        A repair that aims at faults alone goes no further than it must, since it changes honest letters too.
        """
        original, x = self.setup.model, self.setup.x
        build: Callable[[float], Any] = method.prepare(original, self.spec, x[self.fitting], aim)
        logits, variety = predict(original, x[self.choosing]), measures.commonest(self.case(original, self.choosing))
        # Where a decision is given to under a tenth of the rows, 3% of all rows could be every one of them.
        allowed = (1 - agreement) * min(1.0, 10 * measures.rarer_share(original.task, logits) or 1.0) + 1e-9
        # Decisions say nothing of the order of the rows on either side, which scores are used for too.
        affordable = method.auc_cost * (1 - agreement) / (1 - _AGREEMENT) + 1e-9
        faulty = self.faulty(original, self.choosing) if method.aims_at_faults and not aim.broad else None
        low, high, strength, best, obstacle = 0, len(method.strengths), None, None, ""
        enough = False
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
                elif faulty is not None and len(self.faulty(model, faulty)) <= _FAULTS_LEFT * len(faulty):
                    high, strength, best, enough = middle, method.strengths[middle], candidate, True
                else:
                    low = middle + 1
                    strength, best = (strength, best) if enough else (method.strengths[middle], candidate)
        return strength, best, obstacle

    def faulty(self, model: Model, rows: Tensor) -> Tensor:
        """Those of the rows that have a spill-over or wrong-way forgery."""
        if not len(rows):
            return rows
        case = self.case(model, rows)
        if (rules := replace(self.setup, model=model).kind_rules(case.explainer, case.target)) is None:
            return rows[:0]
        worsen(ledger := run(case, Effort(brief=True)), rules)
        return self.concerned(rows)[[kind in FAULTS for kind in kind_names(ledger)]]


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


def _falls(failing: Tensor, still: Tensor) -> bool:
    """Whether the failing rows halve, or a sign test at 5% says that their fall is not chance."""
    mended, broken = int((failing & ~still).sum()), int((still & ~failing).sum())
    return mended > broken and bool(
        2 * (mended - broken) >= failing.sum() or bdtr(broken, mended + broken, 0.5) <= 0.05
    )
