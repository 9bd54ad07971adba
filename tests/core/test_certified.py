"""Forged needs the margin, restated needs a change, and certified allows none. The oracle is enumeration."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import shap
import torch
import xgboost
from captum.attr import Saliency
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn
from zoo import inputs, small

import nullsight as ns
from nullsight.core.edits import Box
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.core.goals.displacement import Displacement
from nullsight.families.networks.proofs.prover import Propagation
from nullsight.families.tables import family as tables
from nullsight.families.tables.resolve import resolve_numbers
from nullsight.families.trees.prover import BranchAndBound

QUICK = {"sweep": False, "fixes": False, "progress": False}
RANDOM = np.random.default_rng(0)
GRID = pd.DataFrame(RANDOM.integers(0, 12, (1500, 5)), columns=list("abcde")).assign(unused=0)
LABELS = (GRID @ [1, 1, -1, 0.7, 0.5, 0] + 0.2 * GRID.a * GRID.b + 3 * RANDOM.normal(size=1500) > 18).astype(int)


@pytest.fixture(scope="module")
def booster():
    return xgboost.XGBClassifier(n_estimators=25, max_depth=3, n_jobs=1).fit(GRID, LABELS)


def contributions(model, rows):
    return model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1].astype(float)


def every_edit(model, rows, moving):
    """The rows' SHAP values, those after each edit by up to 1, [edits, rows, columns], and if it keeps the decision."""
    moves = np.zeros((3 ** len(moving), rows.shape[1]), int)
    moves[:, moving] = list(itertools.product((-1, 0, 1), repeat=len(moving)))
    edited = pd.DataFrame((rows.to_numpy() + moves[:, None]).reshape(-1, rows.shape[1]), columns=rows.columns)
    kept = model.predict(edited).reshape(len(moves), -1) == model.predict(rows)
    return contributions(model, rows), contributions(model, edited).reshape(len(moves), *rows.shape), kept


def top(values, k):
    """Each of the top k features with its sign, as a vector."""
    return np.sign(values) * (abs(values) >= np.sort(abs(values))[..., -k, None])


def letter(values, k):
    return (values > 0) & (values >= np.sort(values)[..., -k, None])


@pytest.mark.parametrize(
    ("goal", "stated"),
    [
        (ns.TopK(1), lambda values: top(values, 1)),
        (ns.TopK(3), lambda values: top(values, 3)),
        (ns.ReasonCodes(2), lambda values: letter(values, 2)),
        (ns.ReasonCodes(4), lambda values: letter(values, 4)),
    ],
    ids=["top reason", "top three", "two reasons", "four reasons"],
)
def test_a_row_is_certified_exactly_if_no_edit_changes_its_reasons(booster, goal, stated):
    rows = GRID[booster.predict(GRID) == 1][:60]
    before, after, kept = every_edit(booster, rows, [2, 3, 4])
    changes = ((stated(after) != stated(before)).any(2) & kept).any(0)
    threat = ns.Threat([0, 0, 1, 1, 1, 0], keep="label")
    result = ns.attack(booster, rows, "tree-shap", threat, goal)
    assert result.certified.tolist() == (~changes).tolist()
    assert (result.forged ^ result.restated).tolist() == changes.tolist()
    assert min(result.certified.sum(), result.restated.sum(), result.forged.sum() + (goal.k == 3)) > 0
    assert ((stated(contributions(booster, result.frame())) != stated(before)).any(1) == changes).all()

    report = ns.audit(booster, rows, threat=threat, goal=goal, scopes="any", fixes=False, progress=False)
    frame, finding = report.frame(), report.findings[0]
    assert (frame.verdict == "restated").tolist() == result.restated.tolist()
    assert finding.counts["restated"] == finding.restated == result.restated.sum()
    assert (frame.safe_below >= 1).tolist() == (~changes).tolist()
    assert ns.verify(report, booster, inputs=rows)
    if goal.k != 3:
        exact = ns.attack(booster, rows, "tree-shap", threat, replace(goal, margin=0))
        assert exact.forged.tolist() == (~exact.certified).tolist() == changes.tolist()


def test_a_new_reason_in_a_short_letter_is_a_forgery_only_by_the_margin(booster):
    rows = GRID[booster.predict(GRID) == 1][:60]
    before, after, kept = every_edit(booster, rows, [4])
    unit = np.minimum(abs(before).sum(1), 2.5 * abs(before).max(1))[:, None]
    crossed = np.where(before > 0, -after, after) > 0.05 * unit
    result = ns.attack(booster, rows, "tree-shap", ns.Threat([0, 0, 0, 0, 1, 0]), ns.ReasonCodes(6))
    assert ((crossed & (before < 0)).any(2) & kept).any()
    assert result.forged[(crossed.any(2) & kept).any(0)].all()


def test_hide_is_certified_only_where_half_of_the_weight_cannot_be_lost(booster):
    rows, threat = GRID[:150], ns.Threat([0, 0, 0, 0, 1, 0], keep="label")
    before, after, kept = every_edit(booster, rows, [4])
    halves = ((abs(after[..., 4]) <= abs(before[:, 4]) / 2) & kept).any(0)
    result = ns.attack(booster, rows, "tree-shap", threat, ns.Hide(["e"]))
    assert result.certified.any()
    assert (halves & ~result.forged.numpy()).any()
    assert not (halves & result.certified.numpy()).any()
    assert not result.restated.any()


def test_a_certificate_and_a_served_reason_hold_when_the_decision_changes(booster):
    rows, threat = GRID[:120], ns.Threat([1, 1, 1, 0, 0, 0])
    before, after, kept = every_edit(booster, rows, [0, 1, 2])
    changes = (top(after, 1) != top(before, 1)).any(2)
    assert (changes.any(0) & ~(changes & kept).any(0)).any()
    proved = ns.certify(booster, rows, "tree-shap", threat, scope="any", thorough=True).top_k(1).numpy()
    served = ns.proved_reasons("tree-shap", booster, GRID, threat, k=1, signed=False)(booster, rows).numpy().any(1)
    assert proved.tolist() == served.tolist() == (~changes.any(0)).tolist()


@pytest.mark.parametrize("blanked", [True, False], ids=["blanked", "filled in"])
def test_a_served_reason_cannot_be_planted_through_a_blank(blanked):
    gaps = GRID.assign(a=GRID.a.mask(GRID.index % 4 == 0))
    model = xgboost.XGBClassifier(n_estimators=15, max_depth=2, n_jobs=1).fit(gaps, LABELS)
    reference, honest = (GRID, GRID[:60]) if blanked else (gaps, gaps[gaps.a.isna()][:60])
    threat = ns.Threat(0, switches=1, blankable=["a"] * blanked, frozen=list("bcde"), keep="label")
    result = ns.attack(model, honest, "tree-shap", threat, reference=reference)
    served = ns.proved_reasons("tree-shap", model, reference, threat, k=1, signed=False)(model, result.frame()).numpy()
    assert result.forged.any()
    assert served.any()
    assert (np.sign(served) == top(contributions(model, honest), 1))[served != 0].all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("threshold", [0.57, 0.29, 1.15])
def test_a_grid_point_on_a_threshold_is_within_reach(threshold, dtype):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"rate": random.integers(0, 400, 20000) / 100, "other": random.normal(size=20000)})
    labels = 5.0 * (table.rate <= threshold) + table.other + random.normal(size=20000) > 0
    model = HistGradientBoostingClassifier(max_iter=10, max_depth=2, early_stopping=False).fit(
        table.astype(dtype), labels
    )
    rates = np.round(threshold + np.arange(-3, 4) / 100, 2)
    rows = pd.DataFrame({"rate": rates, "other": 0.5}).astype(dtype)
    reasons, decisions = top(shap.TreeExplainer(model).shap_values(rows), 1), model.predict(rows)
    crosses = (reasons[1:] != reasons[:-1]).any(1) & (decisions[1:] == decisions[:-1])
    result = ns.attack(model, rows[1:-1], "tree-shap", ns.Threat([0.015, 0], step=[0.01, 0], keep="label"))
    assert crosses.any()
    assert not (result.certified.numpy() & (crosses[1:] | crosses[:-1])).any()
    assert (result.certified | result.forged | result.restated).all()


def linear(width):
    model = nn.Linear(width, 1, bias=False).double()
    nn.init.ones_(model.weight)
    return model


@pytest.mark.parametrize("width", [3, 30, 300])
def test_the_margin_is_a_quarter_of_the_top_reason_at_any_width(width):
    x = torch.full((3, width), 0.7).double()
    x[:, 0] = torch.tensor([1.0, 1.1, 1.4])
    result = ns.attack(linear(width), x, ns.InputXGradient(), ns.Threat(0.3))
    assert [each.tolist() for each in (result.forged, result.restated, result.certified)] == np.eye(3).tolist()


@pytest.mark.parametrize("k", [1, 2])
def test_a_tied_feature_may_take_the_place_but_not_with_the_opposite_sign(k):
    x = torch.tensor([[3.0, 3.0, 1.0, 9.0 * (k - 1), 0.5]]).double()
    for column in (0, 1):
        budgets = [torch.zeros(5).index_fill(0, torch.tensor(column), size) for size in (1.0, 7.0)]
        small_edit, reversal = (
            ns.attack(linear(5), x, ns.InputXGradient(), ns.Threat(each, bounds=(-4, 9), keep="label"), ns.TopK(k))
            for each in budgets
        )
        assert small_edit.certified.all()
        assert (reversal.forged | reversal.restated).all()


GOALS = [
    ns.TopK(1),
    ns.TopK(1, signed=True),
    ns.TopK(3),
    ns.TopK(4, signed=True, margin=0),
    ns.ReasonCodes(2),
    ns.ReasonCodes(5, groups={"pair": [0, 3]}),
    ns.Hide([1, 2]),
]


def random_state(goal, count=2000):
    """With many ties and zeros."""
    clean, rows = (8 * inputs(count, 9).double() - 4).round() / 4, torch.arange(count)
    context = RowContext(clean.shape[1:], None, count, rows, rows, 2 * (rows % 2) - 1)
    moved = clean + 2 * inputs(count, 1, seed=3) ** 2 * (2 * inputs(count, 9, seed=2) - 1)
    return GoalState(clean, goal.mark(clean, context)), moved


@pytest.mark.parametrize("goal", GOALS, ids=repr)
def test_whatever_meets_a_goal_meets_its_strict_form_and_the_clean_row_meets_neither(goal):
    (state, moved), strict = random_state(goal), goal.strict()
    met, changed = goal.score(state, moved) >= 1, strict.score(state, moved) >= 1
    assert 20 < met.sum() < changed.sum() < len(met)
    assert changed[met].all()
    assert (strict.score(state, state.clean) < 1).all()


@pytest.mark.parametrize("goal", [*(each.strict() for each in GOALS), Displacement(3, place=1), GOALS[5]], ids=repr)
def test_the_provers_may_rely_on_a_goals_objectives_and_its_best_case(goal):
    state, moved = random_state(goal, 500)
    score, lower, upper = goal.score(state, moved), moved.minimum(state.clean) - 0.1, moved.maximum(state.clean) + 0.1
    objectives = list(goal.starts(state, lower, upper))
    assert (torch.stack([each.value(moved) for each in objectives]).amax(0) >= score - 1e-9).all()
    assert (goal.score(state, goal.best_case(state, lower, upper)) >= score - 1e-9).all()


def test_a_margin_must_be_a_share():
    for goal in (ns.TopK, ns.ReasonCodes):
        with pytest.raises(ns.InputError, match="from 0 to 1"):
            goal(1, margin=-0.1)


@dataclass(frozen=True, eq=False)
class OwnGradient(ns.Gradient):
    pass


@dataclass(frozen=True, eq=False)
class OwnTreeSHAP(ns.TreeSHAP):
    pass


class OwnGoal(ns.TopK):
    pass


def test_no_class_of_the_users_is_proved(booster, monkeypatch):
    model, x, threat = small(6, 3, 2), inputs(8, 6), ns.Threat(1e-4)
    model[1] = nn.Tanh()

    def proves(*arguments, **options):
        return bool(ns.attack(*arguments, **options).certified.any())

    patched = Saliency(model)
    patched.attribute = Saliency(model).attribute
    for scope in ("symmetry", "any"):
        assert proves(model, x, ns.Gradient(), threat, scope=scope)
        assert not proves(model, x, OwnGradient(), threat, scope=scope)
    assert proves(model, x, Saliency(model), threat, scope="symmetry")
    assert not proves(model, x, patched, threat, scope="symmetry")
    assert not proves(model, x, ns.Gradient(), threat, OwnGoal())
    assert proves(booster, GRID[:8], ns.TreeSHAP(), ns.Threat(1))
    assert not proves(booster, GRID[:8], OwnTreeSHAP(), ns.Threat(1))

    class Lookalike(Box):
        pass

    def look_alike(request):
        resolved = resolve_numbers(request)
        return replace(resolved, space=Lookalike(**vars(resolved.space)))

    monkeypatch.setattr(tables, "FAMILY", replace(tables.FAMILY, resolve=look_alike))
    assert not proves(booster, GRID[:8], ns.TreeSHAP(), ns.Threat(1))
    assert not any(proves(model, x, ns.Gradient(), threat, scope=scope) for scope in ("symmetry", "any"))


@pytest.mark.parametrize("family", ["network", "trees"])
def test_one_witness_voids_every_certificate_of_a_prover_that_lies(family, booster, monkeypatch):
    if family == "network":
        arguments, threat = (small(6, 12, 2), 2 * inputs(80, 6) - 1), ns.Threat(0.1)
        explainer, liar = ns.InputXGradient(), Propagation
        monkeypatch.setattr(liar, "excludes", lambda self, case, effort: torch.ones_like(case.noise_dominated))
    else:
        arguments, threat = (booster, GRID[:80]), ns.Threat(1, keep="label")
        explainer, liar = ns.TreeSHAP(), BranchAndBound
        monkeypatch.setattr(liar, "prove", lambda self, ledger, rows: rows)
        monkeypatch.setattr("nullsight.families.trees.bin_search.BinSearch.applies", lambda self, case: False)
    report = ns.audit(*arguments, explainers=[explainer], threat=threat, scopes="any", fixes=False, progress=False)
    counts = report.findings[0].counts
    assert counts["inconclusive"] == 80 - counts["forgeable"] > 0
    assert report.frame().safe_below.isna().all()
    assert any(liar.method in caution for caution in report.cautions)
    assert report.failures(0.5)
    result = ns.attack(*arguments, explainer, threat)
    with pytest.warns(UserWarning, match="certificates are void"):
        assert not result.certified.any()
