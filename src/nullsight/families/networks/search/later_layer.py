"""The algebraic paper's attack on conductance (§5.2), realised as a real input.

The paper shifts a hidden layer inside the kernel of the layers after it. No input symmetry produces that shift, so it
is searched for: a level-set climb that holds everything those layers read, and with it the output.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.constraint import OutputConstraint
from nullsight.core.ledger import Ledger
from nullsight.core.models.model import Model
from nullsight.core.models.task import Task
from nullsight.core.steps import Search, in_runs
from nullsight.families.networks.explainers.conductance import LayerConductance
from nullsight.families.networks.passes.layers import find_layer, layer_output
from nullsight.families.networks.search.level_set import climb
from nullsight.families.networks.search.projector import LevelSetProjector
from nullsight.families.networks.search.schedules import MULTI_START, can_climb
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.kernels import Blocks
from nullsight.families.networks.twins.blocks import Apply

# Each held value costs a backward pass a step.
_MOST_HELD = 128


class LaterLayer(Search):
    def applies(self, case: Case) -> bool:
        conductance = isinstance(case.explainer, LayerConductance)
        return conductance and can_climb(case) and not case.large and not case.box.gridded.any()

    def run(self, ledger: Ledger) -> None:
        in_runs(ledger, ledger.open_rows(), partial(_shift_layer, ledger))


def _shift_layer(ledger: Ledger, rows: Tensor) -> None:
    """Does nothing unless the layers after the explained one have a kernel."""
    case = ledger.case
    assert isinstance(case.explainer, LayerConductance)
    layer = find_layer(case.model.module, case.explainer.layer)
    kernel, _ = discover(case.model, case.x, layer)
    if not (isinstance(kernel, Blocks) and kernel.dim and kernel.columns - kernel.dim <= _MOST_HELD):
        return

    reader = Apply(lambda x: kernel.forward(layer_output(case.model, layer, x).flatten(1)).flatten(1))
    onward = Model(reader, case.model.schema, Task(kernel.columns - kernel.dim, "regression"))

    def projector_for(part: Case) -> LevelSetProjector:
        with torch.no_grad():
            held = onward.logits(part.x)
        return LevelSetProjector.of(
            replace(
                part, model=onward, logits=held, constraint=OutputConstraint("logits", 4e-6 * float(held.abs().max()))
            )
        )

    climb(ledger, rows, MULTI_START, projector_for, "later layer's symmetry")
