"""The manual's examples run, and show what it says that they show. `make docs` checks its links."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import xgboost
from sentences import SENTENCES, bert
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn
from zoo import Custom, convnet, graph, inputs, made, small

import nullsight as ns
from nullsight import registry
from nullsight.cli.main import main
from nullsight.families.networks import repair as networks

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = {page.stem: page for page in [README, *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)


def run(page, **given):
    """The names that the page's examples leave, given what it assumes that its reader has."""
    names = {"ns": ns, "__name__": __name__, **given}
    for block in blocks(page, "python"):
        exec(block, names)
    return SimpleNamespace(**names)


def assert_prints_as_shown(page, capsys):
    """The words must match. The figures may move with XGBoost's version, so each test bounds those that matter."""

    def words(text):
        return re.sub(r" *[\d.]+", " 0", text)

    printed = words("".join(capsys.readouterr()))
    for block in blocks(page, "text"):
        assert words(block) in printed


def finding(report, scope="any"):
    return next(each for each in report.findings if each.scope == scope)


def people():
    values = (inputs(40, 4).double() * torch.tensor([60, 9000, 900, 30])).round()
    return pd.DataFrame(values, columns=["age", "income", "debt", "years"])


def test_readme(capsys):
    report = run("README").report
    assert finding(report).forged_share > 0.8
    assert finding(report).kinds["spill-over"] > 10
    assert_prints_as_shown("README", capsys)


def test_tutorial(capsys):
    page, faults = run("tutorial"), ["spill-over", "wrong-way"]
    assert page.report.failures(0.05, kinds=faults)
    assert type(page.repaired) is xgboost.XGBClassifier
    ours, stumps = (line for _, line in page.comparison.frame().iterrows())
    assert stumps["spill-over"] == 0 < ours["spill-over"]
    assert stumps["AUC"] >= ours["AUC"]
    assert page.letter[0] == ("late_payments", True)
    assert_prints_as_shown("tutorial", capsys)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scorecards():
    page = run("scorecards")
    assert finding(page.report).counts["unbroken"] == finding(page.report).kinds["spill-over"] == 0
    assert page.lost.shape == page.table.shape


def test_auditors():
    table, defaulted = ns.make_loans(400)
    model = HistGradientBoostingClassifier(max_iter=10, max_depth=2).fit(table, defaulted)
    claimed = ns.TreeSHAP()(model, table).numpy() * (table.columns != "late_payments")
    page = run("auditors", model=model, population=table, scores=model.decision_function(table), claimed=claimed)
    assert page.check.understated == []
    assert page.files.understated == ["late_payments"]


def test_verdicts():
    table, defaulted = ns.make_loans(300)
    model = HistGradientBoostingClassifier(max_iter=30, max_depth=3).fit(table, defaulted)
    page = run("verdicts", model=model, table=table[:100])
    witnesses, age = finding(page.report).witnesses, list(table).index("card_use")
    assert len(witnesses)
    assert witnesses.inputs[:, age].equal(witnesses.clean_inputs[:, age])
    assert page.result.frame().compare(table[:10]).notna().sum(axis=1).max() in (2, 4)


@pytest.mark.filterwarnings("ignore:Input Tensor")
def test_how_to():
    network = Custom(lambda m, x: m.inner(x / m.scale), inner=small(4, 8, 2), scale=torch.tensor([60.0, 9000, 900, 30]))
    images = (inputs(2, 3, 12, 12) * 255).round() / 255
    page = run(
        "how-to",
        network=network,
        retrained=ns.adapt(network, task="classification"),
        table=people(),
        cnn=convnet(8),
        images=images,
    )
    assert finding(page.hidden).counts["forgeable"]
    assert 0 < (page.result.inputs - images).abs().max() < 8.01 / 255
    assert "in-house" in [each.explainer for each in page.own.findings]
    assert finding(page.spread).total == 10
    assert page.comparison.test("challenger", than="champion").difference == 0


def test_how_to_commands(monkeypatch):
    table, defaulted = ns.make_loans(300)
    xgboost.XGBClassifier(n_estimators=10, max_depth=2, enable_categorical=True).fit(table, defaulted).save_model(
        "model.json"
    )
    for name in ("applicants.csv", "training.csv"):
        table.assign(defaulted=defaulted).to_csv(name, index=False)
    Path("audit.toml").write_text(blocks("how-to", "toml")[0])
    statuses = []
    for command in "".join(blocks("how-to", "sh") + blocks("auditors", "sh")).replace("\\\n", " ").splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit) as stopped:
            main()
        statuses.append(stopped.value.code)
    assert statuses == [0, 0, 0, 0]
    assert len(finding(ns.load_report("report")).witnesses)
    assert finding(ns.load_report("gate")).witnesses is None


@pytest.mark.slow
def test_architecture(monkeypatch):
    page = run("architecture")
    monkeypatch.setitem(sys.modules, "nullsight.families.points.family", page)
    monkeypatch.setattr(registry, "FAMILIES", {"points": lambda subject: True} | registry.FAMILIES)
    card, table = {"debt": 0.01, "age": -0.1}, people()
    assert ns.Gradient()(card, table)[0].tolist() == pytest.approx([0.01, -0.1])
    assert page.SquaredGradient()(card, table)[0].tolist() == pytest.approx([1e-4, 0.01])
    assert finding(ns.audit(card, table, explainers="ig", sweep=False, fixes=False)).counts["forgeable"]

    result = ns.attack(card, table, "ig", ns.Threat(ns.Std(0.5), keep="label"), method=page.Corners())
    assert result.forged.any()
    assert {result.sources[row] for row in result.forged.nonzero()} == {"corners"}


def test_trees():
    page = run("trees")
    assert set(page.report.frame()["verdict"]) == {"forgeable", "restated", "certified"}
    margins = torch.from_numpy(page.model.decision_function(page.frame))
    assert torch.allclose(page.values.sum(1).double(), margins - margins[:200].mean(), atol=1e-4)


def test_text():
    page = run("text", model=bert(), sentences=SENTENCES[1:3])
    assert page.flagged[page.result.forged].tolist() in ([True], [True, True])
    assert page.weights.allclose(page.result.clean, atol=1e-5)


def test_graphs():
    from torch_geometric.data import Data
    from torch_geometric.nn import GCN

    closed, features = graph("GCNConv", 400, 40)
    page = run("graphs", gnn=made(lambda: GCN(40, 16, 2, 3)), data=Data(x=features, edge_index=closed.edges))
    assert page.report.subject["things"] == "nodes"
    assert 0 < (page.result.inputs - features).abs().max() < 0.1001


@pytest.mark.slow
def test_defences(narrow, cancer, monkeypatch):
    # A full repair trains four copies, for five times as long each.
    monkeypatch.setattr(networks, "_STEPS", 80)
    monkeypatch.setattr(networks.Distillation, "strengths", (4.0,))
    model, x = ns.adapt(narrow, task="classification"), cancer.test_x[:2]
    page = run("defences", model=model, x=x, reference=cancer.train_x[:200])
    assert (page.repaired(cancer.test_x).argmax(1) == narrow(cancer.test_x).argmax(1)).double().mean() > 0.9
    assert not page.undecided.all()
    assert (page.certificate.lower <= page.certificate.upper).all()
    assert 0 < (page.reasons != 0).sum(1).max() <= 4
    assert torch.allclose(page.served(model, x), page.safe(model, x), atol=1e-4)


def test_report_format():
    table, defaulted = ns.make_loans(300)
    model = HistGradientBoostingClassifier(max_iter=10, max_depth=2).fit(table, defaulted)
    report = ns.audit(model, table[:40], switches=1, sweep=False, fixes=False)
    forged = report.frame().query("verdict == 'forgeable'")["row"].iloc[0]
    report = ns.audit(model, table[:40].rename(index={forged: "A-1042"}), switches=1, sweep=False, fixes=False)
    assert run("report-format", report=report).report.frame().equals(report.frame())


def concept_parts():
    """A small stand-in for an ImageNet model, which calls dark images zebras and bright ones honeycombs."""

    def forward(m, x):
        features = m.layer4(m.layer3(m.layer2(m.layer1(x)))).mean((2, 3))
        dark = 100 * (0.5 - x.mean((1, 2, 3)))[:, None]
        return m.head(features) + dark * m.sides

    def build():
        stages = {f"layer{i + 1}": nn.Sequential(nn.Conv2d(c, 6, 3, 1, 1), nn.ReLU()) for i, c in enumerate((3, 6))}
        stages |= {"layer3": nn.Conv2d(6, 8, 3, 2, 1), "layer4": nn.Conv2d(8, 101, 1)}
        return Custom(forward, **stages, head=nn.Linear(101, 600), sides=torch.eye(600)[340] - torch.eye(600)[599])

    names = ("tokens", "striped", "dotted", "others", "trusted", "images", "zebras", "honeycombs")
    parts = {name: inputs(20, 3, 16, 16, seed=seed) / 2 + (name == "honeycombs") / 2 for seed, name in enumerate(names)}
    return parts | {"model": made(build), "pool": inputs(60, 3, 16, 16, seed=9)}


@pytest.mark.slow
def test_concepts():
    page = run("concepts", **concept_parts())
    assert page.check
    assert 0 < (page.pushed - page.tokens).abs().max() < 8.01 / 255
    assert len(set(page.chosen.tolist())) == 10
    assert len(page.pictures) == 2


def test_every_page_with_examples_has_a_test():
    tests = {f"test_{page.lower().replace('-', '_')}" for page in PAGES if blocks(page, "python")}
    assert tests <= set(globals())


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\((?!http)([^)#]*)", README.read_text("utf-8"))}
    assert [target for target in linked if not target.exists()] == []
    assert set(PAGES.values()) - linked == {README, PAGES["index"]}


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: nullsight\.(\w+)$", PAGES["reference"].read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(ns.__all__)
