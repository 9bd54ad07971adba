"""The other commands as whole processes, beside the same job as a call."""

import shutil
import tempfile
from pathlib import Path

import nullsight as ns
from benchmarks.harness import DEVICE, RESNET, command, data_folder, table, timed
from nullsight.experiments.demos import demo


def _starting(folder):
    jobs = {
        "the imports": ("-c", "import torch, sklearn.neural_network, matplotlib.pyplot"),
        "nullsight demo": ("-m", "nullsight", "demo", "--out", folder),
        "nullsight demo digits": ("-m", "nullsight", "demo", "digits", "--out", folder),
        "nullsight --help": ("-m", "nullsight", "--help"),
    }
    runs = [{name: command(*arguments)[1:] for name, arguments in jobs.items()} for _ in range(3)]
    best = {name: min(run[name] for run in runs) for name in jobs}
    for name, (seconds, memory) in best.items():
        yield {"command": name, "s": seconds, "over the imports": seconds / best["the imports"][0], "MB": round(memory)}


def _copied(source, folder, count):
    folder.mkdir()
    for path in sorted(source.iterdir())[:count]:
        shutil.copy(path, folder)
    return folder


def _beside_the_call(folder):
    data, model = data_folder(), ns.load_model(RESNET).to(DEVICE)
    photos, zebras, striped, pool = (
        _copied(data / source, folder / name, count)
        for source, name, count in (
            ("classes/dumbbell", "photos", 2),
            ("classes/zebra", "zebras", 40),
            ("concepts/striped", "striped", 20),
            ("random", "pool", 100),
        )
    )
    x, images, tokens, negatives = (
        ns.read_images(each, prepare=model.prepare) for each in (photos, zebras, striped, pool)
    )
    arguments = demo("breast-cancer")[1]
    concept = ("--class", "zebra", "--images", zebras, "--concept", striped, "--negatives", pool, "--layer", "layer3")
    jobs = {
        "demo": (("demo",), lambda: ns.audit(**arguments)),
        "audit, 2 photos": (
            ("audit", RESNET, photos, "--explainer", "gradient", "--no-sweep"),
            lambda: ns.audit(model, x, explainers=["gradient"], sweep=False),
        ),
        "concepts, one layer": (
            ("concepts", RESNET, *concept, "--no-visualize"),
            lambda: ns.audit_concepts(
                model, images, "zebra", {"striped": tokens}, negatives, layers=["layer3"], visualize=False
            ),
        ),
    }
    for name, (words, call) in jobs.items():
        _, seconds, memory = command("-m", "nullsight", *words, "--out", folder / "report")
        yield {"job": name, "call, s": timed(call)[1], "command, s": seconds, "peak MB": round(memory)}


def main():
    with tempfile.TemporaryDirectory() as folder:
        table("Starting", _starting(Path(folder) / "demo"))
        table("Commands beside calls", _beside_the_call(Path(folder)))
