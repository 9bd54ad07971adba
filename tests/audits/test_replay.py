"""Whatever an audit accepts can be saved, and its witnesses replayed."""

import time
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn
from zoo import inputs, small

import nullsight as ns

MODEL, X = small(6, 3, 2), inputs(40, 6)
TABLE = pd.DataFrame(X, columns=["paths", *"bcdef"])
QUICK = {"explainers": ["ig"], "sweep": False, "fixes": False, "scopes": ["symmetry"], "goal": ns.Distance()}


def saved(folder, model, x, **options):
    report = ns.audit(model, x, **{"epsilon": None if "threat" in options else 0.5} | QUICK | options)
    assert report.findings[0].counts["forgeable"]
    report.save(folder)
    return ns.load_report(folder)


@pytest.mark.parametrize("features", [TABLE.columns[:2], {"b", "c"}, {"b": 0}.keys(), TABLE.columns.to_numpy()[:2]])
def test_features_in_any_collection(features, tmp_path):
    assert ns.verify(saved(tmp_path, MODEL, TABLE, goal=ns.Promote(features)), MODEL)


def test_one_hot_groups_as_ranges(tmp_path):
    x = torch.cat([torch.eye(2)[torch.arange(40) % 2], X[:, 2:]], 1)
    assert saved(tmp_path, MODEL, x, threat=ns.Threat(0.5, one_hot=[range(2)])).threat.one_hot == [[0, 1]]


def test_a_saved_threat_without_steps_allows_fractions_in_whole_columns(tmp_path):
    table = TABLE.assign(b=(9 * TABLE.b).astype(int), c=TABLE.c > 0.5)
    report = saved(tmp_path, MODEL, table.astype(float), threat=ns.Threat(0.5, step=0))
    report = replace(report, threat=replace(report.threat, step=None))
    assert report.findings[0].witnesses.inputs[:, 1:3].frac().any()
    assert ns.verify(report, MODEL, inputs=table)


def test_labels_of_several_levels_that_were_saved_as_text(tmp_path):
    table = TABLE.set_axis(pd.MultiIndex.from_product([["x", "y"], range(20)]))
    report = saved(tmp_path, MODEL, table)
    subject = report.subject | {"row_labels": {str(row): str(label) for row, label in enumerate(table.index)}}
    assert not ns.verify(replace(report, subject=subject), MODEL, inputs=table)
    del subject["label_kinds"]
    assert ns.verify(replace(report, subject=subject), MODEL, inputs=table)


def test_a_frozen_channel_of_a_signal(tmp_path):
    model = ns.adapt(nn.Sequential(nn.Flatten(), small(12, 3, 2)), feature_names="abc")
    assert ns.verify(saved(tmp_path, model, inputs(20, 4, 3), threat=ns.Threat(0.5, frozen=["a"])), model)


def test_a_stated_task_is_remembered(tmp_path):
    model = nn.Sequential(small(6, 3, 1), nn.Sigmoid())
    result = ns.verify(saved(tmp_path, ns.adapt(model, task="regression"), 3 * X), model)
    assert result
    assert result.same_model
    assert not ns.verify(tmp_path, nn.Sequential(small(6, 3, 1, seed=1), nn.Sigmoid())).same_model


class Own(ns.Distance):
    pass


def test_a_goal_of_your_own_is_passed_in(tmp_path):
    report = saved(tmp_path, MODEL, X, goal=Own())
    with pytest.raises(ns.InputError, match="goal="):
        ns.verify(report, MODEL)
    assert ns.verify(report, MODEL, goal=Own())
    assert not ns.verify(report, MODEL, goal=Own(100.0))


def test_an_audit_is_not_resumed_with_another_goal_of_your_own(tmp_path):
    ns.audit(MODEL, X, **QUICK | {"goal": Own(0.01)}, checkpoint=tmp_path)
    with pytest.raises(ns.InputError, match="Cannot resume"):
        ns.audit(MODEL, X, **QUICK | {"goal": Own(100.0)}, checkpoint=tmp_path, resume=True)


def test_a_background_given_as_a_list_is_kept_with_the_witnesses(tmp_path):
    report = saved(tmp_path, MODEL, X, explainers=[ns.GradientSHAP(X[:3].tolist())])
    assert ns.verify(report, MODEL)
    assert f"{float(X[1, 2]):.8f}"[:-1] not in (tmp_path / "report.json").read_text("utf-8")


@pytest.mark.parametrize("method", [ns.Dombrowski, ns.Ghorbani])
def test_a_published_attack_stops_when_time_is_up(method, monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(time, "time", lambda: next(ticks))
    result = ns.attack(
        small(6, 20, 2), X[:2], ns.Gradient(), ns.Threat(1e-3), method=method(steps=10**6), time_budget=3
    )
    assert all("time" in reason for reason in result.reasons)
