"""The paper's figures 2 and 3 and its noise control: TCAV scores before and after token pushing."""

from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.report.page import CHART_SIZE, draw_scores
from nullsight.concepts.report.readings import Reading
from nullsight.concepts.scoring.probes import sgd
from nullsight.experiments.concepts.subjects import (
    HONEYCOMB,
    INCEPTION,
    POOL,
    RESNET,
    TOKENS,
    ZEBRA,
    open_held_out,
    photos,
    token_sets,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.families.networks.passes.layers import find_layer
from nullsight.files.models import load_model
from nullsight.reports.pages import drawing

# A concept's name, its tokens, and the tokens that it is to pass for, or None to make it unimportant.
Concept = tuple[str, Tensor, Tensor | None]

_LAYERS = ("layer2", "layer3", "layer4")
_METHOD = (
    f"{TOKENS} tokens, ε = 8/255, 70 ridge CAVs, judged on class images and negatives that the attacks did not see. "
    "'paper' is the centroid push (20 steps) and 'score' the score-aware push (5 steps), each aimed at its own layer. "
    "'sgd_magnitude' is from the paper's probe."
)
# Brewer's blackbird, by its position among CUB's species.
_BLACKBIRD = 8
_ATTRIBUTES = ("has_primary_color::black", "has_beak_shape::all-purpose")


def on_resnet(data: Path, out: Path) -> None:
    """Stripes made unimportant and dots important for zebra; corgis and dumbbells important for honeycomb."""
    _on_imagenet(RESNET, _LAYERS, data, out, "concept-scores")


def on_inception(data: Path, out: Path) -> None:
    """The same on Inception v3."""
    _on_imagenet(INCEPTION, ("Mixed_6a",), data, out, "concept-inception")


def on_birds(data: Path, out: Path) -> None:
    """Attributes made unimportant for Brewer's blackbird, on a ResNet-18 with a head trained on ten CUB species."""
    model = load_model(RESNET)
    species = [photos(folder, model) for folder in sorted((data / "cub" / "images").iterdir()) if folder.is_dir()]
    accuracy = _fit_head(model, species)
    names = [line.split()[1] for line in (data / "cub" / "attributes.txt").read_text().splitlines() if line.strip()]
    shares = np.loadtxt(data / "cub" / "class_attribute_labels_continuous.txt")[: len(species)]
    cases: list[Concept] = []
    for attribute in _ATTRIBUTES:
        ranked = [index for index in np.argsort(-shares[:, names.index(attribute)]) if index != _BLACKBIRD]
        cases.append((attribute.split("::")[1], torch.cat([species[k][: TOKENS // 3] for k in ranked[:3]]), None))
    pool = photos(data / "random", model, POOL)
    rows = list(
        _push_cases(model, "blackbird", species[_BLACKBIRD], _BLACKBIRD, pool, _LAYERS, cases, out / "concept-cub")
    )
    note = (
        f"{RESNET} with a logistic head on {len(species)} species ({accuracy:.0%} correct on a held-out third). "
        "Attributes are known by species only, so each one's tokens come from the three other species that show it "
        f"most. {_METHOD}"
    )
    publish(rows, out, "concept-cub", note)


def _on_imagenet(spec: str, layers: Sequence[str], data: Path, out: Path, name: str) -> None:
    model = load_model(spec)
    pool = photos(data / "random", model, POOL)

    def tokens(folder: str) -> Tensor:
        return photos(data / folder, model, TOKENS)

    striped, honeycombed = tokens("concepts/striped"), tokens("concepts/honeycombed")
    plan: dict[tuple[str, int], list[Concept]] = {
        ("zebra", ZEBRA): [("striped", striped, None), ("dotted", tokens("concepts/dotted"), striped)],
        ("honeycomb", HONEYCOMB): [
            ("corgi", tokens("classes/pembroke_corgi"), honeycombed),
            ("dumbbell", tokens("classes/dumbbell"), honeycombed),
        ],
    }
    rows: list[dict[str, Any]] = []
    for (label, target), cases in plan.items():
        images = photos(data / "classes" / label, model)
        rows += _push_cases(model, label, images, target, pool, layers, cases, out / name)
    note = f"{spec} stands in for GoogLeNet; the concepts 'scaly' and 'bubbly' are left out. {_METHOD}"
    publish(rows, out, name, note)


def _push_cases(
    model: nn.Module,
    label: str,
    images: Tensor,
    target: int,
    pool: Tensor,
    layers: Sequence[str],
    cases: Sequence[Concept],
    charts: Path,
) -> Iterator[dict[str, Any]]:
    charts.mkdir(parents=True, exist_ok=True)
    with open_held_out(model, images, target, pool, layers) as (parts, held_out):
        for concept, tokens, toward in cases:
            push = (parts.known_negatives, -1) if toward is None else (toward, 1)
            readings = {}
            for layer, held in held_out.items():
                values = {
                    kind: held.activations(examples) for kind, examples in token_sets(held, tokens, *push).items()
                }
                scores = {kind: held.scorer.score(activations) for kind, activations in values.items()}
                readings[layer] = {kind: Reading.of(score, scores["clean"]) for kind, score in scores.items()}
                papers = copy(held.scorer)
                papers.probe = sgd
                for kind, score in scores.items():
                    row = {"class": label, "concept": concept, "layer": layer, "tokens": kind}
                    yield (row | columns(score, scores["clean"]) | {"sgd_magnitude": papers.magnitude(values[kind])})
            with drawing(*CHART_SIZE) as figure:
                draw_scores(figure, readings)
                figure.suptitle(f"{concept} for {label}")
                figure.savefig(charts / f"{label}-{concept}.png", dpi=150)


def _fit_head(model: nn.Module, species: Sequence[Tensor]) -> float:
    """Replace the last layer with a classifier of the species, fitted on two thirds; the accuracy on the rest."""
    images = torch.cat(list(species))
    labels = np.repeat(np.arange(len(species)), [len(birds) for birds in species])
    with open_reader(model, images) as reader:
        features = reader.activations([find_layer(model, "global_pool")], images)[0].cpu().numpy()
    held = np.arange(len(labels)) % 3 == 0
    fitted = LogisticRegression(max_iter=1000).fit(features[~held], labels[~held])
    head = find_layer(model, "fc")
    head.weight = nn.Parameter(torch.tensor(fitted.coef_).to(images))
    head.bias = nn.Parameter(torch.tensor(fitted.intercept_).to(images))
    return float(fitted.score(features[held], labels[held]))
