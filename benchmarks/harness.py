"""Timing, memory, tables and the models that the benchmarks share."""

import gc
import os
import threading
import time
import warnings
from functools import cache
from pathlib import Path

import pandas as pd
import psutil
import torch
from torch import nn

import nullsight as ns
from nullsight.experiments import algebraic, datasets, training
from nullsight.models.guard import seeded

warnings.simplefilter("ignore")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def data_folder():
    if "NULLSIGHT_DATA" not in os.environ:
        raise SystemExit("Set NULLSIGHT_DATA to the folder of data sets; docs/papers.md describes it.")
    return Path(os.environ["NULLSIGHT_DATA"])


def timed(job, *, patience=0.6):
    """The result and the best time of as many runs as fit in `patience` seconds; at least one."""
    best, spent = float("inf"), 0.0
    while spent < patience:
        start = time.perf_counter()
        result = job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        took = time.perf_counter() - start
        best, spent = min(best, took), spent + took
    return result, best


def measured(job, **options):
    """`timed`, and the peak resident memory above what was in use before, in MB."""
    gc.collect()
    process, done = psutil.Process(), threading.Event()
    peak = [before := process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            peak.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result, seconds = timed(job, **options)
    finally:
        done.set()
        watcher.join()
    return result, seconds, (max(peak) - before) / 2**20


def table(title, rows):
    """Print rows as Markdown, and return that text."""
    frame = (
        pd.DataFrame(rows)
        .map(lambda value: f"{value:.3g}" if isinstance(value, float) else str(value))
        .replace("nan", "")
    )
    lines = [list(frame.columns), ["---"] * frame.shape[1], *frame.to_numpy().tolist()]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"\n### {title}\n\n{text}", flush=True)
    return text


def error(found, expected):
    found, expected = (torch.as_tensor(each).detach().double().cpu() for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


@cache
def _data(name):
    return (
        datasets.breast_cancer()
        if name == "breast-cancer"
        else datasets.flows(data_folder())
        if name == "flows"
        else datasets.digits(data_folder(), name)
    )


def _gelu():
    return nn.Sequential(nn.Linear(784, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))


_OTHERS = {
    "breast-cancer wide": (lambda: training.mlp(30, 128, 64, 2), 400),
    "flows wide": (lambda: training.mlp(23, 128, 64, 7), 2000),
    "mnist wide": (lambda: training.mlp(784, 1024, 10), 600),
    "mnist cnn": (training.cnn, 1000),
    # Never used while the searches were tuned.
    "fashion-mnist gelu": (_gelu, 1500),
}


@cache
def trained(name):
    """A model, its test rows and its training rows. A bare data set's name gives the paper's narrow MLP."""
    if name in _OTHERS:
        data, (build, steps) = _data(name.split()[0]), _OTHERS[name]
        shape = (-1, 1, 28, 28) if name.endswith("cnn") else (-1, data.train_x.shape[1])
        model = training.train(build, data.train_x.view(shape), data.train_y, steps=steps)
    else:
        model, data = algebraic.paper_model(name, Path() if name == "breast-cancer" else data_folder())
        shape = (-1, data.train_x.shape[1])
    return model.to(DEVICE), data.test_x.view(shape).to(DEVICE), data.train_x.view(shape)[:10_000].to(DEVICE)


@cache
def pretrained(name, count):
    """A timm model, and photos that were not used while the searches were tuned."""
    model = ns.load_model(f"timm:{name}").to(DEVICE)
    paths = [path for index, path in enumerate(sorted((data_folder() / "random").iterdir())) if index % 240 != 5]
    with seeded(1):
        chosen = [paths[index] for index in torch.randperm(len(paths))[20 : 20 + count]]
    return model, ns.read_images(chosen, prepare=model.prepare).to(DEVICE)


RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
