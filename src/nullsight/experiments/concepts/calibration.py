"""How often random photos, posing as a concept, are called significant."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.concepts.scoring.significance import ALPHA
from nullsight.experiments.concepts.setup import RESNET, TOKENS, ZEBRA, photos, publish
from nullsight.models.loading.files import load_model

_DRAWS = 400
_NEGATIVES = 200


def simulate(data: Path, out: Path) -> None:
    """The false-positive rates of the permutation test and of the paper's t-test, by layer and over all layers."""
    model = load_model(RESNET)
    pool, zebras = photos(data / "random", model, 600), photos(data / "classes/zebra", model)
    with open_reader(model, pool) as reader:
        layers = resolve_layers(reader, None, pool)
        taps = list(layers.values())
        spans = list(map(_in_span, reader.activations(taps, pool), reader.class_gradients(taps, zebras, ZEBRA)))
    generator = torch.Generator().manual_seed(0)
    found = torch.zeros(_DRAWS, len(layers), 3, dtype=torch.float64)
    for draw in range(_DRAWS):
        tokens, negatives = torch.randperm(len(pool), generator=generator)[: TOKENS + _NEGATIVES].tensor_split([TOKENS])
        for place, (values, gradients) in enumerate(spans):
            scorer = Scorer(values[negatives], [gradients], tests=len(layers), permutations=299, seed=draw)
            score = scorer.score(values[tokens])
            found[draw, place] = found.new_tensor([score.p_value, score.t_test_p_value, score.adjusted_p_value])
    hits = (found <= ALPHA).double()
    rows: list[dict[str, Any]] = [
        {"layer": name, "permutation_test": float(rates[0]), "t_test": float(rates[1])}
        for name, rates in zip(layers, hits.mean(0), strict=True)
    ]
    anywhere = hits.amax(1).mean(0).tolist()
    rows.append({"layer": "any, uncorrected", "permutation_test": anywhere[0], "t_test": anywhere[1]})
    rows.append({"layer": "any, corrected", "permutation_test": anywhere[2]})
    note = (
        f"{RESNET}, zebra: the share of {_DRAWS} draws with p ≤ {ALPHA}. Each takes {TOKENS} random photos as the "
        f"concept and {_NEGATIVES} others as the pool, with 70 runs and 299 permutations."
    )
    publish(rows, out, "concept-calibration", note)


def _in_span(activations: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Both in an orthonormal basis of the activations' span, which holds every CAV: the same scores, far sooner."""
    basis, coordinates = torch.linalg.qr(activations.T)
    return coordinates.T.contiguous(), gradients @ basis
