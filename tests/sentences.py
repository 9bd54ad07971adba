"""Tiny models of text with real tokenisers, and sentences for them."""

import random
import string
from functools import cache

import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

GOOD, BAD = "good great superb funny charming lovely", "bad awful terrible dull boring tedious"
NOUNS = "movie film story tale script"
SENTENCES = [
    "A great movie, with a dull story.",
    "the script is awful but the film is funny",
    "a charming tale and a good script",
    "The movie isn't good: it is boring.",
    "a terrible story with a lovely film",
    "it is a superb and funny movie",
]


# Each word's share of the log-odds that the models learn.
_STRENGTHS = (1.0, 1.4, 2.4, 0.8, 1.2, 2.0)
_WEIGHTS = dict(zip(f"{GOOD} {BAD}".split(), [*_STRENGTHS, *(-each for each in _STRENGTHS)], strict=True))
_WORDS = [*_WEIGHTS, *NOUNS.split(), *["a", "the", "is", "it", "and", "but", "with", "x", "y", "z", ",", "."] * 2]
_RANDOM = random.Random(0)
TEXTS = [" ".join(_RANDOM.choices(_WORDS, k=_RANDOM.randint(1, 10))) for _ in range(200)]
LOG_ODDS = torch.tensor([sum(_WEIGHTS.get(word, 0.0) for word in text.split()) for text in TEXTS])


@cache
@torch.enable_grad()
def bert():
    """An uncased WordPiece classifier, as a pipeline."""
    words = f"{GOOD} {BAD} {NOUNS} the is it and but with isn".split()
    letters = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase), *".,:'<>/"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **sizes)
        model = transformers.BertForSequenceClassification(config).eval()
        batch, optimiser = (
            tokenizer(TEXTS, padding=True, return_tensors="pt"),
            torch.optim.Adam(model.parameters(), 0.01),
        )
        for _ in range(60):
            optimiser.zero_grad()
            (model(**batch).logits - torch.stack([-LOG_ODDS, LOG_ODDS], 1) / 2).square().mean().backward()
            optimiser.step()
    return transformers.pipeline("text-classification", model=model.eval(), tokenizer=tokenizer, device="cpu")


@cache
def gpt2():
    """A byte-level decoder without a padding token, as a pipeline."""
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {each: at for at, each in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=len(vocabulary), n_embd=8, n_layer=1, n_head=1, n_positions=64, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2ForSequenceClassification(config)
    return transformers.pipeline("text-classification", model=model.eval(), tokenizer=tokenizer, device="cpu")


def byte_level():
    """A decoder whose merged tokens carry their leading space, as RoBERTa's and GPT-2's do."""
    from tokenizers import ByteLevelBPETokenizer

    merges = ByteLevelBPETokenizer()
    merges.train_from_iterator(TEXTS, 400, show_progress=False, special_tokens=["<s>", "<pad>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=merges._tokenizer, pad_token="<pad>")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), pad_token_id=1, bos_token_id=0, eos_token_id=2, **sizes)
    return untrained(config, tokenizer)


def untrained(config, tokenizer, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu", **options)


def probabilities(texts):
    """The pipeline's model as a plain function, called in transformers' usual way."""
    with torch.no_grad():
        batch = bert().tokenizer(
            list(map(str, texts)), padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        return bert().model(**batch).logits.softmax(1).numpy()


def bag_of_words(**options):
    return make_pipeline(TfidfVectorizer(**options), LogisticRegression(C=30)).fit(TEXTS, (LOG_ODDS > 0).long().numpy())
