"""Explanations of words, against Captum, lime and shap, and on awkward texts."""

import numpy as np
import pandas as pd
import pytest
import torch
from sentences import SENTENCES, bag_of_words, bert, gpt2, probabilities

import nullsight as ns
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.families.text.schema import TextSchema, text_schema, to_codes, to_texts

AWKWARD = ["", " \n", "плохой фильм", "好电影 🎬", "a\x00b\tgreat  movie ", "good " * 60 + "awful", "[SEP] good", "?!"]


def test_ig_equals_captums_layer_integrated_gradients():
    from captum.attr import LayerIntegratedGradients

    model, tokenizer = bert().model, bert().tokenizer
    found = ns.IntegratedGradients()(bert(), SENTENCES, target=1)
    for text, ours in zip(SENTENCES, found, strict=True):
        cut = tokenizer(text.split(), is_split_into_words=True, return_tensors="pt")
        blank = cut["input_ids"].clone()
        blank[0, 1:-1] = tokenizer.pad_token_id
        theirs = LayerIntegratedGradients(lambda ids: model(ids).logits, model.bert.embeddings)
        tokens = theirs.attribute(cut["input_ids"], blank, target=1)[0, 1:-1].sum(1).float()
        words = torch.zeros_like(ours).index_add(0, torch.tensor(cut.word_ids()[1:-1]), tokens)
        torch.testing.assert_close(ours, words, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["pipeline", "function", "vectoriser"])
def test_occlusion_is_the_fall_when_a_word_is_deleted(kind):
    model = {"pipeline": bert, "function": lambda: probabilities, "vectoriser": bag_of_words}[kind]()
    predict, words = getattr(model, "predict_proba", probabilities), SENTENCES[3].split()
    shares = predict([" ".join(words[:at] + words[at + 1 :]) for at in range(len(words) + 1)])[:, 1]
    found = ns.Occlusion(output="probability")(model, SENTENCES, target=1)[3]
    np.testing.assert_allclose(found, np.pad(shares[-1] - shares[:-1], (0, len(found) - len(words))), atol=1e-5)


def test_the_users_lime_gives_its_own_weights_and_is_left_as_found():
    from lime.lime_text import LimeTextExplainer

    text, theirs = SENTENCES[1], LimeTextExplainer(random_state=5)
    listed = LimeTextExplainer(random_state=0).explain_instance(text, probabilities, num_samples=100).as_list()
    found = ns.adopt(theirs, num_samples=100)(bert(), [text], target=1)[0]
    np.testing.assert_allclose(found, [dict(listed)[word] for word in text.split()], atol=1e-5)
    assert theirs.random_state.rand() == np.random.RandomState(5).rand()


@pytest.mark.parametrize("pattern", [r"\W+", None])
def test_shaps_pieces_are_summed_to_words(pattern):
    import shap

    text, theirs = (
        "A great movie, well-made",
        shap.Explainer(probabilities, shap.maskers.Text(pattern or bert().tokenizer)),
    )
    values, found = theirs([text], silent=True).values[0][:, 1], ns.adopt(theirs)(probabilities, [text], target=1)[0]
    assert float(found.sum()) == pytest.approx(values.sum(), abs=1e-5)
    assert float(found[1]) == pytest.approx(values[1 if pattern else 2], abs=1e-5)


def test_any_string_survives_its_encoding():
    assert to_texts(to_codes(AWKWARD)) == AWKWARD
    for texts in (AWKWARD, SENTENCES, [""], ["a"], ["a b c"]):
        stored = text_schema({"inputs": texts}, None).stored()
        assert text_schema({"inputs": TextSchema.stand_ins(stored, None)}, None).stored() == stored


@pytest.mark.parametrize(
    ("model", "explainer"),
    [(bert, "ig"), (bert, "lime"), (gpt2, "ig"), (gpt2, "occlusion"), (bag_of_words, "occlusion")],
)
@pytest.mark.sampled
def test_awkward_texts_get_a_result_or_a_reason(model, explainer):
    explainer = ns.LIME(None, 30) if explainer == "lime" else explainer
    result = ns.attack(model(), AWKWARD, explainer, scope="any")
    assert result.clean.isfinite().all()
    assert not result.clean[:2].any()
    assert all(result.reasons[:2])
    assert result.inputs[:2] == AWKWARD[:2]
    assert [len(each.split()) for each in result.inputs] == [len(each.split()) for each in AWKWARD]


def test_words_past_the_models_length_get_no_weight_and_a_note():
    found = ns.Occlusion()(bert(), ["good " * 29 + "bad " * 20])[0]
    assert found[29] != 0
    assert not found[30:].any()
    report = ns.audit(bert(), ["good " * 40, "a bad film"], sweep=False, progress=False)
    assert any("reads 32 subwords, which 1 of" in note for note in report.notes)


def test_padding_is_never_a_reason():
    clean, absent = torch.tensor([[-1.0, -2.0, 0.0]]), torch.tensor([[False, False, True]])
    goal, one = ns.TopK(1, signed=True), torch.ones(1).long()
    state = GoalState(
        clean, goal.mark(clean, RowContext(torch.Size([3]), None, 1, one, one, one, False, absent)), absent
    )
    assert state.mark.tolist() == [[1, 0, 0]]
    assert (
        goal.score(state, torch.tensor([[-1.0, -1.5, 0.0]])) < 0 < goal.score(state, torch.tensor([[-2.0, -1.0, 0.0]]))
    )
    assert (
        "no explanation at all"
        in ns.attack(bert(), ["good film", SENTENCES[1]], ns.LIME(None, 30), goal=ns.TopK(3)).reasons[0]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ns.audit(bert(), "a good film"), "one string"),
        (lambda: ns.audit(bert(), ["good", None]), "Row 1 .* None"),
        (lambda: ns.audit(bert(), pd.DataFrame({"text": SENTENCES})), "one column"),
        (lambda: ns.audit(bert(), []), "list of strings"),
        (lambda: ns.audit(bert(), ["a" * 60_000]), "the limit"),
        (lambda: ns.audit(bert(), ["\ud800"]), "valid Unicode"),
        (lambda: ns.audit(bert().model, SENTENCES), "without its tokeniser"),
        (lambda: ns.audit(bert(), SENTENCES, epsilon=3), "share of words"),
        (lambda: ns.audit(bert(), SENTENCES, frozen=[0]), "frozen concerns"),
        (lambda: ns.audit(bert(), SENTENCES, explainers=["smoothgrad"]), "does not explain text"),
        (lambda: ns.Gradient()(bert(), SENTENCES), "does not explain text"),
        (lambda: ns.IntegratedGradients()(probabilities, SENTENCES), "embeddings"),
        (lambda: ns.BlackBox(lambda model, texts, target: [[1.0]])(bert(), SENTENCES), "each word"),
        (lambda: ns.Threat(0.1, synonyms={"film": "movie"}), "list of words"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ns.InputError, match=message):
        call()
