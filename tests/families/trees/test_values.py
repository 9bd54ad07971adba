from dataclasses import replace
from itertools import product
from math import comb

import catboost
import numpy as np
import pytest
import shap
import xgboost
from tree_models import MODELS, fitted, library_shap, xgb

import nullsight as ns
from nullsight.families.trees.shap.values import TreeValues
from nullsight.families.trees.walking import raw_outputs


def library_values(name, model, table):
    """[rows, outputs, columns], from the library itself, or from shap for scikit-learn."""
    if name.startswith("xgboost"):
        matrix = xgboost.DMatrix(table, missing=model.missing, enable_categorical=True)
        found = model.get_booster().predict(matrix, pred_contribs=True)
    elif name.startswith("lightgbm"):
        found = model.predict(table, pred_contrib=True)
    elif name.startswith("catboost"):
        pool = catboost.Pool(table, cat_features=model.get_cat_feature_indices())
        found = model.get_feature_importance(pool, type="ShapValues")
    else:
        return np.atleast_3d(shap.TreeExplainer(model).shap_values(table, check_additivity=False)).transpose(0, 2, 1)
    return np.reshape(found, (len(table), -1, 6))[:, :, :-1]


def all_values(trees, rows, **options):
    return np.stack([TreeValues(trees, weights, **options)(rows) for weights in np.eye(len(trees.base))], axis=1)


def enumerated(worth, count):
    """Shapley values, from the worth of each coalition."""
    worths = {members: worth(np.array(members)) for members in product([False, True], repeat=count)}
    return np.array(
        [
            sum(
                (worths[(*members[:at], True, *members[at + 1 :])] - value) / (count * comb(count - 1, sum(members)))
                for members, value in worths.items()
                if not members[at]
            )
            for at in range(count)
        ]
    )


# shap misreads the categories of histogram boosting, and has no values for multi-class gradient boosting.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("histogram categories", "boosting classes")])
def test_values_equal_the_librarys_own_on_thresholds(name):
    model, data, trees = fitted(name)
    rows = data.on_edges(trees)
    np.testing.assert_allclose(all_values(trees, rows), library_values(name, model, data.decode(rows)), atol=1e-5)


@pytest.mark.parametrize("name", ["xgboost missing", "catboost categories", "forest", "histogram categories"])
def test_interventional_values_equal_those_of_every_mixture(name):
    _, data, trees = fitted(name)
    rows, background = data.on_edges(trees), data.rows[100:130]
    found = all_values(trees, rows, background=background)
    for row, values in zip(rows[::20], found[::20], strict=True):
        expected = enumerated(
            lambda members, row=row: raw_outputs(trees, np.where(members, row, background)).mean(0), 5
        )
        np.testing.assert_allclose(values, expected.T, atol=1e-10)


def test_values_do_not_depend_on_the_batch_or_the_threads():
    _, data, trees = fitted("lightgbm zero")
    for values in TreeValues(trees), TreeValues(trees, background=data.rows[:20]):
        whole = values(data.rows)
        np.testing.assert_allclose(values(data.rows, threads=3), whole, atol=1e-14)
        np.testing.assert_allclose(values(data.rows[7:9]), whole[7:9], atol=1e-14)
        assert values(data.rows[:0]).shape == (0, 5)


@pytest.mark.parametrize("part", ["value", "cover", "cut", "base", "stated_base"])
def test_the_digest_covers_the_trees(part):
    model, data, trees = fitted("lightgbm" if part == "base" else "xgboost")
    changed = getattr(trees, part).copy()
    changed[-1] += 1
    assert data.read(model).digest() == trees.digest() != replace(trees, **{part: changed}).digest()


@pytest.mark.parametrize("name", ["lightgbm categories", "catboost", "forest"])
def test_leaf_gradients_are_the_transpose_of_the_values(name):
    _, data, trees = fitted(name)
    weights, vjp = np.eye(len(trees.base))[-1], np.random.default_rng(0).normal(size=data.rows.shape)
    values = TreeValues(trees, weights)
    through_leaves = values.leaf_gradients(data.rows, vjp) @ trees.leaf_values(weights)
    assert through_leaves == pytest.approx((values(data.rows) * vjp).sum(), rel=1e-9)


def test_single_rows_of_an_adapted_model_follow_a_change_made_in_place():
    table, labels = ns.make_loans(300)
    model = xgb(enable_categorical=True).fit(table, labels)
    adapted, rows = ns.adapt(model), [table[at : at + 1] for at in (0, 1, int(table.years_employed.isna().argmax()))]
    for _ in range(2):
        for row in rows:
            np.testing.assert_allclose(ns.TreeSHAP()(adapted, row), library_shap(model, row), atol=1e-5)
        model.fit(table, 1 - labels)
