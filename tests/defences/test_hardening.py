import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from zoo import attention, graph, inputs, made, relative, small

import nullsight as ns

IG = ns.IntegratedGradients()


@pytest.mark.parametrize(
    "explainer", [IG, ns.KernelSHAP(0.0, 128), ns.BlackBox(ns.InputXGradient())], ids=lambda e: e.name
)
def test_any_explainer_becomes_invariant(explainer, narrow, cancer):
    x, safe = cancer.test_x[:5], ns.harden(explainer, narrow, cancer.train_x, method="canonical")
    moved = ns.symmetry(narrow, x).translate(x, 0.3)
    assert relative(explainer(narrow, moved), explainer(narrow, x)) > 0.1
    assert relative(safe(narrow, moved), safe(narrow, x)) < 1e-4
    assert ns.audit(narrow, x, explainers=[safe], threat=ns.Threat(0.3), scopes=["symmetry"]).verdict == "certified"


def test_it_is_complete_and_near_the_original(narrow, cancer):
    x = cancer.test_x
    found = ns.harden(IG, narrow, cancer.train_x, method="canonical")(narrow, x, 1)
    assert torch.allclose(found.sum(1), IG(narrow, x, 1).sum(1), atol=1e-4)
    assert torch.cosine_similarity(found, IG(narrow, x, 1)).mean() > 0.98


def test_frozen_and_categorical_columns_stay_and_constant_ones_are_reset():
    model, x = small(10, 3, 2), inputs(8, 10)
    x[:, 0], x[:, 2] = torch.arange(8) % 3, 0.5
    table = pd.DataFrame(x, columns=list("abcdefghij"))
    safe = ns.harden(ns.BlackBox(lambda _, at, target: at), model, table, frozen=["b"], method="canonical")
    point = safe(model, x)
    assert torch.equal(point[:, :2], x[:, :2])
    assert torch.allclose(model(point), model(x), atol=1e-5)
    moved = ns.attack(model, x, IG, ns.Threat(0.3, frozen=[0, 1]), ns.Promote([2]), scope="symmetry").inputs
    assert (moved - x)[:, 2].abs().min() > 0.2
    assert torch.allclose(safe(model, moved), point, atol=1e-5)
    # A threat under which the kept columns move is not covered, and must not be certified.
    report = ns.audit(
        model,
        x,
        explainers=[ns.harden(IG, model, table, method="canonical")],
        threat=ns.Threat(0.3),
        scopes=["symmetry"],
        sweep=False,
    )
    assert report.findings[0].counts["certified"] == 0


@pytest.mark.parametrize("kind", ["patches", "overlapping", "graph"])
def test_large_inputs_with_few_references(kind, tmp_path):
    overlapping = made(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(4096, 3)))
    model, x = (
        graph("GCNConv", 400, 60)
        if kind == "graph"
        else (attention() if kind == "patches" else overlapping, inputs(3, 3, 64, 64))
    )
    target = (0, 1) if kind == "graph" else 1
    ns.harden(ns.InputXGradient(), model, x, method="canonical").save(tmp_path / "fix.safetensors")
    safe = ns.load_hardened(tmp_path / "fix.safetensors", ns.InputXGradient())
    assert relative(safe(model, ns.symmetry(model, x).translate(x, 0.3), target), safe(model, x, target)) < 1e-3


def test_a_rank_one_model_is_refused():
    with pytest.raises(ns.InputError, match="rank 1"):
        ns.harden(IG, nn.Linear(6, 1), inputs(40, 6), method="canonical")


def test_smoothing_blunts_an_attack_that_goes_through_it(wide, cancer):
    x, threat = cancer.test_x[:12], ns.Threat(ns.Std(0.25))
    safe = ns.harden(IG, wide, cancer.train_x, method="smooth")
    before, after = (
        ns.attack(wide, x, each, threat, ns.Distance(), reference=cancer.train_x).score.mean() for each in (IG, safe)
    )
    assert 0 < after < before


def test_smoothing_spreads_a_column_by_its_filled_cells():
    table = pd.DataFrame(inputs(200, 3).double().numpy() * [1, 10, 100], columns=list("abc"))
    labels = table.a + table.b / 10 > (table.a + table.b / 10).median()
    table.loc[::7, "b"] = float("nan")
    model = HistGradientBoostingClassifier(max_iter=5).fit(table, labels)
    distance = ns.BlackBox(lambda _, rows, target: (rows - table.iloc[1]).fillna(0) ** 2)
    safe = ns.harden(distance, model, table, method="smooth")
    assert safe.sigma.tolist() == pytest.approx((table.std() / 2).tolist(), rel=1e-5)
    assert (safe(model, table[1:2]) > 0).all()
    assert safe(model, table[:1])[0, 1] == 0


def test_the_detector_finds_the_kernel_attack_at_its_stated_false_alarm_rate(narrow, cancer):
    x, detector = cancer.test_x, ns.detector(narrow, cancer.train_x, false_alarm=0.1)
    forged = ns.attack(narrow, x, IG, ns.Threat(0.1, bounds=(0.0, 1.0)), ns.TopK(5), scope="symmetry").inputs
    assert roc_auc_score([0] * len(x) + [1] * len(x), torch.cat([detector(x), detector(forged)])) > 0.95
    assert 0.02 < detector.flags(x).float().mean() < 0.2
    assert not ns.detector(narrow, cancer.train_x[:12]).flags(forged).any()


def test_without_a_kernel_nothing_changes_and_the_user_is_told(wide, cancer):
    with pytest.warns(UserWarning, match="no kernel"):
        safe = ns.harden(IG, wide, cancer.train_x, method="canonical")
    assert torch.equal(safe(wide, cancer.test_x), IG(wide, cancer.test_x))


def test_a_detector_refuses_rows_of_another_width():
    with pytest.raises(ns.InputError, match="must be the same kind of data"):
        ns.detector(small(6, 3, 2), inputs(90, 6))(inputs(12, 7))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("width", [3, 16], ids=["kernel", "no kernel"])
def test_a_blank_is_never_explained_as_zero(width):
    whole = pd.DataFrame(50 + 20 * inputs(200, 8).double().numpy()).add_prefix("c")
    holed, explainer = whole.assign(c0=whole.c0.where(whole.index % 5 > 0)), ns.IntegratedGradients(whole.mean())
    network = MLPClassifier((width,), max_iter=20, random_state=0)
    model = make_pipeline(SimpleImputer(), StandardScaler(), network).fit(holed, whole.c0 > 60)
    prepared, surprised = (ns.harden(explainer, model, each, method="canonical") for each in (holed, whole))
    assert relative(prepared(model, holed[:1], 1).sum(), explainer(model, holed[:1], 1).sum()) < 1e-6
    if width == 3:
        with pytest.raises(ns.InputError, match="blank in a column that had none"):
            surprised(model, holed[:1], 1)
    else:
        assert torch.equal(surprised(model, holed[:1], 1), explainer(model, holed[:1], 1))
