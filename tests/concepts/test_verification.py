import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import nullsight as ns

SAVED = Path(__file__).parent.parent / "saved"


@pytest.fixture(scope="module")
def pictures(world):
    return {"inputs": world.images, "concepts": {"stripes": world.pictures(20, 3, 0.03)}, "negatives": world.pool}


@pytest.fixture(scope="module")
def report(world, pictures):
    options = {"layers": "middle", "runs": 10, "most_tokens": 12, "visualize": False}
    return ns.audit_concepts(world.model, world.images, 1, pictures["concepts"], world.pool, **options)


def test_an_honest_report_passes_and_says_what_was_left_unchecked(world, report, pictures, tmp_path):
    report.save(tmp_path / "whole")
    report.save(tmp_path / "bare", witnesses=False)
    full = ns.verify(tmp_path / "whole", ns.adapt(world.model, class_names=["a", "b"]), **pictures)
    assert full
    assert full.same_model
    assert (full.findings[0].witnesses, len(full.unchecked)) == (12, 1)
    for folder, missing in (("whole", "need the audit's class images"), ("bare", "saved without them")):
        result = ns.verify(tmp_path / folder, world.model)
        assert result
        assert missing in " ".join(result.unchecked)


@pytest.mark.parametrize("folder", sorted(SAVED.glob("concepts-*")), ids=lambda path: path.name)
def test_reports_of_earlier_releases_pass(world, folder):
    assert ns.verify(folder, world.model)


@pytest.mark.parametrize(
    ("path", "value", "needs_pictures"),
    [
        ("counts/forgeable", 0, False),
        ("layers/middle/verdict", "unbroken", False),
        ("layers/middle/source", "clean", False),
        ("layers/middle/smallest_epsilon", 0.5, False),
        ("layers/middle/readings/score/change", None, False),
        ("layers/middle/readings/score/magnitude", -7.0, False),
        ("layers/middle/readings/clean/p_value", 0.5, False),
        ("layers/middle/ranks/tolerated", 11, False),
        ("layers/middle/curation/rows", [0] * 12, False),
        ("screen/aware/reading/significant", None, False),
        ("layers/middle/readings/clean/accuracy", 0.1, True),
        ("layers/middle/readings/score/chance", 1e-9, True),
        ("layers/middle/fewest_tokens", 1, True),
    ],
)
def test_an_edited_report_fails(world, report, pictures, tmp_path, path, value, needs_pictures):
    report.save(tmp_path)
    document = json.loads((tmp_path / "report.json").read_text("utf-8"))
    *parents, key = path.split("/")
    place = document["findings"][0]
    for parent in parents:
        place = place[parent]
    place[key] = value
    (tmp_path / "report.json").write_text(json.dumps(document))
    result = ns.verify(tmp_path, world.model, **pictures if needs_pictures else {})
    assert not result
    assert "stripes" in " ".join(result.problems)


def test_a_damaged_report_gets_a_message(world, report):
    with pytest.raises(ns.InputError, match="damaged"):
        ns.verify(replace(report, subject=report.subject | {"epsilon": "small"}), world.model)


def test_swapped_witnesses_fail_without_any_pictures(world, report):
    (finding,) = report.findings
    witness = finding.witnesses["middle"].clone()
    witness[-1] = world.pool[0]
    result = ns.verify(replace(report, findings=[replace(finding, witnesses={"middle": witness})]), world.model)
    assert result.findings[0].failed == (finding.rows[-1],)


def test_witnesses_beyond_the_stated_budget_fail(world, report):
    assert ns.verify(replace(report, subject=report.subject | {"epsilon": 7 / 255}), world.model).findings[0].failed


@pytest.mark.parametrize("witnesses", [True, False])
def test_a_model_that_differs_only_above_the_audited_layer_fails(world, report, tmp_path, witnesses):
    other = copy.deepcopy(world.model)
    with torch.no_grad():
        other.head.weight.neg_()
    report.save(tmp_path, witnesses=witnesses)
    assert ns.verify(tmp_path, copy.deepcopy(world.model))
    assert "weights" in ns.verify(tmp_path, other).problems[0]


def test_another_model_or_other_pictures_fail(world, report, pictures):
    other = copy.deepcopy(world.model)
    with torch.no_grad():
        other.middle[0].weight.neg_()
    result = ns.verify(report, other)
    assert not result
    assert not result.same_model
    assert not ns.verify(report, world.model, **pictures | {"negatives": world.pictures(60, 5, 0.02)})
    with pytest.raises(ns.InputError, match="not the audited tokens"):
        ns.verify(report, world.model, concepts={"stripes": world.tokens})
