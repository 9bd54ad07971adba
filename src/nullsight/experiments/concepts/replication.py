"""Why stripes do not speak for zebra in the middle of Inception v3."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.concepts.activations.reader import by_channel, open_reader
from nullsight.concepts.scoring.ranks import heights, rank_test
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.experiments.concepts.subjects import INCEPTION, ZEBRA, photos
from nullsight.experiments.concepts.tables import publish
from nullsight.families.networks.passes.layers import find_layer
from nullsight.files.models import load_model

_BLOCKS = [f"Mixed_{name}" for name in ("5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c")]


def by_block(data: Path, out: Path) -> None:
    """Striped for zebra at every block of Inception v3, with and without pooling over positions."""
    model = load_model(INCEPTION)
    zebras = photos(data / "classes/zebra", model)
    examples = photos(data / "concepts/striped", model, 50), photos(data / "random", model, 150)
    rows: list[dict[str, Any]] = []
    with open_reader(model, zebras) as reader:
        taps = [find_layer(model, name) for name in _BLOCKS]
        by_layer = reader.class_gradients(taps, zebras, ZEBRA), *(reader.activations(taps, x) for x in examples)
        for name, tap, *sets in zip(_BLOCKS, taps, *by_layer, strict=True):
            shape = reader.sample(tap, zebras).shape[1:]
            pooled = [by_channel(flat.view(-1, *shape)).mean(2) for flat in sets]
            rows += [{"layer": name, "pooled": variant is pooled} | _measure(*variant) for variant in (sets, pooled)]
    note = f"{INCEPTION} at 299 px, 50 tokens, 150 negatives. The two AUCs are from two halves of the zebras."
    publish(rows, out, "concept-replication", note)


def _measure(gradients: Tensor, tokens: Tensor, negatives: Tensor) -> dict[str, float]:
    halves = torch.stack([gradients[::2].mean(0), gradients[1::2].mean(0)])
    first, second = map(rank_test, heights(tokens, halves).T, heights(negatives, halves).T, strict=True)
    score = Scorer(negatives, [gradients]).score(tokens)
    return {
        "replication": score.replication,
        "magnitude_over_chance": score.magnitude / score.chance,
        "p_value": score.p_value,
        "auc": first.auc,
        "other_auc": second.auc,
    }
