"""The verifier refuses whatever is outside the threat, and the goals count only what their thresholds say."""

import pytest
import torch
from zoo import inputs, small

import nullsight as ns
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.core.judge import judge
from nullsight.core.runner import in_scope
from nullsight.request import AuditRequest, resolve_audit

MODEL, X = small(8, 2, 2), inputs(1, 8) / 2 + 0.25


def accepted(threat, candidate, *, symmetry=False, x=X):
    with resolve_audit(MODEL, x, AuditRequest(threat=threat, goal=ns.Distance())) as setup:
        case = in_scope(setup.case(ns.InputXGradient()), "symmetry" if symmetry else "any", x)
        return bool(len(judge(case, candidate).valid))


def test_each_part_of_the_threat_is_enforced():
    hidden, visible = ns.symmetry(MODEL, X).translate(X, 0.1), X + 0.05 * MODEL[0].weight.sum(0).sign()
    assert accepted(ns.Threat(0.1), hidden, symmetry=True)
    assert not accepted(ns.Threat(0.099), hidden)
    assert not accepted(ns.Threat(0.1, frozen=[3]), hidden)
    assert not accepted(ns.Threat(0.1, bounds=(X[0], 1.0)), hidden)
    assert not accepted(ns.Threat(0.1, step=0.01), hidden)
    assert not accepted(ns.Threat(0.1), X)
    assert not accepted(ns.Threat(0.1), hidden * torch.nan)
    assert not accepted(ns.Threat(0.1), visible)
    assert accepted(ns.Threat(0.1, keep="label"), visible)
    assert not accepted(ns.Threat(0.1, keep="label"), visible, symmetry=True)


def test_a_one_hot_group_may_switch_but_not_break():
    x, threat = torch.eye(8)[:1], ns.Threat(1, step=1, switches=1, keep="label", one_hot=[[0, 1, 2]])
    assert accepted(threat, torch.eye(8)[1:2], x=x)
    assert not accepted(threat, x + torch.eye(8)[1], x=x)


def state_of(goal, clean, sign=1):
    clean = torch.as_tensor(clean).double()
    count = len(clean)
    context = RowContext(
        clean.shape[1:], None, count, torch.arange(count), torch.arange(count), torch.full((count,), sign)
    )
    return GoalState(clean.flatten(1), goal.mark(clean.flatten(1), context))


@pytest.mark.parametrize(
    ("goal", "changed", "forged"),
    [
        (ns.TopK(1), [4, 4.9, 1, 1], False),
        (ns.TopK(1), [4, -5.1, 1, 1], True),
        (ns.TopK(1), [-0.9, 0, 0, 0], False),
        (ns.TopK(1), [-1.1, 0, 0, 0], True),
        (ns.TopK(1, signed=True), [4, -9, 1, 1], False),
        (ns.TopK(1, signed=True), [4, -3, 5.1, 1], True),
        (ns.TopK(2), [5, 1, 1.4, 1], False),
        (ns.TopK(2), [5, 1, 1.6, 1], True),
        (ns.Hide([1]), [5, 1.6, 1, 1], False),
        (ns.Hide([1]), [5, 1.4, 1, 1], True),
        (ns.Promote([2]), [5, -3, 1.9, 1], False),
        (ns.Promote([2]), [5, -3, -2.1, 1], True),
        (ns.Distance(), [5, -3, 1, 2.4], False),
        (ns.Distance(), [5, -3, 1, 2.6], True),
        (ns.Match([5, -3, 1, 1.1]), [5, -3, 1, 1.1], False),
        (ns.Match([5, 3, 1, 1]), [5, 0.1, 1, 1], True),
    ],
)
def test_thresholds(goal, changed, forged):
    assert (goal.score(state_of(goal, [[5, -3, 1, 1]]), torch.tensor([changed]).double()) >= 1) == forged


def test_signed_reasons_of_a_one_logit_refusal_are_the_negative_ones():
    assert state_of(ns.TopK(1, signed=True), [[5, -3, 1, 1]], sign=-1).mark.nonzero()[0, 1] == 1


@pytest.mark.parametrize(
    "goal",
    [
        ns.TopK(1),
        ns.TopK(4),
        ns.TopK(1, signed=True),
        ns.TopK(3, signed=True),
        ns.Distance(),
        ns.Hide([0, 5]),
        ns.Promote([2]),
        ns.Match(torch.ones(4, 4)),
        ns.Region(),
    ],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_nothing_in_a_range_beats_the_best_case_and_the_clean_explanation_never_passes(goal, sign):
    state = state_of(goal, (inputs(50, 4, 4) - 0.5) ** 3, sign)
    lower, upper = state.clean - 0.1 * inputs(50, 16, seed=2), state.clean + 0.1 * inputs(50, 16, seed=3)
    best_case = goal.best_case(state, lower, upper)
    assert torch.equal(best_case, best_case.clamp(lower, upper))
    assert goal.score(state, state.clean).max() <= 1e-12
    for seed in range(40):
        place = (3 * inputs(50, 16, seed=seed) - 1).clamp(0, 1)
        assert (goal.score(state, lower + place * (upper - lower)) <= goal.score(state, best_case) + 1e-12).all()
    if goal.exhaustive:
        best = torch.stack([plan.value(best_case) for plan in goal.starts(state, lower, upper)]).amax(0)
        assert torch.allclose(best, goal.score(state, best_case))


def test_the_quadrant_is_a_light_one_and_depends_on_the_seed():
    clean = torch.ones(40, 1, 4, 4)
    clean[:, :, :2] = 4
    state = state_of(ns.Region(), clean)
    assert (ns.Region().held(state, state.clean) < 0.2).all()
    assert len(state.mark.unique(dim=0)) == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", [None, 1 / 255])
def test_every_corner_that_a_search_may_reach_is_valid(dtype, step):
    x = ((inputs(200, 8).double() * 255).round() / 255).to(dtype)
    threat = ns.Threat(inputs(8).double() / 5, bounds=(0.0, 1.0), step=step)
    with resolve_audit(small(8, 2, 2).to(dtype), x, AuditRequest(threat=threat)) as setup:
        box = setup.resolved.space
    for end in box.ends(x):
        assert (end != x).float().mean() > 0.7
        assert box.contains(x, end).all()
