"""What the concept experiments share: their models, their photos and their scorers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.concept import noisy
from nullsight.concepts.audit.holdout import HeldOutLayer, Split, hold_out, split
from nullsight.concepts.inputs import chosen_rows
from nullsight.concepts.scoring.scorer import Score, Scorer
from nullsight.families.networks.passes.layers import find_layer
from nullsight.files.images import list_images, read_images

RESNET = "timm:resnet18.a1_in1k"
INCEPTION = "timm:inception_v3.tv_in1k"
# ImageNet's class indices.
ZEBRA, HONEYCOMB = 340, 599
EPSILON = 8 / 255
TOKENS = 30
POOL = 250


def photos(folder: Path, model: nn.Module, most: int = 1000) -> Tensor:
    """A fixed sample of a folder's photos, prepared for the model."""
    files = list_images(folder)
    picked = [files[index] for index in chosen_rows(len(files), most, seed=0)]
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


def token_sets(held: HeldOutLayer, tokens: Tensor, toward: Tensor, way: int = -1) -> dict[str, Tensor]:
    """The tokens as they are, with noise, pushed `toward` others as in the paper, and with the score pushed."""
    return {
        "clean": tokens,
        "noise": noisy(tokens, EPSILON, seed=0),
        "paper": held.push_toward(tokens, toward, EPSILON),
        "score": held.push(tokens, way, EPSILON),
    }
