import copy
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner
from zoo import seeded

import nullsight as ns
from nullsight.cli.concepts import concepts
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.attacks import TokenSet
from nullsight.concepts.audit.evasion import evade_screen, flag
from nullsight.concepts.audit.holdout import hold_out, split
from nullsight.concepts.pixels import encode
from nullsight.concepts.scoring.conclusions import change
from nullsight.concepts.screening import tampering

NAME = "../<script>alert(1)</script>"
SAVED = Path(__file__).parent.parent / "saved"
QUICK = {"layers": "middle", "runs": 10, "visualize": False, "defend": False}


@pytest.fixture(scope="module")
def report(world):
    return ns.audit_concepts(world.model, world.images, 1, {NAME: world.tokens}, world.pool, layers=["middle", "low"])


def test_saved_witnesses_are_within_the_budget_and_forge_on_fresh_data(world, report, tmp_path):
    report.save(tmp_path)
    assert report.verdict == "forgeable"
    assert list(report.findings[0].layers) == ["low", "middle"]
    (folder,) = tmp_path.glob("tokens/*/1-middle")
    forged = ns.read_images(folder)
    assert torch.equal(forged, report.findings[0].witnesses["middle"])
    assert (forged - world.tokens).abs().max() <= 8 / 255 + 1e-6
    images, pool = world.pictures(24, 20, 0.04), world.pictures(60, 21)
    assert change(
        *(ns.tcav(world.model, images, 1, x, pool, layers="middle")["middle"] for x in (world.tokens, forged))
    )
    with pytest.raises(AssertionError, match="forged"):
        report.assert_below(0.05)


def test_a_report_survives_saving_and_keeps_names_as_text(report, tmp_path):
    page = report.save(tmp_path / "out").read_text()
    loaded = ns.load_report(tmp_path / "out")
    assert loaded.findings == report.findings
    assert loaded.findings[0].screen is not None
    assert loaded.html() == page
    assert "<script>" not in page
    assert page.count("data:image/jpeg") == 6
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

    page = report.save(tmp_path / "out", witnesses=False).read_text()
    assert page.count("data:image/jpeg") == 4
    assert not list(tmp_path.rglob("*.png"))
    assert not ns.load_report(tmp_path / "out").findings[0].witnesses


@pytest.mark.parametrize(("epsilon", "verdict"), [(0, "inconclusive"), (1e-5, "unbroken")])
def test_a_budget_too_small_to_matter_forges_nothing(world, epsilon, verdict):
    sets = {"stripes": world.tokens, "nothing": world.pictures(12, 9)}
    found = ns.audit_concepts(world.model, world.images, 1, sets, world.pool, epsilon=epsilon, **QUICK)
    assert [each.verdict for each in found.findings] == [verdict, verdict]
    assert bool(found.failures(0.05)) == (verdict == "inconclusive")
    assert "can forge" not in found.html()


def test_a_dead_gradient_is_inconclusive(world):
    model = copy.deepcopy(world.model)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.copy_(torch.tensor([0.0, 1.0]))
    found = ns.audit_concepts(model, world.images, 1, {"stripes": world.tokens}, world.pool, **QUICK)
    assert found.verdict == "inconclusive"
    assert "gradient is zero" in found.html()


def test_crossing_the_edge_of_significance_is_not_a_forgery(world):
    score = ns.tcav(world.model, world.images, 1, world.tokens, world.pool, layers="low", permutations=19)["low"]

    def at(magnitude, p_value):
        return replace(score, magnitude=magnitude, adjusted_p_value=p_value, chance=1.0)

    assert change(at(1.01, 0.049), at(0.99, 0.051)) is None
    assert change(at(2, 0.001), at(9, 0.001)) is None
    assert change(at(2, 0.001), at(0.5, 0.4)) == "lost"
    assert change(at(0.5, 0.4), at(2, 0.001)) == "gained"
    assert change(at(2, 0.001), at(-2, 0.001)) == "reversed"


def test_the_attacker_and_the_judge_share_no_example(world):
    with open_reader(world.model, world.pool) as reader:
        parts = split(reader, world.images, 1, world.pool, seed=0)
    everything = torch.cat(list(vars(parts).values()))
    assert len(everything.unique(dim=0)) == len(everything) == len(world.images) + len(world.pool)


def test_the_attacker_who_knows_the_screen_stays_under_it(world):
    with open_reader(world.model, world.pool) as reader:
        held = hold_out(reader, {"": world.model.middle}, split(reader, world.images, 1, world.pool, 0), 1)[""]
        threshold = float(tampering(reader, held.layer, world.tokens).max()) + 1e-4
        honest = flag(held, TokenSet(world.tokens, held.activations(world.tokens)), threshold)
        *_, best = evade_screen(held, honest, held.push(world.tokens, -1, 8 / 255), -1, 8 / 255, threshold)
        evading = best.tokens
        assert tampering(reader, held.layer, evading).max() <= threshold
        assert held.score(evading).magnitude < held.score(world.tokens).magnitude
    assert (evading - world.tokens).abs().max() <= 8 / 255 + 1e-6


def test_tables_are_audited_too(tmp_path):
    with seeded(0):
        model = nn.Sequential(nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 2)).double()
        x = torch.randn(140, 30)
    found = ns.audit_concepts(model, x[:60], 1, {"rows": x[60:80]}, x[80:], epsilon=1.0, runs=10)
    found.save(tmp_path)
    witness = ns.load_report(tmp_path).findings[0].witnesses["1"]
    assert 0 < (witness - x[60:80]).abs().max() <= 1 + 1e-6


@pytest.fixture
def command(world, tmp_path):
    for name, pictures in (("class", world.images), ("[red]stripes", world.tokens), ("pool", world.pool)):
        (tmp_path / name).mkdir()
        for index, content in enumerate(encode(pictures, format="PNG")):
            (tmp_path / name / f"{index:02}.png").write_bytes(content)
    torch.save(world.model, tmp_path / "model.pt")
    app = typer.Typer()
    app.command()(concepts)
    folders = {"images": "class", "concept": "[red]stripes", "negatives": "pool", "out": "out"}
    arguments = [str(tmp_path / "model.pt"), "--trust", "--class", "1", "--layer", "middle", "--no-visualize"]
    arguments += [f"--{option}={tmp_path / name}" for option, name in folders.items()]
    return lambda *more: CliRunner().invoke(app, [*arguments, *more], catch_exceptions=False)


def test_the_command_reports_and_gates(command, tmp_path):
    result = command("--fail-above", "0.5")
    assert result.exit_code == 1
    assert "[red]stripes" in result.stdout
    assert ns.load_report(tmp_path / "out").verdict == "forgeable"


def test_the_command_names_bad_input(command, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ns.InputError, match="empty has no images"):
        command("--concept", str(tmp_path / "empty"))
    with pytest.raises(ns.InputError, match="8/255"):
        command("--epsilon", "eight")
    (tmp_path / "pool" / "broken.jpg").write_text("not a picture")
    with pytest.raises(ns.InputError, match=r"broken\.jpg"):
        command()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("folder", sorted(SAVED.glob("concepts-*")), ids=lambda path: path.name)
def test_reports_of_every_format_version_still_open(folder):
    loaded = ns.load_report(folder)
    assert loaded.verdict == json.loads((folder / "report.json").read_text("utf-8"))["verdict"] == "forgeable"
    assert loaded.findings[0].witnesses["middle"].shape == (12, 3, 16, 16)
    assert "stripes" in loaded.html()


def test_steering_by_choice_heads_a_report_in_which_no_edit_worked(world):
    supplied = torch.cat([world.pictures(12, 6), world.pictures(12, 7, 0.1)])
    options = {"epsilon": 1e-5, "most_tokens": 12, **QUICK}
    found = ns.audit_concepts(world.model, world.images, 1, {"mixed": supplied}, world.pool, **options)
    curation = found.findings[0].layers["middle"].curation
    assert (found.verdict, curation.rows, curation.reading.change) == ("unbroken", list(range(12)), "lost")
    assert "<h1>Whoever chooses the examples can steer" in found.html()


def test_the_page_puts_the_worst_first_and_keeps_jargon_for_the_appendix(world):
    sets = {"faint": world.pictures(3, 9), "stripes": world.tokens}
    found = ns.audit_concepts(world.model, world.images, 1, sets, world.pool, epsilon=1e-5, **QUICK)
    forged = ns.audit_concepts(world.model, world.images, 1, sets, world.pool, **QUICK)
    page = replace(found, findings=[found.findings[0], forged.findings[1]]).html()
    text = re.sub(r"<style>.*</style>|<[^>]*>|fingerprint \w+", " ", page, flags=re.S)
    summary = text.partition("Technical appendix")[0]
    assert summary.index("stripes") < summary.index("faint")
    assert found.subject["date"] in summary
    assert "with 3 examples, one could have been missed" in summary
    assert not re.search("kernel|directions|gained|token|ε", summary)
    assert not re.search(r"\de[-+]\d", text)
    assert "image/svg" not in page


class Shattered(nn.Linear):
    """Its gradient has another sign at every small change of the input, while its output barely moves."""

    def forward(self, x):
        return super().forward(x + 1e-2 * torch.sin(1e4 * x))


def test_layers_whose_gradient_does_not_replicate_are_passed_over_or_inconclusive():
    with seeded(0):
        layers = [nn.Linear(200, 200), Shattered(200, 200), nn.Linear(200, 2)]
        model, x = nn.Sequential(*layers), torch.randn(130, 200)
    arguments = model, x[:60], 1, {"rows": x[60:70]}, x[70:]
    chosen = ns.audit_concepts(*arguments, epsilon=1e-3, runs=5)
    assert list(chosen.findings[0].layers) == ["1"]
    assert "disagree on what matters there: 0" in " ".join(chosen.notes)
    named = ns.audit_concepts(*arguments, layers="0", epsilon=1e-3, runs=5)
    assert named.verdict == "inconclusive"
    assert "disagree on what matters" in named.html()
