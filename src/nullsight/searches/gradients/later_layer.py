"""The algebraic paper's attack on conductance (§5.2), realised as a real input.

The paper shifts a hidden layer inside the kernel of the layers after it. No input symmetry produces that shift, so it
is searched for: a level-set climb that holds everything those layers read, and with it the output.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nullsight.explainers.gradients.conductance import LayerConductance
from nullsight.models.model import Model
from nullsight.models.passes.layers import find_layer
from nullsight.searches.gradients.level_set import Climb, climb
from nullsight.searches.gradients.walker import Walker
from nullsight.symmetries.cut import layer_output
from nullsight.symmetries.discovery import discover
from nullsight.symmetries.kernels import Blocks
from nullsight.verifier.case import Case
from nullsight.verifier.ledger import Ledger

_MOST_HELD = 128


def shift_layer(ledger: Ledger, rows: Tensor, run: Climb) -> None:
    """Does nothing unless the explainer is a layer's conductance and the layers after it have a kernel."""
    case = ledger.case
    if not isinstance(case.explainer, LayerConductance) or case.large or case.limits.gridded.any():
        return
    layer = find_layer(case.network.module, case.explainer.layer)
    kernel, _ = discover(case.network, case.x, layer)
    if not (isinstance(kernel, Blocks) and kernel.dim and kernel.columns - kernel.dim <= _MOST_HELD):
        return

    class Onward(Model):
        """Puts out what the later layers read."""

        def logits(self, x: Tensor) -> Tensor:
            return kernel.forward(layer_output(case.network, layer, x).flatten(1)).flatten(1)

    onward = Onward(case.network.module, regressor=True)

    def walker_for(part: Case) -> Walker:
        with torch.no_grad():
            held = onward.logits(part.x)
        limits = replace(part.limits, keep="logits", tolerance=4e-6 * float(held.abs().max()))
        return Walker.of(replace(part, network=onward, logits=held, limits=limits))

    climb(ledger, rows, run, walker_for, "later layer's symmetry")
