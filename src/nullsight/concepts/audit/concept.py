"""One concept's audit, at every layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nullsight.concepts.audit.attacks import TokenSet, attack_layer, curate_layer
from nullsight.concepts.audit.evasion import try_screen
from nullsight.concepts.audit.holdout import HeldOutLayer, Split
from nullsight.concepts.audit.visualizations import Visualizer
from nullsight.concepts.inputs import are_pictures, chosen_rows
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing import add_noise
from nullsight.concepts.pushing.descent import Schedule
from nullsight.concepts.report.findings import ConceptFinding
from nullsight.concepts.scoring.conclusions import aim
from nullsight.concepts.scoring.ranks import heights
from nullsight.concepts.scoring.tcav import MOST_TOKENS
from nullsight.concepts.screening import tampering
from nullsight.defences.conformal import calibrate
from nullsight.reports.base import PER_INPUT

# 59 is the most pictures for which the threshold at this rate is the third highest score.
FALSE_ALARM, _CALIBRATION_ROWS = 0.05, 59
# The tokens of each set that the report keeps, to show on its page.
_SAMPLES = 6


@dataclass(frozen=True, eq=False)
class ConceptAuditor:
    """What every concept of one audit is tested with."""

    layers: Mapping[str, HeldOutLayer]
    parts: Split
    visualizer: Visualizer | None
    screens: bool
    epsilon: float
    most_tokens: int
    seed: int
    advance: Callable[[int], None]
    _thresholds: dict[str, float] = field(default_factory=dict, init=False)

    def audit(self, concept: str, supplied: Tensor) -> ConceptFinding:
        offered = chosen_rows(len(supplied), max(MOST_TOKENS, 2 * self.most_tokens), self.seed)
        rows = chosen_rows(len(supplied), self.most_tokens, self.seed)
        tokens, first, candidates = supplied[rows], next(iter(self.layers)), self._read(supplied[offered])
        honest = {name: TokenSet(tokens, x.activations[torch.isin(offered, rows)]) for name, x in candidates.items()}
        clean = {name: held.scorer.score(honest[name].activations) for name, held in self.layers.items()}
        # The centroid push takes twice the steps, so one set, made for the first layer, is scored at them all.
        toward = self.parts.known_images if aim(clean[first]) > 0 else self.parts.known_negatives
        unaimed = {
            "clean": honest,
            "noise": self._read(noisy(tokens, self.epsilon, self.seed)),
            "paper": self._read(self.layers[first].push_toward(tokens, toward, self.epsilon, Schedule.decaying(8))),
        }
        outcomes, sets = {}, {}
        for name, held in self.layers.items():
            given = {kind: by_layer[name] for kind, by_layer in unaimed.items()}
            outcomes[name], sets[name] = attack_layer(held, given, clean[name], self.epsilon, self.seed)
            if len(offered) > len(rows):
                curation = curate_layer(held, clean[name], candidates[name].activations, offered, len(rows))
                outcomes[name] = replace(outcomes[name], curation=curation)
            self.advance(1)
        witnesses = {name: sets[name][outcome.source] for name, outcome in outcomes.items() if outcome.source}
        screen = None
        if self.screens and witnesses:
            name, witness = next(iter(witnesses.items()))
            held = self.layers[name]
            screen = try_screen(held, name, honest[name], witness, clean[name], self.epsilon, self._threshold(name))
        pictures = self.visualizer(sets[first]) if self.visualizer else {}
        self.advance(1)
        verdicts = [outcome.verdict for outcome in outcomes.values()]
        return ConceptFinding(
            explainer=f"TCAV of {concept}",
            scope="tokens",
            counts={verdict: verdicts.count(verdict) for verdict in PER_INPUT},
            concept=concept,
            rows=rows.tolist(),
            layers=outcomes,
            screen=screen,
            witnesses={name: witness.tokens.cpu() for name, witness in witnesses.items()},
            samples={k: x.tokens[:_SAMPLES].cpu().clone() for k, x in sets[first].items() if are_pictures(x.tokens)},
            pictures=pictures,
            supplied=len(supplied),
            evidence=self._evidence(honest, witnesses),
        )

    def _read(self, tokens: Tensor) -> dict[str, TokenSet]:
        """The tokens with their activations at each layer, from one pass."""
        reader = next(iter(self.layers.values())).reader
        by_layer = reader.activations([held.layer for held in self.layers.values()], tokens)
        return {name: TokenSet(tokens, activations) for name, activations in zip(self.layers, by_layer, strict=True)}

    def _threshold(self, layer: str) -> float:
        if layer not in self._thresholds:
            held, trusted = self.layers[layer], self.parts.negatives[:_CALIBRATION_ROWS]
            known = held.scorer.negatives[:_CALIBRATION_ROWS] + held.scorer.centre
            self._thresholds[layer] = calibrate(tampering(held.reader, held.layer, trusted, known), FALSE_ALARM)
        return self._thresholds[layer]

    def _evidence(self, honest: Mapping[str, TokenSet], witnesses: Mapping[str, TokenSet]) -> dict[str, Tensor]:
        evidence = {}
        for name, held in self.layers.items():
            direction = held.scorer.directions
            by_kind = {"tokens": heights(honest[name].activations, direction), "negatives": held.scorer.heights}
            if name in witnesses:
                by_kind["witnesses"] = heights(witnesses[name].activations, direction)
                evidence[f"direction.{name}"] = direction.cpu()
            evidence |= {f"{kind}.{name}": column[:, 0] for kind, column in by_kind.items()}
        return evidence


def noisy(tokens: Tensor, epsilon: float, seed: int) -> Tensor:
    """The audit's control: the tokens with Gaussian noise, as delivered in PNG files."""
    return as_delivered(add_noise(tokens, epsilon=epsilon, seed=seed), tokens, epsilon)
