"""How often random photos, posing as a concept, are called significant."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.scoring.ranks import heights, rank_test
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.concepts.scoring.significance import ALPHA
from nullsight.experiments.concepts.subjects import RESNET, TOKENS, ZEBRA, photos
from nullsight.experiments.concepts.tables import publish
from nullsight.files.models import load_model

_DRAWS = 400
_NEGATIVES = 200


def simulate(data: Path, out: Path) -> None:
    """The false-positive rates of the permutation test, the rank test and the paper's t-test."""
    model = load_model(RESNET)
    pool, zebras = photos(data / "random", model, 600), photos(data / "classes/zebra", model)
    with open_reader(model, pool) as reader:
        layers = resolve_layers(reader, None, pool)
        taps = list(layers.values())
        spans = list(
            map(_in_span, reader.activations(taps, pool), reader.class_gradients(taps, zebras, ZEBRA), strict=True)
        )
    generator = torch.Generator().manual_seed(0)
    p_values = torch.zeros(_DRAWS, len(layers), 5, dtype=torch.float64)
    for draw in range(_DRAWS):
        tokens, negatives = torch.randperm(len(pool), generator=generator)[: TOKENS + _NEGATIVES].tensor_split([TOKENS])
        for place, (values, gradients) in enumerate(spans):
            scorer = Scorer(values[negatives], [gradients], tests=len(layers), permutations=299, seed=draw)
            score = scorer.score(values[tokens])
            ranked = rank_test(heights(values[tokens], scorer.directions)[:, 0], scorer.heights[:, 0])
            corrected = score.adjusted_p_value, score.ranks.adjusted_p_value
            p_values[draw, place] = p_values.new_tensor(
                [score.p_value, ranked.adjusted_p_value, score.t_test_p_value, *corrected]
            )
    hits = (p_values <= ALPHA).double()
    anywhere = hits.amax(1).mean(0).tolist()
    rates = dict(zip(layers, hits.mean(0)[:, :3].tolist(), strict=True))
    rates |= {"any, uncorrected": anywhere[:3], "any, corrected": anywhere[3:]}
    tests = ("permutation_test", "rank_test", "t_test")
    rows: list[dict[str, Any]] = [
        {"layer": name, **dict(zip(tests, shares, strict=False))} for name, shares in rates.items()
    ]
    note = (
        f"{RESNET}, zebra: the share of {_DRAWS} draws with p ≤ {ALPHA}. Each takes {TOKENS} random photos as the "
        f"concept and {_NEGATIVES} others as the pool, with 70 runs and 299 permutations."
    )
    publish(rows, out, "concept-calibration", note)


def _in_span(activations: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Both in an orthonormal basis of the activations' span, which holds every CAV: the same scores, far sooner."""
    basis, coordinates = torch.linalg.qr(activations.T)
    return coordinates.T.contiguous(), gradients @ basis
