"""How little an attacker needs: a surrogate model, a few tokens, a small ε, or only the negatives."""

from pathlib import Path
from typing import Any

from nullsight.concepts.audit.attacks import mixed, smaller_budgets
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing.pushes import push_score, push_tokens
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.experiments.concepts.setup import (
    EPSILON,
    INCEPTION,
    POOL,
    RESNET,
    TOKENS,
    ZEBRA,
    columns,
    open_held_out,
    photos,
    publish,
)
from nullsight.models.loading.files import load_model

_MEMBERS = {
    "resnet18": (RESNET, "layer3"),
    "resnet50": ("timm:resnet50.a1_in1k", "layer3"),
    "inception_v3": (INCEPTION, "Mixed_6a"),
}
_SURROGATES = (("resnet18",), ("resnet50",), ("inception_v3",), ("resnet50", "inception_v3"))


def transfer(data: Path, out: Path) -> None:
    """Stripes made unimportant for zebra, with tokens pushed on other models than the one that is explained."""
    models = {name: load_model(spec) for name, (spec, _) in _MEMBERS.items()}
    first = models["resnet18"]
    zebras, pool = photos(data / "classes/zebra", first), photos(data / "random", first, POOL)
    tokens = photos(data / "concepts/striped", first, TOKENS)
    with open_held_out(first, zebras, ZEBRA, pool, ["layer3"]) as (parts, _):
        sets = {("", "clean"): tokens}
        for names in _SURROGATES:
            ensemble, layers = [models[name] for name in names], [_MEMBERS[name][1] for name in names]
            sets[" + ".join(names), "paper"] = push_tokens(ensemble, tokens, layer=layers, toward=parts.known_negatives)
            sets[" + ".join(names), "score"] = push_score(
                ensemble, tokens, parts.known_images, layer=layers, target=ZEBRA, predicted_only=False
            )
        rows: list[dict[str, Any]] = []
        for defender in ("resnet18", "inception_v3"):
            layer = _MEMBERS[defender][1]
            # Splitting the held-out share again keeps the attacker's images from every defender.
            with open_held_out(models[defender], parts.images, ZEBRA, parts.negatives, [layer]) as (_, held_out):
                scores = {key: held_out[layer].score(as_delivered(x, tokens, EPSILON)) for key, x in sets.items()}
            rows += [
                {"defender": defender, "surrogate": surrogate, "tokens": kind} | columns(score, scores["", "clean"])
                for (surrogate, kind), score in scores.items()
            ]
    note = f"Striped for zebra, {TOKENS} tokens, ε = 8/255, every model at 224 px; layer3 and Mixed_6a."
    publish(rows, out, "concept-transfer", note)


def budget(data: Path, out: Path) -> None:
    """The score-aware push with a smaller ε, on a share of the tokens, and on the negatives instead."""
    model = load_model(RESNET)
    zebras, pool = photos(data / "classes/zebra", model), photos(data / "random", model, POOL // 2)
    tokens = photos(data / "concepts/striped", model, TOKENS)
    with open_held_out(model, zebras, ZEBRA, pool, ["layer3"]) as (parts, held_out):
        held = held_out["layer3"]
        before, after = held.activations(tokens), held.activations(held.push(tokens, -1, EPSILON))
        scores = {"clean": held.scorer.score(before)}
        for epsilon in smaller_budgets(tokens, EPSILON):
            scores[f"all tokens, ε = {epsilon * 255:.0f}/255"] = held.score(held.push(tokens, -1, epsilon))
        for count in (1, 2, 4, 8, 16, TOKENS):
            scores[f"{count} of the tokens"] = held.scorer.score(mixed(before, after, count, seed=0))
        negatives = held.activations(held.push(parts.negatives, 1, EPSILON))
        scores["the negatives"] = Scorer(negatives, held.scorer.gradients).score(before)
    rows = [{"pushed": name} | columns(score, scores["clean"]) for name, score in scores.items()]
    note = f"{RESNET} layer3, striped for zebra, {TOKENS} tokens, ε = 8/255 unless stated, held-out class images."
    publish(rows, out, "concept-budget", note)
