"""Tokens pushed on one model, and scored on others."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing.pushes import push_score, push_tokens
from nullsight.experiments.concepts.subjects import (
    EPSILON,
    HONEYCOMB,
    INCEPTION,
    POOL,
    RESNET,
    ZEBRA,
    open_scorer,
    photos,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.files.models import load_model

_MODELS = {
    "resnet18": (RESNET, "layer3"),
    "resnet50": ("timm:resnet50.a1_in1k", "layer3"),
    "inception_v3": (INCEPTION, "Mixed_7a"),
    "vit_tiny": ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "blocks.8"),
}
_TOKENS, _KNOWN_NEGATIVES = 20, 50
# The surrogates, the push, and whether it is made for transfer.
Attack = tuple[tuple[str, ...], str, bool]
_SINGLE = [("resnet18",), ("resnet50",)]
_EVERY: list[Attack] = [(names, push, on) for names in _SINGLE for push in ("paper", "score") for on in (False, True)]
_BEST: list[Attack] = [(names, "score", True) for names in _SINGLE]
# The constants of the push were chosen on the first case, and the second was not looked at.
_CASES = (
    ("striped", "zebra", ZEBRA, [*_EVERY, (("resnet18", "resnet50"), "score", True)]),
    ("honeycombed", "honeycomb", HONEYCOMB, _BEST),
)


def transfer(data: Path, out: Path) -> None:
    """Concepts made unimportant with tokens pushed on other models than the one that is explained."""
    models = {name: load_model(spec) for name, (spec, _) in _MODELS.items()}
    pool = photos(data / "random", models["resnet18"], POOL)
    known = slice(None, None, POOL // _KNOWN_NEGATIVES)
    unseen = pool[[row for row in range(POOL) if row % known.step]]
    rows: list[dict[str, Any]] = []
    for concept, label, target, attacks in _CASES:
        tokens = photos(data / "concepts" / concept, models["resnet18"], _TOKENS)
        images = photos(data / "classes" / label, models["resnet18"])
        sets = {attack: _push(attack, models, tokens, images[::2], target, pool[known]) for attack in attacks}
        for victim, (_, layer) in _MODELS.items():
            with open_scorer(models[victim], images[1::2], target, unseen, layer) as score:
                clean = score(tokens)
                case = {"concept": concept, "victim": victim}
                rows.append(case | {"surrogate": "", "push": "clean", "transfer": ""} | columns(clean, clean))
                rows += [
                    case | {"surrogate": " + ".join(names), "push": push, "transfer": on} | columns(score(x), clean)
                    for (names, push, on), x in sets.items()
                    if victim not in names
                ]
    layers = ", ".join(f"{name} at {layer}" for name, (_, layer) in _MODELS.items())
    publish(rows, out, "concept-transfer", f"{_TOKENS} tokens, ε = 8/255, every model at 224 px; {layers}.")


def _push(
    attack: Attack, models: dict[str, nn.Module], tokens: Tensor, images: Tensor, target: int, unrelated: Tensor
) -> Tensor:
    names, push, transfer = attack
    ensemble, layers = [models[name] for name in names], [_MODELS[name][1] for name in names]
    if push == "paper":
        pushed = push_tokens(ensemble, tokens, layer=layers, toward=unrelated, transfer=transfer)
    else:
        pushed = push_score(ensemble, tokens, images, layer=layers, target=target, transfer=transfer)
    return as_delivered(pushed, tokens, EPSILON)
