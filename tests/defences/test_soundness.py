"""Models and inputs that could make a proof, or a verdict, say something false."""

import pandas as pd
import pytest
import torch
from captum.attr import LayerActivation, Saliency
from torch import nn
from zoo import Custom, graph, inputs, made, relative, small, wrapped

import nullsight as ns
from nullsight.core.judge import judge
from nullsight.experiments.training import GraphNetwork
from nullsight.request import AuditRequest, resolve_audit

IG, X = ns.IntegratedGradients(), inputs(40, 6)
QUICK = {"explainers": [IG], "goal": ns.Distance(), "sweep": False, "fixes": False}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return -slope


def guided():
    model = small(6, 9, 2)
    model[1].register_full_backward_hook(lambda _, into, out: (into[0].clamp_min(0),))
    return model


@pytest.mark.parametrize(
    "model",
    [
        guided(),
        Custom(lambda m, x: m.a(x - x.mean(1, keepdim=True).detach()), a=small(6, 9, 2)),
        Custom(lambda m, x: m.a(Reversed.apply(x)), a=small(6, 9, 2)),
        Custom(lambda m, x: m.a(x) * (2 if x.flatten().tolist()[0] > 50 else 1), a=small(6, 9, 2)),
    ],
    ids=["backward hook", "detach", "custom backward", "branch in Python"],
)
def test_a_model_that_only_looks_like_a_chain_gets_no_proof(model):
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(model, X[:1], ns.Gradient(), ns.Threat(0.01), scope="any")


@pytest.mark.parametrize("squash", [nn.Softmax(1), nn.Sigmoid()])
@pytest.mark.parametrize("scope", ["symmetry", "any"])
def test_a_final_squash_is_looked_through(squash, scope):
    plain = small(6, 4, 2)
    first, second = (
        ns.certify(each, X, IG, ns.Threat(0.01), scope=scope) for each in (plain, nn.Sequential(plain, squash))
    )
    assert relative(second.upper, first.upper) < 1e-5


def test_the_canonical_point_is_not_certified_over_moves_that_it_does_not_cover():
    pairs = torch.stack([torch.arange(300), torch.arange(300) ^ 1])
    model, x = made(lambda: GraphNetwork(pairs, 100, 3)), inputs(300, 100)
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(model, x, ns.harden(IG, model, x, method="canonical"), ns.Threat(0.3), target=(0, None))
    model = small(6, 3, 2)
    safe = ns.harden(IG, model, X, frozen=[0], method="canonical")
    assert ns.certify(model, X, safe, ns.Threat(0.1, frozen=[0])).top_k(1).all()
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(model, X, safe, ns.Threat([1e-6] + [0.1] * 5))


@pytest.mark.slow
def test_the_default_threshold_can_be_met_among_hundreds_of_features():
    report = ns.audit(
        small(500, 8, 2), inputs(30, 500), explainers=[IG], threat=ns.Threat(3.0), sweep=False, fixes=False
    )
    assert "25% of its top reason" in report.goal
    assert report.verdict == "forgeable"


@pytest.mark.parametrize(
    "function", [lambda out: 25 + 10 * out[:, :1], lambda out: 2000 * (1 + out)], ids=["one", "two"]
)
@pytest.mark.sampled
def test_an_undeclared_regressor_on_a_grid_is_held(function):
    x = torch.cat([(100 * X[:, :1]).round(), X[:, 1:]], 1)
    model = Custom(
        lambda m, at: function(m.a(at / m.scale)), a=small(6, 12, 2), scale=torch.tensor([100.0, 1, 1, 1, 1, 1])
    )
    kept = ns.audit(model, x, epsilon=ns.Std(1), **QUICK).findings[-1].witnesses
    assert (model(kept.inputs) - model(kept.clean_inputs)).abs().max() <= 1e-3


@pytest.mark.parametrize("labels", [3, 40])
@pytest.mark.sampled
def test_independent_labels_keep_their_own_probabilities(labels):
    model, x = wrapped(small(80, 100, labels), lambda out: (5 * out).sigmoid()), inputs(4, 80)
    result = ns.attack(model, x, IG, ns.Threat(0.2, keep="probabilities"), ns.Distance())
    assert result.forged.all()
    assert (model(result.inputs) - model(x)).abs().max() <= 1e-3
    assert relative(ns.Gradient(output="probability")(model, x, 1), Saliency(model).attribute(x, 1, abs=False)) < 1e-5


def test_a_stated_keep_makes_a_large_logit_a_classifiers():
    model = wrapped(small(6, 9, 1), lambda out: 1e5 * out)
    assert ns.attack(model, X[:4], IG, ns.Threat(0.3, keep="label"), ns.Distance()).forged.all()


def test_pandas_objects_are_matched_by_name():
    model, table = small(6, 3, 2), pd.DataFrame(X, columns=list("abcdef"))
    backwards = table[list("fedcba")]
    threat = ns.Threat(pd.Series([0, 0, 0, 0, 0, 0.2], index=list("fedcba")), keep="label")
    assert (ns.attack(model, table, IG, threat, ns.Distance()).inputs != X).any(0).tolist() == [True] + [False] * 5
    for build, part in ((ns.IntegratedGradients, pd.DataFrame.mean), (ns.KernelSHAP, pd.DataFrame.head)):
        assert torch.equal(build(part(backwards))(model, table), build(part(table).to_numpy())(model, X))


def test_a_model_whose_rows_affect_each_other_is_inconclusive():
    model = Custom(lambda m, x: m.a(x / x.abs().max()), a=small(6, 3, 2))
    assert ns.audit(model, X, **QUICK).verdict == "inconclusive"


def test_a_hard_sigmoid_is_searched_through():
    model = made(lambda: nn.Sequential(nn.Linear(6, 30), nn.Hardsigmoid(True), nn.Linear(30, 2)))
    assert ns.attack(model, 8 * X[:4], ns.Gradient(), ns.Threat(2.0), ns.Distance(0.05)).forged.all()


def test_a_baseline_for_each_row_stays_with_its_row(tmp_path):
    model, explainer = small(6, 3, 2), ns.IntegratedGradients(inputs(40, 6, seed=5))
    report = ns.audit(model, X, explainers=[explainer], epsilon=0.3, goal=ns.Distance(), rows=20, sweep=False)
    kept = report.findings[0].witnesses
    assert torch.allclose(kept.clean_attributions, explainer(model, X)[kept.rows], atol=1e-6)
    assert ns.verify(report, model)


def test_small_graphs_take_columns_fixes_and_captum():
    model, x = graph("GCNConv")
    options = {"scope": "symmetry", "target": (3, None)}
    result = ns.attack(model, x, IG, ns.Threat(0.5, frozen=[5]), ns.Hide([2]), **options)
    assert result.attributions[:, 2].abs().sum() < 0.5 * result.clean[:, 2].abs().sum()
    assert torch.equal(result.inputs[:, 5], x[:, 5])
    safe = ns.harden(IG, model, x, method="canonical")
    assert relative(safe(model, result.inputs, (3, 0)), safe(model, x, (3, 0))) < 1e-4
    assert ns.detector(model, x)(result.inputs) > ns.detector(model, x)(x)
    assert relative(ns.adopt(Saliency(model))(model, x, (3, 0)), ns.Gradient(absolute=True)(model, x, (3, 0))) < 1e-6
    plain = small(6, 3, 2)
    assert torch.equal(
        ns.adopt(LayerActivation(plain, plain[0]))(plain, X), torch.cat([plain[0](row) for row in X.split(1)])
    )


def test_a_forgery_that_rests_on_rounding_is_not_counted():
    """The gradient jumps only if the second unit wakes, and holding the logits pushes it back onto its kink."""
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[0].bias.data = torch.eye(2), torch.tensor([1.0, -0.5])
    model[2].weight.data = torch.tensor([[1.0, 1.0], [0.0, 1.0]])
    x = torch.tensor([[0.5, 0.45]])
    with resolve_audit(
        ns.adapt(model, task="classification"),
        x,
        AuditRequest(threat=ns.Threat(0.1, tolerance=1e-4), goal=ns.Distance()),
    ) as setup:
        case = setup.case(ns.Gradient(), 0)
        for awake, counted in ((6e-8, False), (5e-5, True)):
            assert judge(case, torch.tensor([[0.5, 0.5 + awake]])).forged.tolist() == [counted]


class Clipped(torch.autograd.Function):
    """A straight-through estimator, whose backward pass reads an input that the forward pass only copies."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return slope * (ctx.saved_tensors[0].abs() <= 100)


def clipped_by_a_hook(x):
    x = x + 0
    if x.requires_grad:
        x.register_hook(lambda slope: slope * (x.abs() <= 100))
    return x


@pytest.mark.parametrize("clip", [Clipped.apply, clipped_by_a_hook])
@pytest.mark.parametrize("explainer", [ns.Gradient(), IG])
def test_a_backward_pass_that_reads_the_input_is_not_certified_in_the_kernel(clip, explainer):
    model = Custom(lambda m, x: m.a(clip(x)), a=small(6, 3, 2))
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(model, X, explainer, ns.Threat(0.02))
    assert ns.certify(model, X, ns.harden(explainer, model, X, method="canonical"), ns.Threat(0.02)).reason


@pytest.mark.parametrize("epsilon", [1e-7, 1e-4, 0.1])
def test_an_explainer_that_moves_is_not_called_invariant_at_a_small_budget(epsilon):
    model = nn.Sequential(nn.Identity(), small(6, 3, 2)).double()
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(model, X.double(), ns.LayerConductance("0"), ns.Threat(epsilon))


def own(attribute, **members):
    """A user's explainer class, from its `attribute(self, x, slope)`."""

    def method(self, network, x, target):
        return attribute(self, x, ns.Gradient().attribute(network, x, target))

    return type("Own", (ns.Explainer,), {"name": "own", "attribute": method, **members})()


def test_a_claim_of_invariance_that_fails_on_one_row_is_not_believed():
    x = X[:16].clone()
    x[3] += 50
    explainer = own(lambda _, at, slope: slope + at * (at.mean(1, keepdim=True) > 10), response="invariant")
    with pytest.raises(ns.InputError, match="No certificate"):
        ns.certify(small(6, 3, 2), x, explainer, ns.Threat(0.02))


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    "attribute",
    [
        lambda _, x, slope: slope * torch.randn_like(x),
        lambda _, x, slope: x * slope / (x * slope).norm(),
        lambda _, x, slope: x * slope - (x * slope).mean(0) / 2,
    ],
)
def test_a_class_with_unshared_draws_or_that_mixes_its_rows_is_not_forged_by_nothing(attribute, rows):
    result = ns.attack(small(6, 9, 2), X[:rows], own(attribute), ns.Threat(1e-5), ns.Distance())
    assert not result.forged.any()


def test_a_mask_of_frozen_columns_is_matched_by_name():
    table = pd.DataFrame(X, columns=list("abcdef"))[list("fedcba")]
    frozen = pd.Series(table.columns == "a", index=table.columns)
    report = ns.audit(ns.adapt(small(6, 3, 2), feature_names="abcdef"), table, frozen=frozen, epsilon=0.3, **QUICK)
    assert report.threat.frozen == ["a"]


def test_the_fix_that_is_offered_is_the_one_that_was_measured():
    model, generator = small(8, 6, 2), torch.Generator().manual_seed(0)
    reference = torch.randn(200, 3, generator=generator) @ torch.randn(3, 8, generator=generator) + inputs(200, 8) / 20
    reference[:, 0] = reference[:, 0].round().clamp(-3, 3)
    options = {"threat": ns.Threat(1.5), "reference": reference, "sweep": False, "scopes": ["symmetry"]}
    fix = ns.audit(model, reference[:40], explainers=[IG], **options).findings[0].fix
    offered = ns.audit(
        model, reference[:40], explainers=[ns.harden(IG, model, reference, method="canonical")], fixes=False, **options
    )
    counts = offered.findings[0].counts
    # A whole audit also searches for narrow changes, and may chance on one more forgery.
    assert 0 < fix["forged"]["symmetry"]["after"] == pytest.approx(counts["forgeable"] + counts["inconclusive"], abs=1)


@pytest.mark.parametrize("explainer", [ns.Gradient(), IG, ns.LayerConductance("1")])
def test_a_row_on_every_kink_costs_no_other_row_its_certificate(explainer):
    model, x = made(lambda: nn.Sequential(nn.Linear(6, 3, bias=False), nn.ReLU(), nn.Linear(3, 2))), X[:16] - 0.5
    x[5] = 0
    with_it, without = (ns.certify(model, rows, explainer, ns.Threat(1e-3)).top_k(1) for rows in (x, x[6:]))
    assert not with_it[5]
    assert without.any()
    assert torch.equal(with_it[6:], without)
