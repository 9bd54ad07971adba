"""What a certificate for text covers, and who gets one."""

import unicodedata
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from sentences import SENTENCES, bag_of_words, bert, untrained

import nullsight as ns
from nullsight.core.runner import in_scope, provers
from nullsight.families.text.edits import Disguises, WordEdits
from nullsight.families.text.explainers.words import WordOcclusion
from nullsight.families.text.schema import to_texts
from nullsight.request import AuditRequest, resolve_audit

TEXT = "the lovely funny film is terrible"


def lengths(model, texts, target):
    return [[float(len(word)) for word in text.split()] for text in texts]


def explainer_for(name, model):
    plain = {"occlusion": ns.Occlusion(), "ig": ns.IntegratedGradients()}
    return plain.get(name) or ns.harden(ns.BlackBox(lengths), model, SENTENCES)


@pytest.mark.parametrize("name", ["occlusion", "hardened"])
@pytest.mark.parametrize("blank", "\u2800\ufffc\u200b\u17b4\xad\x00")
def test_two_words_joined_by_a_blank_get_the_stronger_ones_weight(name, blank):
    model, edited = bag_of_words(), TEXT.replace("lovely ", f"lovely{blank}")
    assert (model.predict_proba([edited]) == model.predict_proba([TEXT])).all()
    explainer = explainer_for(name, model)
    before = explainer(model, [TEXT])[0].tolist()
    assert explainer(model, [edited])[0].tolist() == [before[0], max(before[1:3], key=abs), *before[3:]]


@pytest.mark.parametrize("name", ["occlusion", "ig", "hardened"])
@pytest.mark.parametrize("control", "\x0b\x1c\x85")
def test_a_word_cut_by_an_erased_control_character_keeps_its_weight(name, control):
    text, edited = "a boringly dull film", f"a boring{control}ly dull film"
    assert bert().tokenizer(edited)["input_ids"] == bert().tokenizer(text)["input_ids"]
    explainer = explainer_for(name, bert())
    before = explainer(bert(), [text])[0].tolist()
    assert explainer(bert(), [edited])[0].tolist() == [*before[:2], 0, *before[2:]]


@dataclass(frozen=True, eq=False)
class Peeking(WordOcclusion):
    """Inherits the claim to read only tokens, and reads the string."""

    __module__ = "nullsight.plugin"

    def weigh(self, model, text, target):
        return torch.tensor([1.0 + 10 * word.count("\u200b") + (place == 1) for place, word in enumerate(text.split())])


def test_a_subclass_is_attacked_and_never_certified():
    result = ns.attack(bert(), SENTENCES, Peeking(), scope="symmetry")
    assert not result.certified.any()
    assert result.forged.any()


def test_only_the_exact_edit_space_has_a_proof():
    class Wider(Disguises):
        pass

    class WiderEdits(WordEdits):
        pass

    with resolve_audit(bert(), SENTENCES, AuditRequest(["occlusion"])) as setup:
        whole = setup.case("occlusion")
        case = in_scope(whole, "symmetry", whole.x)
        assert provers(case)
        for space in (Wider(**vars(case.space)), replace(case.space, share=0.5)):
            assert not provers(replace(case, space=space))
        assert not provers(in_scope(replace(whole, space=WiderEdits(**vars(whole.space))), "symmetry", whole.x))


def test_a_sentence_that_its_tokens_do_not_spell_is_not_certified():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "▁good", "▁film", "s"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    pipeline = untrained(transformers.T5Config(vocab_size=len(tokenizer), **sizes), tokenizer)
    texts = ["a good film", "a good film?s"]
    assert ns.attack(pipeline, texts, "occlusion", scope="symmetry").certified.tolist() == [True, False]
    certificate = ns.certify(pipeline, texts, "occlusion")
    assert ((certificate.upper - certificate.lower).amax(1) < 1).tolist() == [True, False]


@pytest.mark.parametrize("model", [bert, lambda: bag_of_words(strip_accents="unicode")], ids=["bert", "vectoriser"])
def test_random_edits_wear_every_kind_of_disguise_and_leave_a_certified_explanation_alone(model):
    with resolve_audit(model(), [TEXT] * 150, AuditRequest(["occlusion"])) as setup:
        whole = setup.case("occlusion")
        case = in_scope(whole, "symmetry", whole.x)
        drawn = case.space.sample(case.x, case.draws(0))
        assert case.space.contains(case.x, drawn).all()
        assert torch.equal(drawn, case.space.sample(case.x, case.draws(0)))
    texts = to_texts(drawn)
    assert TEXT not in texts
    categories = {unicodedata.category(character) for text in texts for character in text if character != " "}
    assert {"Cc", "Cf", "Mn", "Lu", "Zs"} <= categories
    assert any(text.count(" ") < TEXT.count(" ") for text in texts)
    assert any("\u0300" <= mark < "\u034f" for text in texts for mark in unicodedata.normalize("NFD", text))
    torch.testing.assert_close(ns.Occlusion()(model(), texts), ns.Occlusion()(model(), [TEXT] * 150))
