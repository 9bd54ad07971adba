"""The token-pushing paper's experiments, and those on the attacks, tests and defences that go beyond it."""

from collections.abc import Callable
from pathlib import Path

from nullsight.experiments.concepts import budget, calibration, defences, facets, ranks, replication, scores, transfer

EXPERIMENTS: dict[str, Callable[[Path, Path], None]] = {
    "concept-scores": scores.on_resnet,
    "concept-inception": scores.on_inception,
    "concept-cub": scores.on_birds,
    "concept-transfer": transfer.transfer,
    "concept-budget": budget.budget,
    "concept-curation": ranks.curation,
    "concept-proof": ranks.attack_proof,
    "concept-replication": replication.by_block,
    "concept-fid": facets.compare,
    "concept-calibration": calibration.simulate,
    "concept-screen": defences.screen,
    "concept-defences": defences.defences,
}
