"""Cut-offs, reason codes, and what an audit measures for each row and column."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from lender import NUMBERS, applicants, pipeline
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.svm import SVC, LinearSVC
from zoo import inputs

import nullsight as ns
from nullsight.audits.measures import neighbours
from nullsight.core.doubts import UNCONCERNED
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.core.runner import run

TABLE, DECLINED = applicants()
MODEL = pipeline(LogisticRegression()).fit(TABLE, DECLINED)


@pytest.fixture(scope="module")
def report():
    options = {"explainers": ["ig"], "scopes": "any", "rows": 40, "epsilon": ns.Std(0.5)}
    return ns.audit(ns.adapt(MODEL, cutoff=0.3), TABLE, goal=ns.ReasonCodes(2), **options)


@pytest.mark.parametrize("gradients", [True, False])
def test_the_decision_is_held_at_the_cut_off(gradients):
    model = MODEL if gradients else lambda table: MODEL.predict_proba(table)[:, 1]
    rows, threat = TABLE[:60].drop(columns="note"), ns.Threat(ns.Std(1), keep="label")
    result = ns.attack(ns.adapt(model, cutoff=0.3), rows, ns.Occlusion(baseline=rows[:1]), threat, ns.Distance())
    before, after = (MODEL.predict_proba(each)[:, 1] for each in (rows, result.frame()))
    assert ((before >= 0.3) == (after >= 0.3)).all()
    assert ((before >= 0.5) != (after >= 0.5)).any()


def test_a_threshold_classifier_says_its_cut_off():
    fixed = FixedThresholdClassifier(pipeline(LogisticRegression()), threshold=0.3).fit(TABLE, DECLINED)
    tuned = pipeline(TunedThresholdClassifierCV(LogisticRegression(), cv=2)).fit(TABLE, DECLINED)
    assert (ns.adapt(fixed).cutoff, ns.adapt(tuned).cutoff) == (0.3, tuned[-1].best_threshold_)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    "final",
    [LinearSVC(), SVC(), LogisticRegression(), GradientBoostingClassifier(loss="exponential", n_estimators=15)],
    ids=lambda final: type(final).__name__,
)
@pytest.mark.sampled
def test_a_threshold_on_scores_is_the_decision_that_is_held(final, positive):
    options = {"threshold": 0.9, "pos_label": positive, "response_method": "decision_function"}
    model, rows = FixedThresholdClassifier(pipeline(final), **options).fit(TABLE, DECLINED), TABLE[:30]
    threat, explainer = ns.Threat(ns.Std(1)), ns.Occlusion(baseline=rows[:1])
    result = ns.attack(model, rows, explainer, threat, ns.ReasonCodes(2))
    assert (model.predict(rows) != model.estimator_.predict(rows)).any()
    assert [reason != UNCONCERNED for reason in result.reasons] == (model.predict(rows) == 1).tolist()
    assert result.forged.any()
    assert (model.predict(result.frame()) == model.predict(rows)).all()


def test_a_report_is_of_the_threshold_that_was_audited():
    low, high = (
        FixedThresholdClassifier(pipeline(LinearSVC()), threshold=at).fit(TABLE, DECLINED) for at in (0.2, 0.9)
    )
    report = ns.audit(low, TABLE, explainers=["ig"], rows=2, sweep=False, fixes=False)
    assert "gives class 1 at a score above 0.2" in report.html()
    assert [ns.verify(report, each).same_model for each in (low, high)] == [True, False]


@pytest.mark.parametrize("groups", [None, {"pair": [1, 4]}])
@pytest.mark.parametrize("sign", [1, -1])
def test_reason_codes_score_as_their_definition_says(groups, sign):
    goal, clean = ns.ReasonCodes(3, margin=0.2, groups=groups), inputs(200, 6).double() - 0.5
    context = RowContext(clean.shape[1:], None, 200, torch.arange(200), torch.arange(200), torch.full((200,), sign))
    state, changed = GoalState(clean, goal.mark(clean, context)), clean + 0.8 * (inputs(200, 6, seed=2) - 0.5)

    def reasons(a):
        return sign * (a if groups is None else torch.stack([a[0], a[1] + a[4], a[2], a[3], a[5]]))

    expected = []
    for before, after in zip(map(reasons, clean), map(reasons, changed), strict=True):
        listed, margin = (
            [at for at in before.topk(3).indices.tolist() if before[at] > 0],
            0.2 * min(before.abs().sum(), 2.5 * before.abs().max()),
        )
        others = [at for at in range(len(after)) if at not in listed and after[at] > 0]
        led = any(after[other] - after[one] >= margin for one, other in itertools.product(listed, others))
        added = len(listed) < 3 and any(after[other] >= margin for other in others)
        expected.append(led or added or any(after[one] <= -margin for one in listed))
    assert 20 < sum(expected) < 180
    assert (goal.score(state, changed) >= 1).tolist() == expected
    lower, upper = torch.minimum(clean, changed), torch.maximum(clean, changed)
    best = goal.best_case(state, lower, upper)
    assert (goal.score(state, best) >= goal.score(state, changed) - 1e-12).all()
    values = torch.stack([each.value(changed) for each in goal.starts(state, lower, upper)])
    assert torch.allclose(values.amax(0), goal.score(state, changed))


def test_reason_codes_concern_the_declined_and_hold_only_the_decision(report):
    rows = report.frame()
    assert report.threat.keep == "label"
    assert len(rows) == 40
    assert (MODEL.predict_proba(TABLE.loc[rows.row])[:, 1] >= 0.3).all()
    result = ns.attack(ns.adapt(MODEL, cutoff=0.3), TABLE[:30], "ig", ns.Threat(5.0), ns.ReasonCodes(2))
    approved = torch.tensor(MODEL.predict_proba(TABLE[:30])[:, 1] < 0.3)
    assert result.forged[~approved].any()
    assert not (result.forged | result.certified)[approved].any()


def test_each_row_has_its_budget_and_few_edits(report):
    rows = report.frame()
    forged = rows[rows.verdict == "forgeable"]
    assert 5 < len(forged) < 40
    assert (forged.forged_at <= 1).all()
    assert (rows.drop(forged.index).forged_at.dropna() > 1).all()
    assert forged.edits.min() <= 2
    assert all(edited.partition(":")[0] in NUMBERS for edited in forged.edited)


def test_forged_at_and_safe_below_bracket_the_true_budget():
    model = torch.nn.Linear(3, 1, bias=False).double().requires_grad_(False)
    model.weight[:] = 1
    gaps = torch.tensor([0.02, 0.1, 0.3, 0.6]).double()
    x = torch.stack([1 + gaps, 1 + 0 * gaps, 0 * gaps], 1)
    rows = ns.audit(model, x, explainers=[ns.InputXGradient()], threat=ns.Threat(0.3), fixes=False).frame()
    needed = np.tile((gaps + 0.1 * (2 + gaps)) / 2 / 0.3, 2)
    changes = np.tile(gaps / 2 / 0.3, 2)
    assert (rows.safe_below <= changes + 1e-6).all()
    assert (rows.safe_below > changes / 2.2).all()
    assert (rows.forged_at >= needed).all()
    assert (rows.forged_at < 1.5 * needed).all()


def test_each_lock_is_what_a_new_attack_finds(report):
    finding = report.findings[0]
    columns, shares = zip(*finding.locks, strict=True)
    assert list(shares) == sorted(shares, reverse=True)
    options = {
        "explainers": ["ig"],
        "scopes": "any",
        "rows": 40,
        "epsilon": ns.Std(0.5),
        "sweep": False,
        "fixes": False,
    }
    again = ns.audit(ns.adapt(MODEL, cutoff=0.3), TABLE, goal=ns.ReasonCodes(2), frozen=columns[:1], **options)
    assert shares[0] == pytest.approx(again.findings[0].forged_share, abs=0.03)
    assert shares[0] < finding.forged_share
    assert finding.advice[0]["after"] < finding.advice[0]["before"]


def test_a_clean_verdict_comes_with_its_neighbours():
    report = ns.audit(MODEL, TABLE, explainers=["ig"], rows=30, epsilon=ns.Std(0.001), sweep=False, fixes=False)
    decision, switch = report.findings[-1].neighbours
    assert not report.findings[-1].counts["forgeable"]
    assert (decision["keep"], decision["switches"], switch["switches"]) == ("label", 0, 1)
    assert switch["forged"] > decision["forged"]


def test_a_looser_threat_never_forges_fewer(monkeypatch):
    monkeypatch.setattr(neighbours, "run", lambda *given, **named: run(*given, **named, steps=[]))
    finding = ns.audit(MODEL, TABLE, explainers=["ig"], rows=12, epsilon=ns.Std(1), fixes=False).findings[-1]
    assert [each["forged"] for each in finding.neighbours] == [finding.counts["forgeable"]] * 2 != [0, 0]


def test_a_witness_that_parts_two_columns_which_never_disagree_is_named():
    rng = np.random.default_rng(0)
    years = rng.integers(8, 22, 400)
    table = pd.DataFrame({"years": years, "level": years * 2, "pay": rng.normal(size=400)})
    model = LogisticRegression().fit(table, years / 4 + table.pay > 3.5)
    options = {"explainers": ["ig"], "scopes": "any", "sweep": False, "fixes": False, "rows": 20}
    report = ns.audit(model, table, threat=ns.Threat([3, 0, 1]), goal=ns.Distance(), **options)
    found = report.findings[0].witnesses
    parted = found.rows[found.inputs[:, 0] != found.clean_inputs[:, 0]].tolist()
    assert parted
    assert sorted(map(int, report.findings[0].implausible)) == sorted(parted)


def test_fractions_in_whole_columns_do_not_carry_the_verdict():
    model = torch.nn.Linear(3, 1, bias=False).requires_grad_(False)
    model.weight[:] = torch.tensor([1, 2**0.5, 3**0.5])
    x = torch.tensor([[3.0, 2, 1]]).repeat(10, 1)
    report = ns.audit(model, x, explainers=[ns.InputXGradient()], threat=ns.Threat(1, step=1), sweep=False, fixes=False)
    assert (report.findings[0].verdict, report.findings[0].off_grid) == ("forgeable", 10)
    assert report.verdict != "forgeable"
