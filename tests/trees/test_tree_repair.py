from dataclasses import replace

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tree_models import fitted, xgb

import nullsight as ns
from nullsight.repairs.trees import Refit
from nullsight.trees import refit
from nullsight.trees.shap.values import TreeValues
from nullsight.verifier.scenario import Brief, open_scenario


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(refit, "_MOST_STEPS", 120)


@pytest.mark.parametrize("name", ["xgboost classes", "catboost categories", "forest", "histogram"])
def test_a_refit_steadies_the_values_and_keeps_the_predictions(name):
    model, data, trees = fitted(name)
    frame = data.decode(data.rows)
    with open_scenario(model, frame, Brief(["tree-shap"])) as scenario:
        target = scenario.classes(scenario.model, None, len(frame))
        question = scenario.question("tree-shap", scenario.model, scenario.x, target, len(frame))
        repaired = Refit().prepare(scenario.model, question, scenario.x)(4.0)
    signs = np.random.default_rng(0).choice([-0.25, 0.25], data.rows.shape)
    edited = data.rows + signs * [each is None and at != 3 for at, each in enumerate(data.levels)]

    def moved(ensemble):
        values = TreeValues(ensemble, np.eye(len(trees.base))[-1])
        return ((values(edited) - values(data.rows)) ** 2).sum() / (values(data.rows) ** 2).sum()

    assert type(repaired) is type(model)
    assert data.read(model).digest() == trees.digest() == replace(data.read(repaired), value=trees.value).digest()
    assert moved(data.read(repaired)) < 0.9 * moved(trees)
    respond = "predict_proba" if hasattr(model, "classes_") else "predict"
    old, new = (getattr(each, respond)(frame) for each in (model, repaired))
    assert np.corrcoef(old.ravel(), new.ravel())[0, 1] > 0.9
    if respond == "predict_proba":
        assert new.min() >= 0
        np.testing.assert_allclose(new.sum(1), 1, atol=1e-6)


def test_a_repaired_pipeline_is_a_new_pipeline_with_fewer_forgeries():
    random = np.random.default_rng(0)
    rows = np.hstack([random.random((1500, 3)) < [0.2, 0.3, 0.4], random.normal(size=(1500, 2))])
    labels = rows[:, :3].sum(1) + random.normal(size=1500) / 2 > 0.5
    model = make_pipeline(StandardScaler(), xgb(n_estimators=15, max_depth=6, learning_rate=0.6)).fit(rows, labels)
    before = model.predict_proba(rows)
    found = ns.attempt_repair(
        model, rows, "tree-shap", ns.Threat(ns.Std(0.25), keep="label", frozen=[0, 1, 2]), agreement=0.85, rows=40
    )
    assert found.after.forged < found.before.forged / 2
    assert found.model[0] is not model[0]
    assert (found.model.predict(rows) == model.predict(rows)).mean() > 0.85
    np.testing.assert_array_equal(model.predict_proba(rows), before)
