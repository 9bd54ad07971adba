"""The searches against brute force, so that pruning cannot weaken them unnoticed."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from zoo import inputs, small

import nullsight as ns
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.core.ledger import Effort
from nullsight.core.runner import provers, run
from nullsight.request import AuditRequest, resolve_audit


def forged_on_a_grid(model, x, explainer, threat, side):
    """For each row, whether a grid point keeps the label or, moved along the last feature, the logit, and forges."""
    axes = [torch.linspace(-1, 1, side).double() * threat.epsilon] * x.shape[1]
    points = x[:, None] + torch.cartesian_prod(*axes)
    with torch.no_grad():
        change = (model(points) - model(x)[:, None])[..., 0]
    if threat.keep == "label":
        rows, places = ((change + model(x) > 0) == (model(x) > 0)).nonzero().T
        found = points[rows, places]
    else:
        crossing = (change[:, :-1] * change[:, 1:] < 0) & (torch.arange(1, points.shape[1]) % side > 0)
        rows, places = crossing.nonzero().T
        share = change[rows, places] / (change[rows, places] - change[rows, places + 1])
        found = points[rows, places].lerp(points[rows, places + 1], share[:, None])
        held = (model(found) - model(x)[rows]).abs()[:, 0] < 0.5 * threat.tolerance
        rows, found = rows[held], found[held]
    clean, goal, order = explainer(model, x, 1), ns.TopK(1), torch.arange(len(x))
    state = GoalState(clean, goal.mark(clean, RowContext(x.shape[1:], None, len(x), order, order, order * 0 + 1)))
    scores = goal.score(state[rows], explainer(model, found, 1))
    return torch.isin(order, rows[scores > 1.02])


@pytest.mark.usefixtures("quick_proofs")
@pytest.mark.parametrize("keep", ["logits", "label"])
@pytest.mark.parametrize(
    "explainer", [ns.IntegratedGradients(steps=16), ns.InputXGradient()], ids=lambda each: each.name
)
@pytest.mark.sampled
def test_an_audit_misses_under_one_in_a_hundred_of_what_a_grid_finds(explainer, keep):
    verdicts = []
    for seed, (width, side) in enumerate([(2, 41), (3, 13), (4, 7)]):
        model, x = small(width, 12, 8, 1, seed=seed).double(), 4 * inputs(60, width, seed=seed).double() - 2
        threat = ns.Threat(0.6, keep=keep, tolerance=1e-4)
        truth = forged_on_a_grid(model, x, explainer, threat, side)
        rows = ns.audit(model, x, explainers=[explainer], threat=threat, scopes="any", sweep=False, fixes=False).frame()
        verdicts.append(rows.assign(truth=truth.numpy()))
    rows = pd.concat(verdicts)
    assert rows.truth.sum() >= 40
    assert (rows.verdict[rows.truth] != "forgeable").mean() <= 0.01


@pytest.mark.parametrize("keep", ["logits", "label"])
@pytest.mark.sampled
def test_no_row_that_a_grid_forges_is_proved(keep):
    """The provers run alone, since in an audit they never see a row that a search has forged."""
    model, x, explainer = small(2, 12, 8, 1).double(), 4 * inputs(24, 2).double() - 2, ns.InputXGradient()
    threat = ns.Threat(0.3, keep=keep, tolerance=1e-4)
    with resolve_audit(model, x, AuditRequest([explainer], threat)) as setup:
        case = setup.case(explainer).strict()
        proved = run(case, Effort(proof=0.1), steps=provers(case)).excluded
    truth = forged_on_a_grid(model, x, explainer, threat, 41)
    assert min(truth.sum(), proved.sum()) >= 3
    assert not (truth & proved).any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_queries_find_nine_in_ten_of_what_gradients_find():
    x, y = load_wine(return_X_y=True, as_frame=True)
    fitted = make_pipeline(StandardScaler(), MLPClassifier((16,), max_iter=80, random_state=0)).fit(x, y)
    explainer, threat = ns.KernelSHAP(x[::45], 128, output="probability"), ns.Threat(ns.Std(0.6), keep="probabilities")
    white, black = (
        ns.attack(model, x[::6], explainer, threat, reference=x)
        for model in (fitted, lambda rows: fitted.predict_proba(rows))
    )
    assert black.forged.sum() >= 0.9 * white.forged.sum() >= 5
    assert isinstance(black.frame(), pd.DataFrame)
    assert np.abs(fitted.predict_proba(black.frame()) - fitted.predict_proba(x[::6])).max() <= 1e-3
