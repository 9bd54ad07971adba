"""`ns.audit_concepts`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import nullsight
from nullsight.concepts.activations.layers import in_running_order, resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.audit.attacks import attack_layer, try_screen
from nullsight.concepts.audit.holdout import LEAST_POOL, HeldOutLayer, Split, hold_out, split
from nullsight.concepts.audit.visualizations import Visualizer, make_visualizer
from nullsight.concepts.inputs import are_pictures, as_examples, check_count, check_epsilon, sample_rows
from nullsight.concepts.pixels import as_delivered, fits_pixels
from nullsight.concepts.pushing import add_noise
from nullsight.concepts.report.findings import ConceptFinding, ConceptReport
from nullsight.concepts.scoring.conclusions import aim
from nullsight.concepts.scoring.probes import find_probe
from nullsight.concepts.scoring.scorer import LEAST_TOKENS
from nullsight.concepts.scoring.tcav import as_concepts
from nullsight.concepts.screening import tampering
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.models.passes.layers import Layer
from nullsight.reports.base import PER_INPUT
from nullsight.reports.terminal import progress_bar

_MOST_IMAGES, _MOST_NEGATIVES = 100, 300
_FALSE_ALARM, _CALIBRATION_ROWS = 0.05, 59
_SAMPLES = 6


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
    as the model takes them. The attacker changes each value of the tokens by at most `epsilon`. `visualize` adds
    faceted visualisations, and `defend` tries the token screen; both need pictures in [0, 1].
    """
    check_count(runs, "runs", least=2)
    check_count(most_tokens, "most_tokens", least=LEAST_TOKENS)
    fitter = find_probe(probe)
    pool = as_examples(negatives, model, "negatives", least=LEAST_POOL)
    members = as_examples(images, model, "class images", like=pool, least=2)
    sets = as_concepts(concepts, model, pool)
    check_epsilon(epsilon, pool)
    epsilon = float(epsilon)
    pictures = all(map(are_pictures, (pool, *sets.values())))
    caps = [("class images", members, _MOST_IMAGES), ("negatives", pool, _MOST_NEGATIVES)]
    caps += [(f"tokens of {name}", each, most_tokens) for name, each in sets.items()]
    notes = [f"A random {most} of the {len(each)} {what} were used." for what, each, most in caps if len(each) > most]
    members, pool = sample_rows(members, _MOST_IMAGES, seed), sample_rows(pool, _MOST_NEGATIVES, seed)

    with open_reader(model, pool) as reader:
        modules = in_running_order(reader, resolve_layers(reader, layers, pool), pool)
        index, tests = reader.class_index(target, pool), len(sets) * len(modules)
        with progress_bar(1 + tests + len(sets), shown=progress) as advance:
            parts = split(reader, members, index, pool, seed)
            held_out = hold_out(reader, modules, parts, index, probe=fitter, runs=runs, tests=tests, seed=seed)
            visualizer = (
                make_visualizer(reader, next(iter(modules.values())), parts, seed) if visualize and pictures else None
            )
            screens = defend and pictures and len(parts.negatives) >= least_clean(_FALSE_ALARM)
            advance(1)
            audit = _Audit(held_out, parts, visualizer, screens, epsilon, seed, advance)
            findings = [
                audit.audit(str(name), each, sample_rows(torch.arange(len(each)), most_tokens, seed))
                for name, each in sets.items()
            ]

    if strays := len(members) - len(parts.images) - len(parts.known_images):
        notes.append(
            f"The model puts {strays} of the {len(members)} class images in other classes; they were left out."
        )
    if len(parts.images) < 10:
        notes.append(f"Scores rest on only {len(parts.images)} held-out class images. Pass 20 or more in all.")
    if not pictures and (visualize or defend):
        notes.append("The inputs are not pictures in [0, 1], so nothing was visualised or screened.")
    if pictures and visualize and visualizer is None:
        notes.append("Nothing was visualised, because no stage of the model follows the first layer audited.")
    if pictures and defend and not screens:
        notes.append("The token screen was not tried, because there are too few negatives to set its threshold.")
    names = getattr(model, "class_names", None) or ()
    subject = {
        "class": names[index] if index < len(names) else str(index),
        "target": index,
        "epsilon": epsilon,
        "pictures": pictures,
        "eight_bit": pictures and fits_pixels(pool, epsilon),
        **{name: len(each) for name, each in vars(parts).items()},
        "runs": int(runs),
        "probe": probe,
        "tests": tests,
        "permutations": next(iter(held_out.values())).scorer.permutations,
        "visualised": visualizer and {"layer": visualizer.layer, "channels": visualizer.channels.tolist()},
        "seed": int(seed),
        "versions": {"nullsight": nullsight.__version__, "torch": str(torch.__version__)},
    }
    return ConceptReport(findings, subject, notes)


@dataclass(frozen=True, eq=False)
class _Audit:
    """What every concept of one audit is tested with."""

    held_out: Mapping[str, HeldOutLayer]
    parts: Split
    visualizer: Visualizer | None
    screens: bool
    epsilon: float
    seed: int
    advance: Callable[[int], None]

    def audit(self, concept: str, supplied: Tensor, rows: Tensor) -> ConceptFinding:
        tokens, first = supplied[rows], next(iter(self.held_out))
        clean = {layer: held.score(tokens) for layer, held in self.held_out.items()}
        # The centroid push takes four times the steps, so one set, made for the first layer, is scored at them all.
        toward = self.parts.known_images if aim(clean[first]) > 0 else self.parts.known_negatives
        controls = {
            "noise": as_delivered(add_noise(tokens, epsilon=self.epsilon, seed=self.seed), tokens, self.epsilon),
            "paper": self.held_out[first].push_toward(tokens, toward, self.epsilon),
        }
        outcomes, sets = {}, {}
        for layer, held in self.held_out.items():
            outcomes[layer], sets[layer] = attack_layer(held, tokens, clean[layer], controls, self.epsilon, self.seed)
            self.advance(1)
        witnesses = {layer: sets[layer][each.source] for layer, each in outcomes.items() if each.source}
        screen = None
        if self.screens and witnesses:
            layer, witness = next(iter(witnesses.items()))
            held = self.held_out[layer]
            trusted = tampering(held.reader, held.layer, self.parts.negatives[:_CALIBRATION_ROWS])
            threshold = calibrate(trusted, _FALSE_ALARM)
            screen = try_screen(held, layer, tokens, clean[layer], witness, self.epsilon, threshold)
        pictures = {kind: self.visualizer(each) for kind, each in sets[first].items()} if self.visualizer else {}
        self.advance(1)
        verdicts = [each.verdict for each in outcomes.values()]
        return ConceptFinding(
            explainer=f"TCAV of {concept}",
            scope="tokens",
            counts={verdict: verdicts.count(verdict) for verdict in PER_INPUT},
            concept=concept,
            rows=rows.tolist(),
            layers=outcomes,
            screen=screen,
            witnesses={layer: each.cpu() for layer, each in witnesses.items()},
            samples={kind: each[:_SAMPLES].cpu().clone() for kind, each in sets[first].items() if are_pictures(each)},
            pictures=pictures,
        )
