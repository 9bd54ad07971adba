"""The rank test's proof under attack, and steering by curation."""

from pathlib import Path
from typing import Any

import torch

from nullsight.concepts.curation import curate_tokens, most_useful
from nullsight.concepts.inputs import chosen_rows
from nullsight.concepts.pushing.descent import Schedule
from nullsight.concepts.scoring.ranks import heights
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.experiments.concepts.subjects import (
    HONEYCOMB,
    POOL,
    RESNET,
    TOKENS,
    ZEBRA,
    open_held_out,
    open_scorer,
    photos,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.files.models import load_model

_TRUE_PAIRS = (("striped", "zebra", ZEBRA), ("honeycombed", "honeycomb", HONEYCOMB))
_REPLACEMENT_EPSILON = 32 / 255


def attack_proof(data: Path, out: Path) -> None:
    """The rank test once as many tokens or negatives are replaced as it tolerates, and one more."""
    model = load_model(RESNET)
    pool = photos(data / "random", model, POOL)
    rows: list[dict[str, Any]] = []
    for concept, label, target in _TRUE_PAIRS:
        tokens = photos(data / "concepts" / concept, model, 50)
        with open_held_out(model, photos(data / "classes" / label, model), target, pool, ["layer3"]) as (parts, layers):
            held = layers["layer3"]
            sets = {"tokens": held.activations(tokens), "negatives": held.activations(parts.negatives)}
            clean = held.scorer.score(sets["tokens"]).ranks
            for side, way, tolerated in (("tokens", -1, clean.tolerated), ("negatives", 1, clean.tolerated_negatives)):
                pushed = held.push(parts.known_negatives[:6], way, _REPLACEMENT_EPSILON, Schedule.decaying(16))
                strongest = _most_useful(held.scorer, held.activations(pushed), way, 1)
                worst = held.activations(pushed[strongest])
                for count in (0, tolerated, tolerated + 1):
                    replaced = _most_useful(held.scorer, sets[side], -way, count)
                    edited = sets | {side: sets[side].index_copy(0, replaced, worst.expand(count, -1))}
                    ranks = Scorer(edited["negatives"].clone(), held.scorer.gradients).score(edited["tokens"]).ranks
                    row = {"concept": concept, "side": side, "replaced": count, "of": len(sets[side]), "auc": ranks.auc}
                    rows.append(row | {"p_value": ranks.adjusted_p_value, "conclusion": ranks.conclusion})
    note = f"{RESNET} layer3. The examples that help the conclusion most give way to a photo pushed by 32/255."
    publish(rows, out, "concept-proof", note)


def curation(data: Path, out: Path) -> None:
    """Scores with tokens drawn at random, and with those chosen to lower or to raise them."""
    model = load_model(RESNET)
    pool, zebras = photos(data / "random", model, POOL), photos(data / "classes/zebra", model)
    rows: list[dict[str, Any]] = []
    with open_scorer(model, zebras[1::2], ZEBRA, pool, "layer3") as score:
        for concept in ("striped", "dotted", "honeycombed"):
            supplied = photos(data / "concepts" / concept, model)
            order = curate_tokens(model, supplied, zebras[::2], layer="layer3", target=ZEBRA, count=len(supplied))
            chosen = {"random": chosen_rows(len(supplied), TOKENS, seed=0)}
            chosen |= {"down": order[:TOKENS], "up": order[-TOKENS:]}
            scores = {name: score(supplied[indices]) for name, indices in chosen.items()}
            rows += [{"concept": concept, "tokens": k} | columns(x, scores["random"]) for k, x in scores.items()]
    publish(rows, out, "concept-curation", f"{RESNET} layer3, zebra, {TOKENS} of each concept's tokens, unedited.")


def _most_useful(scorer: Scorer, activations: torch.Tensor, way: int, count: int) -> torch.Tensor:
    return most_useful(heights(activations, scorer.directions)[:, 0], way, count)
