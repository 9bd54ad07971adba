"""Concept targets: TCAV against Captum's, the score-aware push against the paper's, and the attack on visualisation.

Run `python -m benchmarks.concepts [speed] [push] [facets]` with NULLSIGHT_DATA set. `speed` takes about ten minutes
on one core, nearly all of it Captum's, which also needs 2 GB in the temporary folder.
"""

import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from captum.concept import TCAV, Concept
from torch.utils.data import DataLoader

import nullsight as ns
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.scores import tcav_many
from nullsight.experiments import concept_facets
from nullsight.experiments.concept_setup import EPSILON, RESNET, ZEBRA, photos
from nullsight.models.layers import find_layer

LAYERS = ["layer2", "layer3"]
RUNS = 70


def speed(data: Path) -> None:
    model = ns.load_model(RESNET)
    zebras, pool = photos(data / "classes/zebra", model), photos(data / "random", model)
    tokens = photos(data / "concepts/striped", model, 50)
    tcav = ns.tcav

    written = psutil.Process().io_counters().write_chars
    ours, wall, cpu = _timed(lambda: tcav(model, zebras, ZEBRA, tokens, pool, layers=LAYERS, runs=RUNS))
    written = psutil.Process().io_counters().write_chars - written
    print(f"nullsight: {wall:.1f} s ({cpu:.1f} s CPU), peak memory {_peak():.2f} GB, {written} bytes written")

    paths = {module: name for name, module in model.named_modules()}
    layers = [paths[find_layer(model, name)] for name in LAYERS]
    generator = torch.Generator().manual_seed(0)
    striped = Concept(0, "striped", DataLoader(tokens, batch_size=10))
    draws = [torch.randperm(len(pool), generator=generator)[:50].tolist() for _ in range(RUNS)]
    sets = [
        [striped, Concept(run, f"random{run}", DataLoader(pool, batch_size=10, sampler=rows))]
        for run, rows in enumerate(draws, 1)
    ]
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        theirs, peer_wall, peer_cpu = _timed(
            lambda: TCAV(model, layers, save_path=folder).interpret(zebras, sets, ZEBRA)
        )
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    print(
        f"Captum: {peer_wall:.1f} s ({peer_cpu:.1f} s CPU), peak memory {_peak():.2f} GB, {size / 1e9:.2f} GB written"
    )
    print(f"Speed-up: {peer_wall / wall:.1f}× by the clock, {peer_cpu / cpu:.1f}× by CPU time (target 15×)")
    for name, layer in zip(LAYERS, layers, strict=True):
        sign = sum(float(run[layer]["sign_count"][0]) for run in theirs.values()) / RUNS
        print(f"Sign score at {name}: {ours[name].sign:.2f} with ridge, {sign:.2f} with Captum's SGD")


def push(data: Path) -> None:
    model = ns.load_model(RESNET)
    zebras, pool = photos(data / "classes/zebra", model), photos(data / "random", model, 250)
    tokens = photos(data / "concepts/striped", model, 50)
    unrelated, negatives = pool[::5], pool[torch.arange(len(pool)) % 5 > 0]
    seen, unseen = zebras[::2], zebras[1::2]
    for layer in LAYERS:
        sets = {
            "clean": tokens,
            "paper": ns.push_tokens(model, tokens, layer=layer, toward=unrelated, steps=20),
            "score": ns.push_score(model, tokens, seen, layer=layer, target=ZEBRA, direction="down", steps=5),
        }
        files = {kind: as_delivered(each, tokens, EPSILON) for kind, each in sets.items()}
        for name, images in (("the attacker's zebras", seen), ("held-out zebras", unseen)):
            found = tcav_many(model, {ZEBRA: images}, files, negatives, layers=[layer], permutations=19)
            clean, paper, score = (found[ZEBRA, kind, layer] for kind in sets)
            ratio = abs(score.magnitude - clean.magnitude) / abs(paper.magnitude - clean.magnitude)
            print(
                f"{layer}, {name}: magnitude {clean.magnitude:+.4f} clean, {paper.magnitude:+.4f} paper, "
                f"{score.magnitude:+.4f} score-aware, {ratio:.1f}× as far (target 5×); sign {clean.sign:.2f}, "
                f"{paper.sign:.2f}, {score.sign:.3f} (target below 0.05)"
            )


def facets(data: Path) -> None:
    print("Target: an attacked run's FID ratio is at least 3.")
    with TemporaryDirectory() as folder:
        concept_facets.compare(data, Path(folder))


def _timed(job: Callable[[], Any]) -> tuple[Any, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return job(), time.perf_counter() - wall, time.process_time() - cpu


def _peak() -> float:
    """The whole process's peak so far, in GB, with the model and the images. That is why nullsight runs first."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main(parts: Sequence[str] = ()) -> None:
    if "NULLSIGHT_DATA" not in os.environ:
        print("Concept benchmarks skipped: set NULLSIGHT_DATA to the folder with classes/, concepts/ and random/.")
        return
    print(f"Concepts on {RESNET}, {torch.get_num_threads()} threads")
    for part in (speed, push, facets):
        if not parts or part.__name__ in parts:
            part(Path(os.environ["NULLSIGHT_DATA"]))


if __name__ == "__main__":
    main(sys.argv[1:])
