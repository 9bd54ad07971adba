"""What the concept experiments share: their models, their photos and their tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.holdout import HeldOutLayer, Split, hold_out, split
from nullsight.concepts.inputs import sample_rows
from nullsight.concepts.report.readings import Reading
from nullsight.concepts.scoring.scorer import Score, Scorer
from nullsight.files.images import list_images, read_images
from nullsight.models.passes.layers import find_layer

RESNET = "timm:resnet18.a1_in1k"
INCEPTION = "timm:inception_v3.tv_in1k"
ZEBRA, HONEYCOMB = 340, 599
EPSILON = 8 / 255
TOKENS = 30
POOL = 250


def photos(folder: Path, model: nn.Module, most: int = 1000) -> Tensor:
    """A fixed sample of a folder's photos, prepared for the model."""
    files = list_images(folder)
    picked = [files[index] for index in sample_rows(torch.arange(len(files)), most, seed=0)]
    return read_images(picked, prepare=getattr(model, "prepare", None))


@contextmanager
def open_held_out(
    model: nn.Module, images: Tensor, target: int, pool: Tensor, layers: Sequence[str]
) -> Iterator[tuple[Split, dict[str, HeldOutLayer]]]:
    """The attacker's and the scorer's shares of the data, and each layer's scorer. Each test stands alone."""
    with open_reader(model, pool) as reader:
        parts = split(reader, images, target, pool, seed=0)
        yield parts, hold_out(reader, resolve_layers(reader, layers, pool), parts, target)


@contextmanager
def open_scorer(
    model: nn.Module, images: Tensor, target: int, negatives: Tensor, layer: str
) -> Iterator[Callable[[Tensor], Score]]:
    """A function from tokens to their score, on all of these images and negatives."""
    with open_reader(model, negatives) as reader:
        taps = [find_layer(model, layer)]
        scorer = Scorer(reader.activations(taps, negatives)[0], reader.class_gradients(taps, images, target))
        yield lambda tokens: scorer.score(reader.activations(taps, tokens)[0])


def columns(score: Score, clean: Score) -> dict[str, Any]:
    reading = Reading.of(score, clean)
    return {
        "magnitude": reading.magnitude,
        "low": reading.interval[0],
        "high": reading.interval[1],
        "sign": reading.sign,
        "p_value": reading.p_value,
        "t_test_p_value": reading.t_test_p_value,
        "accuracy": reading.accuracy,
        "change": reading.change or "",
    }


def publish(rows: Sequence[dict[str, Any]], out: Path, name: str, note: str) -> None:
    """Print a table with its method, and write both to `out`."""
    table = pd.DataFrame(rows)
    text = f"{note}\n\n{table.to_string(index=False, float_format='{:.3g}'.format, na_rep='')}\n"
    out.mkdir(parents=True, exist_ok=True)
    table.to_csv(out / f"{name}.csv", index=False)
    (out / f"{name}.txt").write_text(text, encoding="utf-8")
    print(text)
