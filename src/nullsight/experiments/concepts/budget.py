"""How little an attacker needs: a few tokens, a small ε, or only the negatives."""

from pathlib import Path

from nullsight.concepts.audit.attacks import mixed, smaller_budgets
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.experiments.concepts.subjects import (
    EPSILON,
    POOL,
    RESNET,
    TOKENS,
    ZEBRA,
    open_held_out,
    photos,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.files.models import load_model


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
