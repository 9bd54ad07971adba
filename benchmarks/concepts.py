"""An audit's cost, TCAV beside Captum's, the score-aware push beside the paper's, and the attack on visualisation."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from captum.concept import TCAV, Concept
from torch.utils.data import DataLoader

import nullsight as ns
from benchmarks.harness import DEVICE, OTHER_RESNET, RESNET, SHORT, VIT, cpu_timed, data_folder, measured, table
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.scoring.tcav import tcav_many
from nullsight.experiments.concepts import facets
from nullsight.experiments.concepts.subjects import EPSILON, ZEBRA, photos
from nullsight.families.networks.passes.layers import find_layer

LAYERS = ["layer2", "layer3"]


def _subject(name, size, negatives):
    """A model, its zebras, `size` striped tokens and a pool of negatives."""
    model, data = ns.load_model(name), data_folder()
    zebras, tokens = (photos(data / each, model, size) for each in ("classes/zebra", "concepts/striped"))
    return model.to(DEVICE), zebras.to(DEVICE), tokens.to(DEVICE), photos(data / "random", model, negatives).to(DEVICE)


def _speed(name, layers, size, runs, negatives):
    model, zebras, tokens, pool = _subject(name, size, negatives)
    ours, seconds, memory = measured(lambda: ns.tcav(model, zebras, ZEBRA, tokens, pool, layers=layers, runs=runs))
    names = {module: path for path, module in model.named_modules()}
    paths = [names[find_layer(model, layer)] for layer in layers]
    generator = torch.Generator().manual_seed(0)
    striped = Concept(0, "striped", DataLoader(tokens, batch_size=10))
    draws = [torch.randperm(len(pool), generator=generator)[:size].tolist() for _ in range(runs)]
    sets = [
        [striped, Concept(run, f"random{run}", DataLoader(pool, batch_size=10, sampler=rows))]
        for run, rows in enumerate(draws, 1)
    ]
    with TemporaryDirectory() as folder:
        peer = TCAV(model, paths, save_path=folder)
        theirs, slow, peer_memory = measured(lambda: peer.interpret(zebras, sets, ZEBRA), patience=0)
        written = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {
        "model": SHORT[name],
        "sets": f"{runs} of {size}, from {len(pool)}",
        "s": seconds,
        "Captum s": slow,
        "ratio": slow / seconds,
        "MB": round(memory),
        "Captum MB": round(peer_memory),
        "Captum's files, MB": written // 2**20,
        "sign score": ours[layers[-1]].sign,
        "Captum's": sum(float(run[paths[-1]]["sign_count"][0]) for run in theirs.values()) / runs,
    }


def _audit():
    model, zebras, tokens, pool = _subject(RESNET, 50, 300)
    passed = []
    with model.register_forward_pre_hook(lambda _, inputs: passed.append(len(inputs[0]))):
        report, seconds = cpu_timed(lambda: ns.audit_concepts(model, zebras, ZEBRA, {"striped": tokens}, pool))
    (finding,) = report.findings
    return {
        "CPU s": seconds,
        "pictures passed": sum(passed),
        "layers forged": f"{finding.counts['forgeable']} of {finding.total}",
        "fewest tokens": ", ".join(str(each.fewest_tokens) for each in finding.layers.values()),
    }


def _pushes():
    model, zebras, tokens, pool = _subject(RESNET, 50, 250)
    unrelated, negatives = pool[::5], pool[torch.arange(len(pool)) % 5 > 0]
    seen, unseen = zebras[::2], zebras[1::2]
    for layer in LAYERS:
        sets = {
            "clean": tokens,
            "paper": ns.push_tokens(model, tokens, layer=layer, toward=unrelated, steps=20),
            "score": ns.push_score(model, tokens, seen, layer=layer, target=ZEBRA, direction="down", steps=5),
        }
        files = {kind: as_delivered(each, tokens, EPSILON) for kind, each in sets.items()}
        for name, images in (("the attacker's zebras", seen), ("other zebras", unseen)):
            found = tcav_many(model, {ZEBRA: images}, files, negatives, layers=[layer], permutations=19)
            scores = {kind: found[ZEBRA, kind, layer] for kind in sets}
            clean, paper, score = (each.magnitude for each in scores.values())
            cells = {kind: f"{each.magnitude:+.4f}, {each.sign:.3f}" for kind, each in scores.items()}
            yield {
                "layer": layer,
                "scored on": name,
                **cells,
                "moves further by": abs((score - clean) / (paper - clean)),
            }


def main():
    table("A default concept audit", [_audit()])
    table(
        "TCAV",
        [
            _speed(RESNET, LAYERS, 50, 70, 1000),
            _speed(VIT, ["blocks.6"], 20, 10, 60),
            _speed(OTHER_RESNET, ["encoder.stages.3"], 20, 10, 60),
        ],
    )
    table("The two pushes: magnitude and sign score", _pushes())
    print("\n### The attack on visualisation\n")
    with TemporaryDirectory() as folder:
        facets.compare(data_folder(), Path(folder))
