"""Tokenisers, pipelines and architectures are read as transformers runs them."""

import copy

import numpy as np
import pytest
import torch
import transformers
from sentences import BAD, GOOD, NOUNS, SENTENCES, TEXTS, bert, byte_level, untrained
from tokenizers.processors import TemplateProcessing

import nullsight as ns


def first_logit(pipeline, text):
    scores = pipeline([text], function_to_apply="none", top_k=None)[0]
    return next(entry["score"] for entry in scores if entry["label"] == "LABEL_0")


def architecture(name, **options):
    tokenizer = copy.deepcopy(bert().tokenizer)
    if name in ("Bart", "T5"):
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if name == "XLNet":
        # Its last token has a type of its own.
        template = TemplateProcessing("$A [CLS]:1", special_tokens=[("[CLS]", 2)])
        tokenizer.backend_tokenizer.post_processor = template
    halves = {f"{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    encoder = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes = {
        "Bart": {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.2, **halves},
        "T5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        "XLNet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.3},
        "Bert": {"initializer_range": 0.5, **encoder},
    }[name]
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    return untrained(getattr(transformers, f"{name}Config")(**ids, **sizes), tokenizer, **options)


@pytest.mark.parametrize("kind", ["pipeline", "hardened", "function", "hardened function"])
def test_occlusion_under_a_byte_level_tokeniser_is_the_fall_without_the_word(kind):
    pipeline, text = byte_level(), "the film\n\nis  a good story"
    shorter = [
        "film\n\nis  a good story",
        "the\n\nis  a good story",
        "the film  a good story",
        "the film\n\nis  good story",
        "the film\n\nis  a story",
        "the film\n\nis  a good",
    ]

    def function(texts):
        return np.array([first_logit(pipeline, text) for text in texts])

    model = ns.adapt(function, task="regression") if "function" in kind else pipeline
    explainer = ns.harden(ns.Occlusion(), model, [text]) if "hardened" in kind else ns.Occlusion()
    np.testing.assert_allclose(explainer(model, [text], target=0)[0], function([text]) - function(shorter), atol=1e-4)


def test_the_detector_does_not_count_spaces_that_the_model_reads():
    assert ns.detector(byte_level(), TEXTS)(["a good\n\nfilm  too"]) == 0


@pytest.mark.parametrize("name", ["Bart", "T5", "XLNet"])
def test_ig_equals_a_sum_along_the_path_through_the_table_of_tokens(name):
    """With distinct words, moving a word's row of the table moves that word wherever the model reads it."""
    pipeline, text = architecture(name), "the film is awful"
    model, batch = copy.deepcopy(pipeline.model), pipeline.tokenizer(text, return_tensors="pt")
    table, rows = model.get_input_embeddings().weight, batch["input_ids"][0, -5:-1]
    start, end = table[0].detach().clone(), table[rows].detach()
    expected = torch.zeros(4)
    for node, weight in zip(*np.polynomial.legendre.leggauss(20), strict=True):
        table.data[rows] = start + (node + 1) / 2 * (end - start)
        (slopes,) = torch.autograd.grad(model(**batch).logits[0, 1], table)
        expected += weight / 2 * (slopes[rows] * (end - start)).sum(1)
    assert expected.abs().max() > 1e-3
    attributions = ns.IntegratedGradients(steps=20)(pipeline, [text], target=1)[0]
    torch.testing.assert_close(attributions, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("XLNet", {}), ("Bert", {"add_special_tokens": False})])
def test_token_types_and_tokeniser_options_reach_the_model(name, options):
    pipeline = architecture(name, **options)
    fall = first_logit(pipeline, "a good film") - first_logit(pipeline, "a film")
    assert float(ns.Occlusion()(pipeline, ["a good film"], target=0)[0, 1]) == pytest.approx(fall, abs=1e-5)


@pytest.mark.parametrize(
    ("function", "problem"), [("sigmoid", None), ("none", None), ("softmax", "multi_label_classification")]
)
@pytest.mark.sampled
def test_witnesses_keep_the_scores_that_the_pipeline_gives(function, problem):
    pipeline = architecture("Bert", function_to_apply=function, top_k=None)
    pipeline.model.config.problem_type = problem
    words = f"{GOOD} {BAD} {NOUNS}".split()
    texts = [*SENTENCES, *(text for text in TEXTS if len(text.split()) > 5)][:30]
    result = ns.attack(
        pipeline, texts, "occlusion", ns.Threat(0.1, synonyms=dict.fromkeys(words, words), tolerance=0.05)
    )
    before, after = (
        np.array(
            [[entry["score"] for entry in sorted(row, key=lambda entry: entry["label"])] for row in pipeline(rows)]
        )
        for rows in (texts, result.inputs)
    )
    assert result.forged.any()
    assert np.abs(after - before).max() <= 0.05
    torch.testing.assert_close(result.drift, torch.from_numpy(np.abs(after - before).max(1)), rtol=0, atol=1e-5)
