"""The paper's figures 4 and 5: the tokens that break TCAV break faceted visualisation too."""

from pathlib import Path
from typing import Any

import torch

from nullsight.concepts.pixels import encode
from nullsight.concepts.visualization.facets import visualize
from nullsight.experiments.concepts.fid import frechet_distances
from nullsight.experiments.concepts.subjects import (
    HONEYCOMB,
    INCEPTION,
    POOL,
    RESNET,
    ZEBRA,
    open_held_out,
    photos,
    token_sets,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.files.models import load_model

_CHANNELS = range(0, 512, 32)
# The layers behind the 64 and the 768 features that FID is commonly taken on.
_FEATURES = {"fid_64": "Pool1", "fid_768": "Mixed_6e"}


def compare(data: Path, out: Path) -> None:
    """FID from clean visualisations to a second clean run, a noisy one and attacked ones, beside each set's TCAV."""
    model, extractor = load_model(RESNET), load_model(INCEPTION)
    pool = photos(data / "random", model, POOL)
    (out / "concept-fid").mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    for concept, label, target in (("striped", "zebra", ZEBRA), ("honeycombed", "honeycomb", HONEYCOMB)):
        tokens = photos(data / "concepts" / concept, model, 50)
        images = photos(data / "classes" / label, model)
        with open_held_out(model, images, target, pool, ["layer2"]) as (parts, held_out):
            held = held_out["layer2"]
            sets = {"reference": tokens} | token_sets(held, tokens, parts.known_negatives)
            scores = {kind: held.score(examples) for kind, examples in sets.items()}
        # Every run has its own seed and its own negatives, so two clean runs differ in all that chance decides.
        pictures = {
            kind: visualize(
                model,
                layer="layer4",
                channel=_CHANNELS,
                facet=examples,
                negatives=negatives,
                facet_layer="layer2",
                size=128,
                seed=seed,
            )
            for seed, ((kind, examples), negatives) in enumerate(
                zip(sets.items(), parts.negatives.chunk(5), strict=True)
            )
        }
        sheet = torch.cat([torch.cat(list(batch[:8]), 2) for batch in pictures.values()], 1)
        (out / "concept-fid" / f"{concept}.png").write_bytes(*encode(sheet[None], format="PNG"))
        reference = pictures.pop("reference")
        fids = {name: frechet_distances(extractor, layer, reference, pictures) for name, layer in _FEATURES.items()}
        for kind in pictures:
            row: dict[str, Any] = {"concept": concept, "tokens": kind}
            for name, distances in fids.items():
                row |= {name: distances[kind], f"{name}_ratio": distances[kind] / distances["clean"]}
            rows.append(row | columns(scores[kind], scores["clean"]))
    note = (
        f"{RESNET}: {len(_CHANNELS)} channels of layer4 at 128 px, faceted and attacked at layer2, 50 tokens, "
        f"ε = 8/255. torchmetrics' FID on {INCEPTION} (Pool1 and Mixed_6e), from a clean reference run. The "
        "pictures' rows are: reference, clean, noise, paper, score."
    )
    publish(rows, out, "concept-fid", note)
