"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
import skops.io
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch_geometric.nn import GCN
from zoo import Custom, convnet, graph, inputs, made, small

import nullsight as ns
from nullsight.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def applicants():
    values = (inputs(100, 4).double() * torch.tensor([60, 9000, 900, 30])).round()
    return pd.DataFrame(values, columns=["age", "income", "debt", "years"])


def concept_parts():
    """A small stand-in for an ImageNet model, which calls dark images zebras and bright ones honeycombs."""

    def forward(m, x):
        features = m.layer4(m.layer3(m.layer2(m.layer1(x)))).mean((2, 3))
        dark = 100 * (0.5 - x.mean((1, 2, 3)))[:, None]
        return m.head(features) + dark * (torch.eye(600)[340] - torch.eye(600)[599])

    def build():
        stages = {
            f"layer{i + 1}": nn.Sequential(nn.Conv2d(c, 4 * c, 3, 1, 1), nn.ReLU()) for i, c in enumerate((3, 12))
        }
        stages |= {"layer3": nn.Conv2d(48, 8, 3, 2, 1), "layer4": nn.Conv2d(8, 101, 1)}
        return Custom(forward, **stages, head=nn.Linear(101, 600))

    names = ("tokens", "striped", "dotted", "others", "trusted", "images", "zebras", "honeycombs")
    parts = {name: inputs(20, 3, 16, 16, seed=seed) / 2 + (name == "honeycombs") / 2 for seed, name in enumerate(names)}
    return parts | {"model": made(build), "pool": inputs(60, 3, 16, 16, seed=9)}


def given(page, narrow, cancer):
    """What each page assumes that its reader has."""
    if page.name == "concepts.md":
        return concept_parts()
    if page.name != "how-to.md":
        return {"model": narrow, "x": cancer.test_x[:30], "reference": cancer.train_x}
    closed, features = graph("GCNConv")
    scaled = Custom(lambda m, x: m.inner(x / m.scale), inner=small(4, 8, 2), scale=torch.tensor([60.0, 9000, 900, 30]))
    images = (inputs(2, 3, 12, 12) * 255).round() / 255
    graphs = {"gnn": made(lambda: GCN(40, 16, 2, 3)), "edge_index": closed.edges, "features": features}
    return {"model": scaled, "table": applicants(), "cnn": convnet(8), "images": images, "torch": torch, **graphs}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, narrow, cancer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"ns": ns, "__name__": __name__, **given(page, narrow, cancer)}
    for block in blocks(page, "python"):
        exec(block, names)
    assert "report" in names or "certificate" in names


def test_the_commands_for_tables_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, table = ROOT / "docs" / "how-to.md", applicants().assign(sex=[0, 1] * 50)
    repaid = table["income"] > 100 * table["age"]
    skops.io.dump(make_pipeline(StandardScaler(), LogisticRegression()).fit(table, repaid), "model.skops")
    for name in ("applicants.csv", "training.csv"):
        table.assign(repaid=repaid).to_csv(name, index=False)
    Path("audit.toml").write_text(blocks(page, "toml")[0])
    commands = [block for block in blocks(page, "sh") if "applicants.csv" in block]
    assert len(commands) == 2
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command.replace("\\\n", " ")))
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == int("--fail-above" in command and bool(ns.load_report("report").failures(0.05)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in ns.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
