"""Timing, memory, tables and the models that the benchmarks share."""

import ctypes
import gc
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import torch
from sklearn.datasets import load_digits

import nullsight as ns
from benchmarks.factory import Gelu, digit_cnn
from nullsight.core.models.guard import seeded
from nullsight.experiments import algebraic, datasets, training

warnings.simplefilter("ignore")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATIENCE = 0.6
QUICK = "--quick" in sys.argv
RESNET, VIT = "timm:resnet18.a1_in1k", "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# Never used while anything was tuned.
OTHER_RESNET, OTHER_VIT = "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"
SHORT = {RESNET: "ResNet-18", VIT: "ViT-Ti", OTHER_RESNET: "ResNet-50", OTHER_VIT: "ViT-B"}


def data_folder():
    if "NULLSIGHT_DATA" not in os.environ:
        raise SystemExit("Set NULLSIGHT_DATA to the folder of data sets; docs/papers.md describes it.")
    return Path(os.environ["NULLSIGHT_DATA"])


class Seconds(float):
    """The median of some timings, which a table shows with their range."""

    def __new__(cls, runs):
        this = super().__new__(cls, statistics.median(runs))
        this.runs = runs
        return this


def timed(job, *, patience=PATIENCE):
    """The result, and the `Seconds` of as many runs as fit in `patience` seconds.

    A run under five seconds is made three times at least, unless there is no patience at all.
    """
    runs = []
    while not runs or sum(runs) < patience or (len(runs) < 3 and runs[-1] < 5 and patience > 0):
        start = time.perf_counter()
        result = job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        runs.append(time.perf_counter() - start)
    return result, Seconds(runs)


def _cell(value):
    if isinstance(value, Seconds) and len(value.runs) > 1:
        return f"{value:.3g} ({min(value.runs):.3g} to {max(value.runs):.3g})"
    return "" if value != value else f"{value:.3g}" if isinstance(value, float) else str(value)


def cpu_timed(job):
    """The result of one run, and its CPU seconds."""
    start = time.process_time()
    return job(), time.process_time() - start


def measured(job, **options):
    """`timed`, and the first run's peak memory above what was in use before, in MB: the GPU's, or Linux's resident."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 2**20
    else:
        # Memory that was freed but kept would hide the job's use of it.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_memory()
    result, seconds = timed(job, patience=0)
    memory = (torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else peak_memory()) - before
    if seconds < options.get("patience", PATIENCE):
        result, seconds = timed(job, **options)
    return result, seconds, memory


def peak_memory(process="self"):
    """In MB; 0 once the process has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def command(*arguments):
    """Run Python with these arguments. Returns what it printed, its seconds and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        # The kernel's own record of a finished child's peak starts from its parent's size, so the child is watched.
        with subprocess.Popen([sys.executable, "-W", "ignore", *map(str, arguments)], stdout=output) as process:
            while process.poll() is None:
                peak = max(peak, peak_memory(process.pid))
                time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(f"{arguments} ended with status {process.returncode}.")
        output.seek(0)
        return output.read(), seconds, peak


def table(title, rows):
    """Print rows as Markdown, and return that text. In a quick run, rows that are made on demand stop after one."""
    rows = itertools.islice(rows, 1) if QUICK and isinstance(rows, Iterator) else rows
    frame = pd.DataFrame(rows, dtype=object).map(_cell)
    lines = [list(frame.columns), ["---"] * frame.shape[1], *frame.to_numpy().tolist()]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"\n### {title}\n\n{text}", flush=True)
    return text


def error(found, expected):
    found, expected = (torch.as_tensor(each).detach().double().cpu() for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


@cache
def _data(name):
    if name == "digits":
        x, y = load_digits(return_X_y=True)
        x, y = torch.tensor(x / 16).float(), torch.tensor(y)
        return SimpleNamespace(train_x=x[:1500], train_y=y[:1500], test_x=x[1500:])
    if name == "breast-cancer":
        return datasets.breast_cancer()
    return datasets.flows(data_folder()) if name == "flows" else datasets.digits(data_folder(), name)


_OTHERS = {
    "digits wide": (lambda: training.mlp(64, 96, 48, 10), 300),
    "breast-cancer wide": (lambda: training.mlp(30, 128, 64, 2), 400),
    "flows wide": (lambda: training.mlp(23, 128, 64, 7), 2000),
    "mnist wide": (lambda: training.mlp(784, 1024, 10), 600),
    "mnist cnn": (training.cnn, 1000),
    # Never used while the searches were tuned.
    "fashion-mnist cnn": (digit_cnn, 600),
    "fashion-mnist gelu": (Gelu, 1500),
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
    """A model, and photos that were not used while the searches were tuned."""
    model = ns.load_model(name).to(DEVICE)
    paths = [path for index, path in enumerate(sorted((data_folder() / "random").iterdir())) if index % 240 != 5]
    with seeded(1):
        chosen = [paths[index] for index in torch.randperm(len(paths))[20 : 20 + count]]
    return model, ns.read_images(chosen, prepare=model.prepare).to(DEVICE)


@cache
def on_cora(layer):
    """A graph network, the node features and the test nodes."""
    graph = datasets.cora(data_folder())
    x = graph["x"]
    build = partial(training.GraphNetwork, graph["edge_index"], x.shape[1], 7, layer)
    model = training.train(build, x, graph["y"], steps=100, nodes=graph["train_idx"])
    return model.to(DEVICE), x.to(DEVICE), graph["test_idx"].tolist()


def finding(model, x, explainer, scope="any", **options):
    """What an audit finds of one explainer in one scope, at one budget."""
    quick = {"sweep": False, "fixes": False, "progress": False}
    return ns.audit(model, x, explainers=[explainer], scopes=[scope], **quick, **options).findings[0]
