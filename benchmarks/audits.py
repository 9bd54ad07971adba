"""The default IG audit of a table beside Quantus, as a call and as a whole process; and as the data grows."""

import tempfile
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch

import nullsight as ns
from benchmarks.harness import command, measured, table, trained


def _files(folder, name, rows):
    """The factory's name, and the files of the model's weights and of the rows."""
    safetensors.torch.save_model(trained(name)[0], folder / "weights.safetensors")
    pd.DataFrame(rows.cpu()).add_prefix("c").to_csv(folder / "rows.csv", index=False)
    return name.replace("-", "_").replace(" ", "_"), folder / "weights.safetensors", folder / "rows.csv"


def _audit(factory, weights, rows, *options):
    model = (f"benchmarks.factory:{factory}", rows, "--weights", weights)
    return command("-m", "nullsight", "audit", *model, "--explainer", "ig", "--out", rows.parent / "report", *options)


def _against_quantus(folder):
    for name, count in (("breast-cancer", 189), ("mnist", 1000), ("flows wide", 1000), ("fashion-mnist gelu", 300)):
        model, test, _ = trained(name)
        x = test[:count]
        _, seconds, memory = measured(lambda model=model, x=x: ns.audit(model, x, explainers=["ig"], progress=False))
        files = _files(folder, name, x)
        _, whole, peak = _audit(*files)
        printed, peer_whole, peer_peak = command("-m", "benchmarks.sensitivity", *files)
        _, replay, _ = command(
            "-m", "nullsight", "verify", folder / "report", f"benchmarks.factory:{files[0]}", "--weights", files[1]
        )
        yield {
            "model": name,
            "rows": count,
            "call, s": seconds,
            "Quantus's": float(printed),
            "ratio": float(printed) / seconds,
            "MB": round(memory),
            "command, s": whole,
            "Quantus's script": peer_whole,
            "their ratio": peer_whole / whole,
            "peak MB": round(peak),
            "Quantus's peak": round(peer_peak),
            "verify, s": replay,
        }


def _growth(folder):
    _, test, train = trained("flows")
    rows = torch.cat([test, train]).repeat(7, 1)
    for count in (10_000, 100_000):
        files = _files(folder, "flows", rows[:count])
        _, seconds, memory = _audit(*files, "--rows", "all", "--no-sweep", "--epsilon", "0.1std")
        page = (folder / "report" / "report.html").stat().st_size
        yield {"rows": count, "seconds": seconds, "peak MB": round(memory), "page kB": page // 1000}


def main():
    with tempfile.TemporaryDirectory() as folder:
        table("The default IG audit beside Quantus's MaxSensitivity", _against_quantus(Path(folder)))
        table("nullsight audit as a CSV file grows", _growth(Path(folder)))
