"""Detectors for models without gradients, and saved detectors."""

import numpy as np
import pandas as pd
import pytest
import torch
from sentences import TEXTS, bag_of_words, bert
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn
from zoo import attention, graph, inputs, made, small

import nullsight as ns


def applicants(count, seed):
    """Income follows age closely, and is sometimes blank."""
    random = np.random.default_rng(seed)
    age = random.normal(40, 10, count)
    income = np.where(random.random(count) < 0.02, np.nan, 1000 * age + random.normal(0, 1000, count))
    return pd.DataFrame({"age": age, "income": income, "home": pd.Categorical(random.choice(["own", "rent"], count))})


def trees():
    table = applicants(900, 0)
    return HistGradientBoostingClassifier(max_iter=5).fit(table, table.age > 40), table


def strided(channels=4):
    return made(
        lambda: nn.Sequential(nn.Conv2d(3, channels, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(1024 * channels, 3))
    )


@pytest.mark.parametrize("as_function", [False, True])
def test_a_model_without_gradients_keeps_the_false_alarm_rate_and_notices_edits(as_function):
    (model, reference), fresh = trees(), applicants(2000, 1)
    detector = ns.detector(model.predict_proba if as_function else model, reference, false_alarm=0.1)
    assert 0.05 < detector.flags(fresh).float().mean() < 0.15
    assert detector.flags(fresh.dropna().assign(income=lambda table: table.income + 10_000)).float().mean() > 0.95
    assert not detector.flags(fresh[:1].assign(age=40.0, income=np.nan)).any()


SUBJECTS = {
    "trees": trees,
    "kernel": lambda: (small(8, 3, 2), inputs(90, 8)),
    "no kernel": lambda: (small(4, 9, 2), inputs(12, 4)),
    "patches": lambda: (attention(), inputs(6, 3, 64, 64)),
    "overlapping": lambda: (strided(), inputs(6, 3, 64, 64)),
    "transformer": lambda: (bert(), [*TEXTS[:30], "a GR\u200bEAT film"]),
    "vectoriser": lambda: (bag_of_words(), [*TEXTS[:30], "a great\u2800film"]),
}


@pytest.mark.parametrize("kind", SUBJECTS)
@pytest.mark.sampled
def test_a_saved_detector_gives_the_same_scores(kind, tmp_path):
    model, rows = SUBJECTS[kind]()
    fitted = ns.detector(model, rows)
    fitted.save(tmp_path / "detector")
    loaded = ns.load_detector(tmp_path / "detector", model)
    assert fitted(rows).max() > 0
    torch.testing.assert_close(loaded(rows), fitted(rows))
    assert (loaded.threshold, loaded.false_alarm) == (fitted.threshold, 0.05)


def test_a_saved_detector_takes_a_lone_graph(tmp_path):
    model, x = graph("GCNConv", 400, 60)
    fitted = ns.detector(model, x)
    fitted.save(tmp_path / "detector")
    torch.testing.assert_close(ns.load_detector(tmp_path / "detector", model)(x), fitted(x))


def test_the_wrong_file_or_model_is_named(tmp_path):
    ns.harden("ig", small(8, 3, 2), inputs(20, 8), method="smooth").save(tmp_path / "fix")
    with pytest.raises(ns.InputError, match="not written by a detector"):
        ns.load_detector(tmp_path / "fix", small(8, 3, 2))
    with pytest.raises(ns.InputError, match="Could not read"):
        ns.load_detector(tmp_path / "missing", small(8, 3, 2))
    ns.detector(strided(), inputs(6, 3, 64, 64)).save(tmp_path / "detector")
    with pytest.raises(ns.InputError, match="another model"):
        ns.load_detector(tmp_path / "detector", strided(channels=5))
