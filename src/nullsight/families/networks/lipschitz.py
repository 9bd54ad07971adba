"""The algebraic paper's bounds on how far an explanation can move (Props 5.8 and 5.14), corrected."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.model import predict
from nullsight.core.models.opening import open_model
from nullsight.core.models.targets import as_target
from nullsight.errors import InputError
from nullsight.families.networks.proofs.chains import read_chain


@dataclass(frozen=True)
class Lipschitz:
    """`constant` bounds the L2 norm of the explained logit's gradient anywhere, one number for each input's class."""

    constant: Tensor
    x: Tensor

    def ig_change(self, epsilon: float, baseline: Any = 0.0) -> Tensor:
        """Prop 5.8: a bound on the change of integrated gradients along any unit direction, for ‖δ‖∞ ≤ ε.

        It holds for every move, and is hundreds of times loose. Inside the kernel, `ns.certify` is sharp.
        """
        distance = (self.x - torch.as_tensor(baseline).to(self.x)).flatten(1).norm(dim=1)
        return (2 * distance + self._length(epsilon)) * self.constant

    def smoothgrad_change(self, epsilon: float, sigma: float) -> Tensor:
        """Prop 5.14, corrected: a bound on the L2 change of SmoothGrad and C-LIME with noise σ²I, for ‖δ‖∞ ≤ ε.

        It holds in the limit of many samples: two Gaussians differ by erf(‖δ‖₂ / 2√2σ) in total variation.
        """
        if not sigma > 0:
            raise InputError(f"sigma is {sigma}; expected a number above 0.")
        return 2 * self.constant * math.erf(self._length(epsilon) / (2 * math.sqrt(2) * sigma))

    def _length(self, epsilon: float) -> float:
        if not epsilon >= 0:
            raise InputError(f"epsilon is {epsilon}; expected a number that is not negative.")
        return epsilon * math.sqrt(self.x[0].numel())


def lipschitz(model: Any, x: Any, target: Any = None) -> Lipschitz:
    """A sound Lipschitz bound for a chain of affine layers and activations: the product of their norms."""
    with open_model(model, x) as (opened, batch):
        classes = (
            opened.task.labels(predict(opened, batch)) if target is None else as_target(opened, target, len(batch))
        )
        chain = read_chain(opened, batch)
    if chain is None:
        raise InputError(
            "A Lipschitz bound needs a plain chain of affine layers and ReLU, leaky ReLU, tanh, sigmoid, softplus, "
            "GELU or SiLU activations. This model has something else, such as a skip connection."
        )
    inner = math.prod(float(torch.linalg.matrix_norm(layer.weight, 2)) * layer.steepest for layer in chain[:-1])
    last = chain[-1].weight
    return Lipschitz(inner * (1 + 1e-9) * last.norm(dim=1)[classes.clamp_max(len(last) - 1)], batch)
