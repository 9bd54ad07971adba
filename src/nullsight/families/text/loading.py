"""Opening a Hugging Face classifier of text, by name or from a folder."""

from typing import Any

from nullsight.core.models.adapted import Adapted
from nullsight.errors import InputError, require
from nullsight.families.text.transformer import describe_classifier


def load_classifier(spec: str, trust: bool) -> Adapted | None:
    from nullsight.families.networks.loading import hub

    source, name = hub.locate(spec, trust=trust) or ("", "")
    if source != "transformers":
        return None
    library = require("transformers")
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    if not hasattr(config, "vocab_size") or hasattr(config, "vision_config"):
        return None
    if "ForSequenceClassification" not in (kind := (config.architectures or [type(config).__name__])[0]):
        raise InputError(f"{name} is a {kind}; expected a sequence classifier, which gives logits for a whole text.")
    body = hub.load_weighted(library.AutoModelForSequenceClassification, name, trust=trust)
    return describe_classifier(body, _tokeniser(library, name, trust=trust))


def _tokeniser(library: Any, name: str, *, trust: bool) -> Any:
    tokeniser = library.AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    # Without its files, transformers makes one that knows only the special tokens.
    if len(tokeniser) <= len(tokeniser.all_special_tokens):
        raise InputError(f"{name} has no tokeniser. Save it beside the model with tokenizer.save_pretrained.")
    return tokeniser
