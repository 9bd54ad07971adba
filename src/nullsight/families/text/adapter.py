"""Models of strings: Hugging Face classifiers, scikit-learn pipelines with a vectoriser, and functions."""

from typing import Any

from torch import nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.guard import placement
from nullsight.core.models.model import Model
from nullsight.core.models.original import Original
from nullsight.errors import Caution, InputError, require
from nullsight.families.tables.adapter import original_of, queried
from nullsight.families.tables.pipelines import flatten
from nullsight.families.text.readers import Reader, TextModel, Vectoriser, WordVectoriser
from nullsight.families.text.schema import TextSchema, is_text, text_schema
from nullsight.families.text.transformer import Decoding, TextClassifier, Tokeniser, describe_classifier

_VECTORISERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")
_WORD_RULES = {"analyzer": "word", "preprocessor": None, "tokenizer": None, "token_pattern": r"(?u)\b\w\w+\b"}


class Texts(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        if not any(kind.__module__ == "transformers.pipelines.base" for kind in type(subject).__mro__):
            return None
        if type(subject) is not require("transformers").TextClassificationPipeline:
            raise InputError(
                f"The model is a {type(subject).__name__}; of transformers' pipelines only 'text-classification' goes "
                "in as it is. Pass a function that gives the probabilities for a list of strings."
            )
        # A pipeline has no public way to read back the options that it was made with.
        options, function = subject._preprocess_params, subject._postprocess_params.get("function_to_apply")
        return describe_classifier(subject.model, subject.tokenizer, options, function and function.value)

    def things(self, described: nn.Module) -> str | None:
        return TextSchema.things if reads_text(described) else None

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not (reads_text(described) or is_text(data.inputs)):
            return None
        described = described if isinstance(described, Adapted) else Adapted(described)
        schema, body = text_schema(data.tables, placement(described)[1]), described.body
        if isinstance(body, TextClassifier):
            return _transformer(described, body, schema, data)
        if described.original is None and hasattr(body, "get_input_embeddings"):
            raise InputError(
                f"The {type(body).__name__} takes token ids, and came without its tokeniser. Pass "
                "transformers.pipeline('text-classification', model=model, tokenizer=tokenizer)."
            )
        subject: Any = body
        original = Original(body, schema, subject) if described.original is None else original_of(described, schema)
        model = queried(described, original, data)
        return model.extended(TextModel, reader=_reader(model.module, _vectoriser(described)))


def reads_text(described: nn.Module) -> bool:
    """Whether a model says that it takes strings. A function does not."""
    return isinstance(getattr(described, "body", described), TextClassifier) or _vectoriser(described) is not None


def _transformer(described: Adapted, classifier: TextClassifier, schema: TextSchema, data: Data) -> Model:
    full = sum(len(encoding.tokens.ids) == classifier.length for encoding in classifier.encode(list(data.inputs)))
    cut = f"The model reads {classifier.length} subwords, which {full} of the texts fill. Later words get no weight."
    return TextModel(
        Decoding(classifier),
        schema,
        described.task_of(classifier.body.config.num_labels),
        gradients=False,
        white_box=False,
        notes=(Caution(cut),) * bool(full),
        reader=Tokeniser(classifier),
    )


def _vectoriser(described: nn.Module) -> Any:
    """A first step of scikit-learn's own. A subclass may read a text in any way."""
    first = next(iter(flatten(getattr(described, "original", None))), None)
    own = type(first).__name__ in _VECTORISERS and type(first).__module__.startswith("sklearn.")
    return first if own else None


def _reader(module: nn.Module, vectoriser: Any) -> Reader:
    if vectoriser is None:
        return Reader(module)
    if all(getattr(vectoriser, name) == rule for name, rule in _WORD_RULES.items()) and not callable(
        vectoriser.strip_accents
    ):
        return WordVectoriser(module, vectoriser.build_preprocessor(), vectoriser.build_tokenizer())
    return Vectoriser(module, vectoriser.build_analyzer())
