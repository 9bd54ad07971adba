import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from playwright.sync_api import sync_playwright
from zoo import inputs, small

import nullsight as ns
from nullsight.reports.cards.registry import plainest

NAMES = ["<script>alert(1)</script>", "=1+1", "$\\frac{", "[bold]x", "é", "f"]
MODEL = small(6, 3, 2)
SAVED = Path(__file__).parent.parent / "saved"


def audit(**options):
    explainers = [ns.IntegratedGradients(), ns.KernelSHAP(inputs(4, 6, seed=3))]
    threat = ns.Threat(torch.full((6,), 0.4), bounds=(0.0, float("inf")), frozen=["f"])
    table = pd.DataFrame(inputs(12, 6), columns=NAMES)
    return ns.audit(MODEL, table, **{"explainers": explainers, "threat": threat, "goal": ns.Distance()} | options)


@pytest.fixture(scope="module")
def report():
    return audit()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_report_comes_back_whole(report, tmp_path):
    report.save(tmp_path / "a")
    loaded = ns.load_report(tmp_path / "a")
    assert (loaded.findings, loaded.threat) == (report.findings, report.threat)
    assert torch.equal(loaded.findings[0].witnesses.inputs, report.findings[0].witnesses.inputs)
    loaded.save(tmp_path / "b")
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.slow
def test_the_same_seed_gives_the_same_files(report, tmp_path):
    report.save(tmp_path / "a")
    audit().save(tmp_path / "b")
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize("folder", sorted(SAVED.glob("attributions-*")), ids=lambda path: path.name)
def test_reports_of_every_format_version_still_open(folder):
    loaded, stored = ns.load_report(folder), json.loads((folder / "report.json").read_text("utf-8"))
    assert [each.verdict for each in loaded.findings] == [each["verdict"] for each in stored["findings"]]
    assert "The plainest forgeries" in loaded.html()
    assert [each.counts for each in loaded.findings] == [each["counts"] for each in stored["findings"]]
    assert all(("earlier release" in shown) == (stored["version"] < 4) for shown in (loaded.html(), repr(loaded)))
    assert ns.verify(folder, MODEL)


def test_a_saved_report_of_trees_still_knows_its_model():
    assert ns.verify(SAVED / "trees-3", ns.load_model(SAVED / "trees-3" / "model.json")).same_model


def test_without_witnesses_no_record_is_saved(report, tmp_path):
    value = plainest(report, report.worst_first[0], 1)[0].fields[0].before
    report.save(tmp_path)
    assert value in (tmp_path / "report.html").read_text("utf-8")
    report.save(tmp_path, witnesses=False)
    assert set(files(tmp_path)) == {"report.json", "report.html"}
    assert not any(value.encode() in content for content in files(tmp_path).values())
    result = ns.verify(tmp_path, MODEL)
    assert result
    assert any("witnesses were not saved" in line for line in result.unchecked)


def test_a_full_disk_leaves_the_old_report(report, tmp_path, monkeypatch):
    report.save(tmp_path, witnesses=False)
    before, calls = files(tmp_path), []

    def fail_late(_):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_late)
    with pytest.raises(ns.InputError, match="No space"):
        report.save(tmp_path)
    assert files(tmp_path) == before


def test_damaged_and_newer_reports_are_named(report, tmp_path):
    with pytest.raises(ns.InputError, match="no report"):
        ns.load_report(tmp_path)
    report.save(tmp_path)
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(ns.InputError, match="damaged"):
        ns.load_report(tmp_path)
    (tmp_path / "report.json").write_text('{"format": "nullsight", "version": 99}')
    with pytest.raises(ns.InputError, match="Upgrade"):
        ns.load_report(tmp_path)


def test_a_replay_fails_on_another_model(report):
    assert ns.verify(report, MODEL).same_model
    assert ns.verify(report, MODEL)
    assert not ns.verify(report, small(6, 3, 2, seed=1))


def test_the_users_own_explainer_must_be_passed_to_a_replay():
    own = ns.BlackBox(ns.InputXGradient())
    report = audit(explainers=[own], sweep=False, fixes=False)
    assert "cannot be rebuilt" in ns.verify(report, MODEL).findings[0].problem
    assert ns.verify(report, MODEL, explainers=[own])


def test_the_gate(report):
    with pytest.raises(AssertionError, match="above the limit"):
        report.assert_below(0.05)
    assert report.failures(1.0) == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_in_a_browser(report, tmp_path):
    address, seen = report.save(tmp_path).as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("request", lambda request: request.url.startswith("data:") or seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(address)
        assert "can be forged" in page.inner_text("h1")
        assert page.locator("#findings tr").count() == 1 + len(report.findings)
        assert NAMES[0] in page.inner_text(".case")
        assert page.locator("script").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert seen == [address]
        page.set_content(report._repr_html_())
        assert "can be forged" in page.inner_text("h3")
