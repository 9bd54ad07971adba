from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from catboost import Pool
from enumerated import whole_table
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tree_models import cat, fitted, lgb, library_shap, xgb

import nullsight as ns
from nullsight.defences.repair.method import Aim
from nullsight.families.trees import refit
from nullsight.families.trees.readers import xgboost as xgboost_reader
from nullsight.families.trees.repair import Refit
from nullsight.families.trees.shap.values import TreeValues
from nullsight.request import AuditRequest, resolve_audit


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(refit, "_MOST_STEPS", 120)


def refitted(model, frame, strength):
    with resolve_audit(model, frame, AuditRequest(["tree-shap"])) as setup:
        target = setup.classes(setup.model, None, len(frame))
        spec = setup.spec("tree-shap", setup.model, setup.x, target, len(frame))
        return Refit().prepare(setup.model, spec, setup.x, Aim({}, broad=True))(4 * strength)


@pytest.mark.parametrize("name", ["xgboost classes", "catboost categories", "forest", "histogram"])
def test_a_refit_steadies_the_values_and_keeps_the_predictions(name):
    model, data, trees = fitted(name)
    frame = data.decode(data.rows)
    repaired = refitted(model, frame, 4.0)
    signs = np.random.default_rng(0).choice([-0.25, 0.25], data.rows.shape)
    edited = data.rows + signs * [each is None and at != 3 for at, each in enumerate(data.levels)]

    def moved(ensemble):
        values = TreeValues(ensemble, np.eye(len(trees.base))[-1])
        return ((values(edited) - values(data.rows)) ** 2).sum() / (values(data.rows) ** 2).sum()

    assert type(repaired) is type(model)
    assert data.read(model).digest() == trees.digest() == replace(data.read(repaired), value=trees.value).digest()
    assert moved(data.read(repaired)) < 0.95 * moved(trees)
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


def loans(count=800):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(count, 4)), columns=["größe", "âge", "debt", "rent"])
    size, age, debt, rent = frame.to_numpy().T
    frame["zone"] = pd.Categorical.from_codes(random.integers(4, size=count), ["Süd", "east", "north", "west"])
    score = size - age + np.sin(3 * size) + debt * rent + frame.zone.cat.codes % 2 + random.logistic(size=count) / 2
    frame.loc[random.random(count) < 0.1, "debt"] = np.nan
    return frame, (score > 0) * 1


SIGNS = [1, -1, 0, 0, 0]
MONOTONE = {
    "xgboost": lambda: xgb(n_estimators=20, enable_categorical=True, monotone_constraints=tuple(SIGNS)),
    "xgboost file": lambda: xgb(n_estimators=20, enable_categorical=True, monotone_constraints=tuple(SIGNS)),
    "lightgbm": lambda: lgb(n_estimators=20, monotone_constraints=SIGNS, monotone_constraints_method="intermediate"),
    "lightgbm advanced": lambda: lgb(
        n_estimators=30, num_leaves=31, monotone_constraints=SIGNS, monotone_constraints_method="advanced"
    ),
    "catboost": lambda: cat(iterations=20, monotone_constraints=SIGNS, cat_features=["zone"], max_ctr_complexity=1),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=10, monotonic_cst=SIGNS),
    "forest": lambda: RandomForestClassifier(5, max_depth=6, monotonic_cst=SIGNS[:4], random_state=0),
}


@pytest.mark.parametrize("name", MONOTONE)
def test_a_refit_keeps_monotone_constraints(name, tmp_path):
    frame, labels = loans()
    frame = frame.drop(columns="zone").fillna(0) if name == "forest" else frame
    model = MONOTONE[name]().fit(frame, labels)
    if name == "xgboost file":
        model.save_model(tmp_path / "m.json")
        model = ns.load_model(tmp_path / "m.json").original
    # CatBoost must also stay monotone for the category that the repair did not see.
    repaired = refitted(model, frame[frame.zone != "east"] if name == "catboost" else frame, 20.0)
    assert abs(repaired.predict_proba(frame) - model.predict_proba(frame)).max() > 0.05
    for column, sign in ("größe", 1), ("âge", -1):
        risks = [repaired.predict_proba(frame.assign(**{column: value}))[:, 1] for value in np.linspace(-3, 3, 60)]
        assert (sign * np.diff(risks, axis=0)).min() > -1e-7


def test_a_refitted_forest_stays_within_its_targets():
    frame, labels = loans()
    frame = frame.drop(columns="zone")
    model = RandomForestRegressor(5, max_depth=6, random_state=0).fit(frame, labels)
    shares = refitted(model, frame, 0.4).predict(frame)
    assert abs(shares - model.predict(frame)).max() > 0.01
    assert 0 <= shares.min() <= shares.max() <= 1 + 1e-12


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
@pytest.mark.sampled
def test_a_refit_keeps_its_names_and_has_the_shap_values_that_were_judged(name, tmp_path):
    frame, labels = loans()
    deep = cat(iterations=20, depth=7, cat_features=["zone"], max_ctr_complexity=1)
    model = {"xgboost": xgb(enable_categorical=True), "lightgbm": lgb(), "catboost": deep}[name].fit(frame, labels)
    repaired = refitted(model, frame, 4.0)
    getattr(repaired, "booster_", repaired).save_model(path := str(tmp_path / "m.json"))
    assert ns.load_model(path).feature_names == tuple(frame)
    judged = ns.TreeSHAP()(ns.load_model(path), frame)
    for count in 3, len(frame):
        np.testing.assert_allclose(judged[:count], library_shap(repaired, frame[:count]), atol=1e-5)


def test_a_refit_leaves_catboosts_values_for_several_classes_independent_of_the_batch():
    frame, labels = loans()
    frame = frame.drop(columns="zone")
    repaired = refitted(cat(depth=7).fit(frame, labels + (frame.rent > 0.5)), frame, 4.0)
    few, many = (repaired.get_feature_importance(Pool(rows), type="ShapValues") for rows in (frame[:3], frame))
    np.testing.assert_allclose(few, many[:3], atol=1e-9)


def test_a_refit_that_is_not_saved_as_it_was_fitted_is_not_returned(monkeypatch):
    frame, labels = loans()
    monkeypatch.setattr(xgboost_reader, "with_leaves", lambda model, values: model)
    with pytest.raises(ns.InputError, match="saved and loaded"):
        ns.repair(xgb(enable_categorical=True).fit(frame, labels), frame, "tree-shap")


@pytest.mark.slow
def test_a_repair_removes_the_faults_and_accounts_for_what_it_changed(monkeypatch):
    table, labels = whole_table(1, 3000)
    # The other tests' few steps would not get there.
    monkeypatch.undo()
    model, goal = xgb(n_estimators=30).fit(table, labels), ns.ReasonCodes(2)
    repair = ns.attempt_repair(model, table, "tree-shap", ns.Threat(1), goal=goal, labels=labels, rows=80)
    fresh, truth = whole_table(2)
    rows = fresh[(model.predict(fresh) == 1) & (repair.model.predict(fresh) == 1)][:80]
    before, after = (
        ns.attack(own, rows, "tree-shap", ns.Threat(1), goal).kinds.count("spill-over") for own in (model, repair.model)
    )
    assert after < 0.6 * before
    assert repair.model.score(fresh, truth) > model.score(fresh, truth) - 0.01
    assert sum(repair.newly) == round(repair.changed * repair.rows)
    assert sum(repair.before.kinds.values()) == repair.before.forged
    assert all(line in str(repair) for line in ("spill-over", "Honest letters changed", "newly class 1", "Calibration"))
    stumps = xgb(n_estimators=30, max_depth=1, monotone_constraints=(1,) * 6).fit(table, labels)
    assert (
        "no fault to repair" in ns.attempt_repair(stumps, table, "tree-shap", ns.Threat(1), goal=goal, rows=40).refusal
    )


def test_a_repair_can_be_given_directions_that_the_original_lacked():
    table, labels = whole_table(1)
    table["b"] = 11 - table.b
    model = xgb(n_estimators=30).fit(table, labels)
    repaired = ns.attempt_repair(model, table, "tree-shap", monotone={"a": 1, "b": -1}, agreement=0.9, rows=10).model

    def breaks(own):
        moved = [
            own.predict_proba(rows)[:, 1] for rows in (table, table.assign(a=table.a + 1), table.assign(b=table.b - 1))
        ]
        return int((np.array(moved[1:]) < moved[0] - 1e-6).sum())

    assert breaks(repaired) == 0 < breaks(model)
    with pytest.raises(ns.InputError, match="expected 1 or -1"):
        ns.attempt_repair(model, table, "tree-shap", monotone={"a": 2})
