"""The token-pushing paper's experiments, and those on the attacks, tests and defences that go beyond it."""

from collections.abc import Callable
from pathlib import Path

from nullsight.experiments import concept_calibration, concept_defences, concept_facets, concept_reach, concept_scores

EXPERIMENTS: dict[str, Callable[[Path, Path], None]] = {
    "concept-scores": concept_scores.on_resnet,
    "concept-inception": concept_scores.on_inception,
    "concept-cub": concept_scores.on_birds,
    "concept-transfer": concept_reach.transfer,
    "concept-budget": concept_reach.budget,
    "concept-fid": concept_facets.compare,
    "concept-calibration": concept_calibration.simulate,
    "concept-screen": concept_defences.screen,
    "concept-defences": concept_defences.defences,
}
