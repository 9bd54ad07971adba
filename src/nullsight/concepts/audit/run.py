"""`ns.audit_concepts`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import torch
from torch import nn

import nullsight
from nullsight.concepts.activations.layers import in_running_order, resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.concept import FALSE_ALARM, ConceptAuditor
from nullsight.concepts.audit.holdout import LEAST_POOL, MOST_IMAGES, MOST_NEGATIVES, choose_layers, hold_out, split
from nullsight.concepts.audit.verification import weights_hash
from nullsight.concepts.audit.visualizations import make_visualizer
from nullsight.concepts.inputs import are_pictures, as_examples, check_epsilon
from nullsight.concepts.pixels import fits_pixels
from nullsight.concepts.report.report import ConceptReport
from nullsight.concepts.scoring.probes import find_probe
from nullsight.concepts.scoring.scorer import LEAST_TOKENS
from nullsight.concepts.scoring.tcav import as_concepts
from nullsight.defences.conformal import least_clean
from nullsight.errors import check_count
from nullsight.families.networks.passes.layers import Layer
from nullsight.reports.terminal import progress_bar


def audit_concepts(
    model: nn.Module,
    images: Any,
    target: int | str,
    concepts: Mapping[str, Any],
    negatives: Any,
    *,
    layers: Layer | Sequence[Layer] | None = None,
    epsilon: float = 8 / 255,
    runs: int = 70,
    probe: str = "ridge",
    most_tokens: int = 50,
    visualize: bool = True,
    defend: bool = True,
    progress: bool = False,
    seed: int = 0,
) -> ConceptReport:
    """Which concepts matter for the class `target`, and how easily someone who supplies their tokens can fake that.

    `images` are of the class, `concepts` maps names to tokens, and `negatives` are unrelated examples; all are batches
    as the model takes them. The attacker changes each value of the tokens by at most `epsilon`. Where a concept
    has more than `most_tokens`, choosing among them is tried too. `visualize` adds faceted visualisations, and `defend`
    tries the token screen; both need pictures in [0, 1].
    """
    check_count("runs", runs, least=2)
    check_count("most_tokens", most_tokens, least=LEAST_TOKENS)
    fitter = find_probe(probe)
    pool = as_examples(negatives, model, "negatives", least=LEAST_POOL)
    members = as_examples(images, model, "class images", like=pool, least=2)
    sets = as_concepts(concepts, model, pool)
    check_epsilon(epsilon, pool)
    epsilon = float(epsilon)
    pictures = all(map(are_pictures, (pool, *sets.values())))
    caps = [("class images", members, MOST_IMAGES), ("negatives", pool, MOST_NEGATIVES)]
    caps += [(f"tokens of {name}", tokens, most_tokens) for name, tokens in sets.items()]
    notes = [
        f"A random {most} of the {len(examples)} {what} were used."
        for what, examples, most in caps
        if len(examples) > most
    ]

    with open_reader(model, pool) as reader:
        index = reader.class_index(target)
        parts = split(reader, members, index, pool, seed)
        layers, passed_over = choose_layers(reader, parts, index) if layers is None else (layers, [])
        modules = in_running_order(reader, resolve_layers(reader, layers, pool), pool)
        tests = len(sets) * len(modules)
        with progress_bar(1 + tests + len(sets), shown=progress) as advance:
            held_out = hold_out(reader, modules, parts, index, probe=fitter, runs=runs, tests=tests, seed=seed)
            first = next(iter(held_out.values()))
            visualizer = make_visualizer(first, parts.images, seed) if visualize and pictures else None
            screens = defend and pictures and len(parts.negatives) >= least_clean(FALSE_ALARM)
            advance(1)
            auditor = ConceptAuditor(held_out, parts, visualizer, screens, epsilon, most_tokens, seed, advance)
            findings = [auditor.audit(str(name), tokens) for name, tokens in sets.items()]

    if passed_over:
        notes.append(
            f"Not audited, because the class's images disagree on what matters there: {', '.join(passed_over)}."
        )
    used = min(len(members), MOST_IMAGES)
    if strays := used - len(parts.images) - len(parts.known_images):
        notes.append(f"The model puts {strays} of the {used} class images in other classes; they were left out.")
    if len(parts.images) < 10:
        notes.append(f"Scores rest on only {len(parts.images)} held-out class images. Pass 20 or more in all.")
    if not pictures and (visualize or defend):
        notes.append("The inputs are not pictures in [0, 1], so nothing was visualised or screened.")
    if pictures and visualize and visualizer is None:
        notes.append("Nothing was visualised, because no stage of the model follows the first layer audited.")
    if pictures and defend and not screens:
        notes.append("The token screen was not tried, because there are too few negatives to set its threshold.")
    names = getattr(model, "class_names", None) or ()
    kinds = (type(module) for module in model.modules() if not type(module).__module__.startswith("nullsight."))
    subject = {
        "model": {"name": next(kinds, type(model)).__name__, "hash": weights_hash(model)},
        "date": datetime.now(UTC).date().isoformat(),
        "class": names[index] if index < len(names) else str(index),
        "target": index,
        "epsilon": epsilon,
        "pictures": pictures,
        "eight_bit": pictures and fits_pixels(pool, epsilon),
        **{name: len(examples) for name, examples in vars(parts).items()},
        "runs": int(runs),
        "probe": probe,
        "tests": tests,
        "permutations": first.scorer.permutations,
        "visualised": visualizer and {"layer": visualizer.layer, "channels": visualizer.channels.tolist()},
        "seed": int(seed),
        "versions": {"nullsight": nullsight.__version__, "torch": str(torch.__version__)},
    }
    return ConceptReport(findings, subject, notes)
