"""Forging, proving and defending explanations of text. Witnesses are checked with the user's own objects."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sentences import BAD, GOOD, LOG_ODDS, NOUNS, SENTENCES, TEXTS, bag_of_words, bert, gpt2, probabilities
from sklearn.model_selection import GridSearchCV
from typer.testing import CliRunner

import nullsight as ns
from nullsight.cli.main import app
from nullsight.families.text.schema import to_codes
from nullsight.families.text.synonyms import NEGATIONS, english, replacements
from nullsight.request import AuditRequest, resolve_audit

SYNONYMS = {word: group.split() for group in (GOOD, BAD, NOUNS) for word in group.split()}
LOOSE = ns.Threat(0.1, keep="label", synonyms=SYNONYMS)


def lime():
    from lime.lime_text import LimeTextExplainer

    return ns.adopt(LimeTextExplainer(), num_samples=150)


@cache
def disguised():
    return ns.attack(bert(), SENTENCES, lime(), scope="symmetry")


@pytest.mark.slow
def test_edits_with_the_same_ids_change_limes_top_word():
    from lime.lime_text import LimeTextExplainer

    result = disguised()
    assert result.forged.sum() >= 3
    assert not result.certified.any()
    for before, after in itertools.compress(zip(SENTENCES, result.inputs, strict=True), result.forged):
        assert before != after
        assert bert().tokenizer(before)["input_ids"] == bert().tokenizer(after)["input_ids"]
        old, new = (
            LimeTextExplainer(random_state=0).explain_instance(each, probabilities, num_samples=150).as_list()[0]
            for each in (before, after)
        )
        assert old[0] != new[0] or old[1] * new[1] < 0


@pytest.mark.parametrize("explainer", ["ig", "occlusion", "hardened"])
@pytest.mark.sampled
def test_certified_explainers_do_not_move(explainer, tmp_path):
    if explainer == "hardened":
        ns.harden(lime(), bert(), SENTENCES).save(tmp_path / "safe")
        explainer = ns.load_hardened(tmp_path / "safe", lime())
    result = ns.attack(bert(), SENTENCES, explainer, scope="symmetry")
    assert result.certified.all()
    assert not result.forged.any()
    shouted = [text.upper().replace("E", "É\x07").replace(" ", " \t") for text in SENTENCES]
    for edited in (disguised().inputs, shouted):
        torch.testing.assert_close(ns.attack(bert(), edited, explainer, scope="symmetry").clean, result.clean)


@pytest.mark.parametrize(
    ("model", "proved"),
    [
        (bag_of_words, True),
        (lambda: bag_of_words(analyzer="char"), False),
        (lambda: probabilities, False),
        (gpt2, False),
    ],
)
def test_only_a_tokeniser_that_is_understood_gives_a_proof(model, proved):
    assert ns.attack(model(), SENTENCES, "occlusion", scope="symmetry").certified.tolist() == [proved] * len(SENTENCES)


def test_a_function_is_forged_through_its_outputs_and_hardening_stops_that():
    result = ns.attack(probabilities, SENTENCES[:3], lime(), scope="symmetry")
    assert result.forged.any()
    np.testing.assert_allclose(probabilities(result.inputs), probabilities(SENTENCES[:3]), atol=1e-6)
    safe = ns.harden(lime(), probabilities, SENTENCES)
    torch.testing.assert_close(safe(probabilities, result.inputs), safe(probabilities, SENTENCES[:3]))


def test_the_detector_flags_disguises_only():
    for reference in (SENTENCES * 5, SENTENCES):
        detector = ns.detector(bert(), reference)
        assert detector.flags(disguised().inputs)[disguised().forged].all()
        assert not detector.flags(SENTENCES).any()
    assert ns.detector(bert(), TEXTS).flags(["a gréat film", "a GREAT film", "a  great film"]).all()
    assert not ns.detector(gpt2(), TEXTS).flags(["a gre\u200bat film"]).any()


@pytest.mark.parametrize("model", [bert, bag_of_words])
def test_single_swaps_are_found_wherever_enumeration_finds_one(model):
    model, occlusion = model(), ns.Occlusion()
    predict, result = getattr(model, "predict_proba", probabilities), ns.attack(model, SENTENCES, occlusion, LOOSE)
    assert result.forged.any()
    for text, witness, clean, forged in zip(SENTENCES, result.inputs, result.clean, result.forged, strict=True):
        words, top, label = text.split(), int(clean.abs().argmax()), int(predict([text]).argmax())
        edits = [
            " ".join([*words[:at], other, *words[at + 1 :]])
            for at in set(range(len(words))) - {top}
            for other in replacements(words, at, SYNONYMS)
        ]
        edits = list(itertools.compress(edits, predict(edits).argmax(1) == label))
        found = occlusion(model, edits, target=label)
        lead = torch.maximum(found.abs().amax(1) - found[:, top].abs(), -found[:, top] * clean[top].sign())
        forgeries = list(itertools.compress(edits, lead > 0.1 * clean.abs().sum()))
        assert witness in forgeries if forged else not forgeries


@pytest.mark.parametrize(
    ("edited", "allowed"),
    [
        ("a great film, with a dull story", True),
        ("a gr\u200beat film, with a DULL story", True),
        ("a superb movie, with a dull story", False),
        ("a great film, with a dull tale", False),
        ("a great movie, with a good story", False),
        ("a great film with a dull story", False),
        ("a great movie, with a dull", False),
    ],
)
def test_the_space_keeps_the_top_word_the_budget_and_the_source(edited, allowed):
    second = ns.BlackBox(lambda model, texts, target: [np.arange(len(text.split())) == 1 for text in texts])
    with resolve_audit(bert(), ["a great movie, with a dull story"], AuditRequest([second], LOOSE)) as setup:
        case = setup.case(second)
        assert bool(case.space.contains(case.x, to_codes([edited], case.x.shape[1]))) == allowed


def test_synonyms_keep_form_and_meaning():
    def options(text, place, synonyms=None):
        return list(replacements(text.split(), place, synonyms or english()))

    assert "tales," in options("two stories, both", 1)
    assert "Astonished" in options("Amazed .", 0)
    assert options("a great film", 1, {"great": ["excellent", "fine", "not", "very good"]}) == ["fine"]
    assert not options("not good", 0, {"not": ["so"]})
    assert not options("in Great Britain", 1)
    for word, others in english().items():
        assert word not in NEGATIONS
        assert not {prefix + word for prefix in ("un", "in", "im", "dis", "non")} & set(others)


@pytest.mark.slow
def test_an_audit_is_saved_verified_and_shown_as_text(tmp_path):
    texts = pd.Series([f"{text} <i>" for text in SENTENCES[:4]], index=list("wxyz"))
    options = {"explainers": ["occlusion", ns.LIME(None, 100)], "threat": LOOSE, "progress": False, "sweep": False}
    with ThreadPoolExecutor(1) as executor:
        report = ns.audit(bert(), texts, executor=executor, **options)
    found = {(each.explainer, each.scope): each for each in report.findings}
    assert found["occlusion", "symmetry"].verdict == "certified"
    assert found["lime", "symmetry"].fix["forged"]["symmetry"]["after"] == 0
    page = report.save(tmp_path).read_text()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert "<mark>ZWSP</mark>" in page
    assert "\u200b" not in page
    frame = ns.load_report(tmp_path).frame().query("verdict == 'forgeable'")
    assert set(frame.row) <= set("wxyz")
    assert frame.edited.str.contains("[ZWSP]", regex=False).any()
    assert report.plot(frame.row.iloc[0]).axes
    assert ns.verify(tmp_path, bert(), inputs=texts)
    assert ns.verify(tmp_path, bert())
    assert not ns.verify(tmp_path, bag_of_words())


def test_a_tuned_pipeline_is_recognised_after_it_was_stored():
    search = GridSearchCV(bag_of_words(stop_words=["x"]), {"logisticregression__C": [30]}, cv=2)
    stored = pickle.dumps(search.fit(TEXTS, LOG_ODDS.numpy() > 0))
    report = ns.audit(pickle.loads(stored), SENTENCES, sweep=False, progress=False)
    assert ns.verify(report, pickle.loads(stored), inputs=SENTENCES).same_model


def test_a_certificate_bounds_the_explanation_of_a_disguised_text():
    certificate, found = ns.certify(bert(), SENTENCES, "ig"), ns.IntegratedGradients()(bert(), disguised().inputs)
    assert ((certificate.lower <= found) & (found <= certificate.upper)).all()
    assert (certificate.upper - certificate.lower).max() < 1e-2


def test_the_command_audits_a_column_with_a_saved_model(tmp_path):
    bert().save_pretrained(folder := tmp_path / "model")
    pd.DataFrame({"stars": 1, "review": [*SENTENCES, ""]}).to_csv(data := tmp_path / "reviews.csv", index=False)
    out, text = str(tmp_path / "out"), ["--text", "review"]
    assert "--text COLUMN" in str(CliRunner().invoke(app, ["audit", str(folder), str(data), "--out", out]).exception)
    for command in (["audit", folder, data, "--out", out], ["verify", out, folder, "--data", data]):
        result = CliRunner().invoke(app, [*map(str, command), *text], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert ns.load_report(out).subject["audited"] == len(SENTENCES)
