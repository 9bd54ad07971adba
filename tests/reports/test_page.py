"""What a reader is told: on the page, on the terminal, in a notebook and in a spreadsheet."""

import csv
import html
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from skimage.metrics import structural_similarity as reference_ssim
from torch import nn

import nullsight as ns
from nullsight.errors import Caution
from nullsight.families.networks.card import structural_similarity
from nullsight.reports.cards.registry import cards_of, plainest
from nullsight.reports.curve import shares_at
from nullsight.reports.pages import number
from nullsight.reports.rows import write_rows
from nullsight.reports.subject import times
from nullsight.reports.terminal import logged_progress, progress_bar, show

SAVED = Path(__file__).parent.parent / "saved"
QUICK = {"sweep": False, "fixes": False, "scopes": ["any"], "explainers": [ns.InputXGradient()]}
NAMES = ["balance", "=bill 1", "$\\frac{$", "x;@late", "age"]


def linear(*weights):
    layer = nn.Linear(len(weights), 1)
    layer.weight.data, layer.bias.data = torch.tensor([weights]), torch.zeros(1)
    return ns.adapt(layer, task="classification", class_names=["approve", "decline"])


def applicants():
    """Each contribution is the column's value over 1,000. Only the first row has a rival within reach."""
    rows = [[30000, 9000, 9000, 17800, 100], [30000, 9000, 9000, 100, 100]]
    return pd.DataFrame(rows, ["-A1", "B2"], NAMES, dtype=float)


def letters(epsilon, **options):
    goal = ns.ReasonCodes(2, groups={"bills": NAMES[1:3]})
    threat = ns.Threat(torch.tensor([0, 0, 0, epsilon, 0]), step=1, frozen=["age"])
    return ns.audit(linear(*[1e-3] * 5), applicants(), threat=threat, goal=goal, **QUICK | options)


@pytest.fixture(scope="module")
def forged():
    return letters(6000.0, sweep=True, fixes=True)


@pytest.fixture(scope="module")
def clean():
    """The held score leaves no room to forge, though the decision alone would."""
    table = pd.DataFrame({"debt": np.linspace(9, 10, 40), "rent": 8.5, "age": 1.0})
    return ns.audit(linear(1.0, 1.0, 1.0), table, threat=ns.Threat([0, 5, 5], frozen=["age"]), **QUICK)


def words(page):
    page = re.sub(r"<style>.*?</style>", "", page, flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def first_screen(report):
    return words(report.html().split("</section>")[0])


def on_terminal(report, capsys):
    show(report)
    return " ".join(capsys.readouterr().out.split())


def test_the_first_screen_says_what_was_found_how_bad_it_is_and_what_to_do(forged, capsys):
    witness = forged.findings[0].witnesses
    move = int((witness.inputs - witness.clean_inputs)[0, 3])
    terminal = on_terminal(forged, capsys)
    assert (
        terminal.index("1 of 2")
        < terminal.index("1 offset")
        < terminal.index("The plainest case")
        < terminal.index("1. Check")
    )
    for shown in (first_screen(forged), words(forged._repr_html_())):
        assert forged.provenance["date"] in shown
        assert "2 rows, all decided as “decline”" in shown
        assert "For 1 of the 2 rows" in shown
        assert f"row -A1: changing 1 field (“x;@late” up by {move:,}) replaces “bills” with “x;@late”" in shown
        assert "editing the input changed at least one reason" in shown
        assert "Check “x;@late” against a trusted source" in shown
        assert "from 50% to 0%" in shown
    assert len(forged._repr_html_()) < 4000


def test_a_card_marks_the_reasons_of_the_letter_with_their_groups(forged):
    (card,) = cards_of(forged, forged.findings[0])
    reasons = {each.name: each for each in card.reasons}
    assert {name: each.fate for name, each in reasons.items() if each.fate} == {"bills": "left", "x;@late": "entered"}
    assert reasons["balance"].places == (1, 1)
    assert reasons["bills"].weights == pytest.approx((18 / 65.9, 18 / 65.9))


def test_no_forgery_is_never_shown_without_its_neighbours_and_frozen_columns(clean, capsys):
    assert clean.verdict in ("certified", "unbroken")
    for shown in (first_screen(clean), words(clean._repr_html_()), on_terminal(clean, capsys), repr(clean)):
        assert re.search("only the decision must stay the same.{,20} 40 of 40", shown)
        assert "(2 of 3 fields): debt and age" in shown
    assert "headline certified" not in clean.html()
    assert "headline unbroken" not in clean.html()


def test_reasons_that_changed_narrowly_are_not_called_safe():
    report = letters(1000.0)
    assert (report.verdict, report.findings[0].restated) == ("restated", 1)
    shown = first_screen(report)
    for part in (
        "For 1 it is proved that the reasons cannot change at all",
        "by under 5% of",
        "move by up to 1,000",
        "For 1 row, an edit did change a reason",
    ):
        assert part in shown
    assert "headline certified" not in report.html()
    assert "changed narrowly 0 of 2 1 1 0 0" in words(report.html())
    assert "interval for rows that were not tested" in words(report.html())


def test_the_worst_finding_comes_first(forged):
    proved = replace(letters(10.0).findings[0], explainer="gradient")
    page = replace(forged, findings=[proved, *forged.findings]).html()
    assert page.index("badge forgeable") < page.index("badge certified")
    assert "The explanation follows the facts" in page


def test_a_witness_that_nobody_would_believe_never_carries_the_headline(forged):
    finding = forged.findings[0]
    witness = finding.witnesses
    fraction = replace(finding, witnesses=replace(witness, inputs=witness.inputs + torch.tensor([0.25, 0, 0, 0, 0])))
    odd = replace(finding, implausible={"0": "they disagree"})
    for doubted, why in ((fraction, "“balance” cannot be 30,000.2"), (odd, "they disagree")):
        alone = first_screen(replace(forged, findings=[doubted]))
        assert "plainest case" not in alone
        assert why in alone
        beside = replace(forged, findings=[doubted, replace(finding, explainer="lime")])
        assert "The plainest case is row -A1, explained by LIME" in first_screen(beside)


def test_blanks_and_categories_are_shown_in_words(forged):
    finding, subject = forged.findings[0], {**forged.subject, "categories": {"age": ["young", "old"]}}
    before, after = torch.tensor([[[torch.nan, 1, 1, 1, 0]], [[12500.0, 1, 1, 1, 1]]])
    finding = replace(finding, witnesses=replace(finding.witnesses, clean_inputs=before, inputs=after))
    report = replace(forged, findings=[finding], subject=subject)
    assert "“balance” from blank to 12,500 and “age” from young to old" in first_screen(report)
    assert report.frame().edited[0] == "balance: blank → 12,500; age: young → old"


def test_a_remedy_that_leaves_many_forged_is_not_offered_as_the_cure(forged):
    (advice,) = forged.findings[0].advice
    weak = replace(forged.findings[0], locks=[("age", 0.4)], advice=[advice | {"after": 0.4}])
    assert "Until then" in first_screen(with_finding(forged, kinds_searched=False))
    assert "still leaves 40% forged" in first_screen(replace(forged, findings=[replace(weak, kinds_searched=False)]))


def test_a_switch_alone_is_a_forgery_of_no_size(forged):
    measures = {**forged.findings[0].measures, "forged_at": [0.0, None]}
    page = replace(forged, findings=[replace(forged.findings[0], measures=measures, smallest_budget=0.0)]).html()
    assert "Of the 1 forged row, 1 needed only a switch of a category or a blank" in page
    assert "The smallest forgery needed only a switch" in page
    assert "None was found" not in page


def with_finding(report, **changes):
    return replace(report, findings=[replace(report.findings[0], **changes)])


def test_the_lead_example_moves_the_probability_little_and_says_how_far(forged):
    witness = forged.findings[0].witnesses
    start = torch.tensor([[0.35], [0.35]]).logit()
    both = replace(witness.joined(witness), rows=torch.tensor([0, 1]), clean_outputs=start)
    both = replace(both, outputs=torch.tensor([[0.71], [0.37]]).logit())
    shown = first_screen(
        with_finding(forged, witnesses=both, measures={**forged.findings[0].measures, "kind": ["offset"] * 2})
    )
    assert "Its score may move" in shown
    assert "The plainest case is row B2" in shown
    assert "still “decline”, though the probability of “decline” moves from 35.00% to 37.00%" in shown


def test_forgeries_with_an_identical_score_are_on_the_first_screen(forged, capsys):
    unseen = replace(forged.findings[0], scope="symmetry")
    report = replace(forged, findings=[*forged.findings, unseen])
    for shown in (first_screen(report), words(report._repr_html_()), on_terminal(report, capsys)):
        assert re.search("With an identical score.{,60} 1 of 2", shown)
    assert "identical" not in first_screen(forged)


def test_a_reason_that_only_moved_up_is_not_said_to_have_changed(forged):
    witness, cut = forged.findings[0].witnesses, torch.tensor([0, 0, 6000.0, 0, 0])
    lowered = replace(witness, inputs=witness.clean_inputs - cut, attributions=witness.clean_attributions - cut / 1000)
    report = with_finding(forged, witnesses=lowered)
    assert "drops “bills” from the reasons given, which moves up “x;@late” (not edited" in first_screen(report)
    assert "dropped from the reasons" in report.html()
    assert "Checking “$\\frac{$”, edited in row -A1, would stop that edit" in first_screen(report)
    assert not re.search(r"\(not edited|was not edited|would stop that edit", first_screen(forged))
    grown = replace(lowered, attributions=lowered.attributions + torch.tensor([0, 0, 0, 2, 0]))
    assert "though “x;@late” was not edited" in first_screen(with_finding(forged, witnesses=grown))


def test_a_sample_under_looser_rules_is_called_a_sample(clean):
    report = with_finding(clean, neighbours=[{"keep": clean.threat.keep, "switches": 1, "forged": 32, "rows": 32}])
    assert "but 100% were forged once a category or blank may be switched" in first_screen(report)
    assert "32 of 32 (100%) forged, in a sample of 32 of the 40" in first_screen(report)
    assert "in a sample" not in first_screen(clean)


def test_a_count_under_two_looser_rules_names_both(clean):
    report = with_finding(clean, neighbours=[{"keep": "label", "switches": 1, "forged": 32, "rows": 32}])
    assert "once only the decision must stay and a category or blank may be switched" in first_screen(report)
    assert "may also switch one category or blank and move the score" in first_screen(report)


def test_numbers_that_move_are_counted_apart_from_categories_that_switch(forged):
    subject = {**forged.subject, "categories": {"age": ["young", "old"]}}
    page = words(replace(forged, threat=ns.Threat(1, switches=1, keep="label"), subject=subject).html())
    assert page.count("4 numbers could move; 1 category could switch") == 3


def test_sizes_are_given_in_words_and_rows_are_counted(forged):
    assert [times(each).removesuffix(" the edit limit") for each in (0.25, 0.0032, 2, 4)] == [
        "a quarter of",
        "0.32% of",
        "twice",
        "4 times",
    ]
    measures = {"row": [0, 1], "forged_at": [0.25, 0.25], "safe_below": [None, 0.5]}
    counts = {**forged.findings[0].counts, "forgeable": 2, "certified": 0, "unbroken": 0}
    page = words(with_finding(forged, measures=measures, counts=counts, certified_budget=0.5).html())
    assert "Of the 2 forged rows, 2 needed no more than a quarter of the edit limit" in page
    assert "1 of the 2 rows are proved safe against edits of up to half of the edit limit" in page


def test_only_a_complete_sample_is_called_every_declined_row(forged):
    for complete, said in ((True, ": every one that was decided"), (False, ", all decided")):
        report = replace(forged, subject={**forged.subject, "total": 9, "complete": complete})
        assert f"2 of the 9 rows{said} as “decline”" in first_screen(report)


def test_an_audit_records_whether_it_has_every_declined_row():
    table = pd.DataFrame({"debt": [3.0, 2, 1, -5], "rent": 1.0})
    for rows in (2, None):
        report = ns.audit(linear(1.0, 1.0), table, threat=ns.Threat(0.1), goal=ns.ReasonCodes(1), rows=rows, **QUICK)
        assert report.subject["complete"] == (rows is None)


@pytest.mark.usefixtures("quick_proofs")
def test_the_limit_names_the_fields_whose_tails_lower_it():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=300), "paid": rng.normal(size=300) * np.tile([1, 1, 1, 1, 50], 60)})
    shown = first_screen(ns.audit(linear(1.0, 1.0), table, rows=2, **QUICK))
    assert "25% of its usual spread" in shown
    assert "the limit is lower for 'paid', where" in shown


def test_the_curve_follows_each_rows_budgets(forged):
    finding = replace(forged.findings[0], measures={"forged_at": [0.6, None], "safe_below": [0.25, np.inf]})
    shares = shares_at(finding, np.array([0.25, 0.5, 0.6, 2]))
    assert np.array_equal(shares, [[0, 0, 0.5, 0.5], [1, 0.5, 0.5, 0.5]])
    assert 'id="curve"' in forged.html()


@pytest.mark.parametrize("folder", sorted(SAVED.glob("attributions-*")), ids=lambda path: path.name)
def test_jargon_and_exponents_stay_out_of_the_page(folder):
    report = ns.load_report(folder)
    body, appendix = map(words, report.html().split('<section id="appendix">'))
    assert not re.search(r"\b(kernel|directions|gained)\b|\de[+-]\d", body)
    assert all(note in body + appendix for note in report.notes)


@pytest.mark.usefixtures("quick_proofs")
def test_rows_set_aside_and_an_unstated_task_are_not_housekeeping():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)))
    table.iloc[7, 1] = 999999
    torch.manual_seed(0)
    shown = first_screen(ns.audit(nn.Linear(3, 2), table, rows=4, **QUICK))
    assert "Row 7 of the" in shown
    assert "Nothing says what the model's outputs are" in shown


@pytest.mark.parametrize(("value", "shown"), [(11400.0, "11,400"), (1.2e-7, "0.00000012"), (-0.0, "0"), (2.5, "2.5")])
def test_numbers_have_no_exponent(value, shown):
    assert number(value) == shown


def test_a_row_is_plotted_by_its_label(forged):
    figure = forged.plot("-A1")
    labels = [each.get_text() for each in figure.axes[0].get_yticklabels()]
    assert {"bills\n(dropped from the reasons)", "x;@late\n(added to the reasons)"} <= set(labels)
    for report, row, cause in (
        (forged, "B2", "no forgery to plot"),
        (forged, 0, "was not audited"),
        (forged.without_witnesses(), 0, "does not hold its witness"),
    ):
        with pytest.raises(ns.InputError, match=cause):
            report.plot(row)


def test_a_plot_takes_names_as_text():
    report = ns.audit(linear(*[1e-3] * 5), applicants(), threat=ns.Threat(9000), goal=ns.ReasonCodes(2), **QUICK)
    report.plot("-A1").savefig(picture := io.BytesIO(), format="png")
    assert picture.getvalue() == report.plot("-A1")._repr_png_()


def test_a_heat_map_lies_over_its_photo_with_the_goals_region():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    images = 0.4 + 0.2 * torch.rand(4, 3, 8, 8)
    report = ns.audit(model, images, threat=ns.Threat(0.4, keep="label"), **QUICK)
    cards = plainest(report, report.findings[0], 4)
    assert cards
    for card in cards:
        heat = card.maps[1]
        assert card.region.sum() == 16
        assert heat[card.region].sum() >= 0.5 * heat.sum()
    axes = report.plot(cards[0].row).axes[3]
    assert (len(axes.images), len(axes.collections) > 0) == (2, True)


def test_structural_similarity_is_the_usual_one():
    one, noise = torch.rand(2, 20, 15, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    other = 0.7 * one + 0.3 * noise
    assert structural_similarity(one, other) == pytest.approx(reference_ssim(one.numpy(), other.numpy(), data_range=1))


def test_a_spreadsheet_finds_no_formula_in_the_rows(forged, tmp_path):
    write_rows(forged, tmp_path / "rows.csv")
    content = (tmp_path / "rows.csv").read_text("utf-8-sig")
    assert [line["row"] for line in csv.DictReader(io.StringIO(content))] == ["'-A1", "B2"]
    assert "17,800" in content
    for delimiter in ",;\t":
        cells = [cell for line in csv.reader(io.StringIO(content), delimiter=delimiter) for cell in line]
        assert not [cell for cell in cells if cell.strip().startswith(("=", "+", "-", "@"))]
    write_rows(forged.without_witnesses(), tmp_path / "rows.csv")
    assert not re.search("A1|17,800", (tmp_path / "rows.csv").read_text("utf-8"))


def test_only_the_command_logs_progress(capsys):
    with progress_bar(4, shown=True) as advance:
        advance(4)
    assert not capsys.readouterr().err
    with logged_progress(), progress_bar(4, shown=True) as advance:
        advance(4)
    assert re.findall(r"(\d+)%", capsys.readouterr().err) == ["0", "100"]


def test_a_note_keeps_its_weight_whatever_its_words(forged, tmp_path):
    replace(forged, notes=[Caution("Mind the gap."), "The time budget was ample."]).save(tmp_path)
    report = ns.load_report(tmp_path)
    assert report.notes == ["Mind the gap.", "The time budget was ample."]
    assert [note in first_screen(report) for note in report.notes] == [True, False]
    assert "was ample" in report.html()


def test_forged_images_come_with_what_to_do():
    torch.manual_seed(0)
    model = ns.adapt(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), task="classification")
    report = ns.audit(model, torch.rand(3, 1, 8, 8), goal=ns.Distance(0.01), **QUICK | {"fixes": True})
    assert report.findings[0].counts["forgeable"]
    for said in ("no fix for images that holds", "Take the images from a source", "Compare other"):
        assert said in first_screen(report)
    assert "'ig', 'smoothgrad'" in words(report.html())
