"""Whole audits: beside Quantus, through the command line, and as the data grows."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import safetensors.torch
import torch

import nullsight as ns
from benchmarks.harness import measured, table, timed, trained
from benchmarks.level_set import max_sensitivity


def _against_quantus():
    for name, rows in (("mnist", 1000), ("breast-cancer", 189), ("flows wide", 1000)):
        model, test, _ = trained(name)
        x = test[:rows]
        _, seconds, memory = measured(lambda model=model, x=x: ns.audit(model, x, explainers=["ig"], progress=False))
        _, peer = timed(lambda model=model, x=x: max_sensitivity(model, x, 0.05, batch_size=250))
        yield {
            "model": name,
            "rows": rows,
            "seconds": seconds,
            "Quantus": peer,
            "ratio": peer / seconds,
            "MB": round(memory),
        }


def _command(*arguments):
    """Seconds and peak memory in MB."""
    start = time.perf_counter()
    # The kernel's own record of a child's peak starts from its parent's size, so the child is watched.
    process, peak = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 2**20


def _command_line(folder):
    jobs = {
        "the imports": ("-c", "import torch, sklearn.neural_network, matplotlib.pyplot"),
        "nullsight demo": ("-m", "nullsight", "demo", "--out", folder),
        "nullsight --help": ("-m", "nullsight", "--help"),
    }
    times = {name: min(_command(*arguments)[0] for _ in range(3)) for name, arguments in jobs.items()}
    return [
        {"command": name, "seconds": seconds, "over the imports": seconds / times["the imports"]}
        for name, seconds in times.items()
    ]


def _growth(folder):
    model, test, train = trained("flows")
    safetensors.torch.save_model(model, folder / "weights.safetensors")
    rows = torch.cat([test, train]).cpu().repeat(7, 1)
    for count in (10_000, 100_000):
        pd.DataFrame(rows[:count]).add_prefix("c").to_csv(folder / "rows.csv", index=False)
        options = (
            "--weights",
            folder / "weights.safetensors",
            "--explainer",
            "ig",
            "--rows",
            "all",
            "--no-sweep",
            "--epsilon",
            "0.1std",
            "--out",
            folder,
        )
        seconds, memory = _command(
            "-m", "nullsight", "audit", "benchmarks.factory:flows_model", folder / "rows.csv", *options
        )
        yield {
            "rows": count,
            "seconds": seconds,
            "peak MB": round(memory),
            "page kB": (folder / "report.html").stat().st_size // 1000,
        }


def command_line():
    with tempfile.TemporaryDirectory() as folder:
        table("The command line", _command_line(Path(folder)))


def main():
    command_line()
    with tempfile.TemporaryDirectory() as folder:
        table("The default IG audit beside Quantus's MaxSensitivity", _against_quantus())
        table("nullsight audit as a CSV file grows", _growth(Path(folder)))
