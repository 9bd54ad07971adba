"""How forgeable the exact SHAP values of a linear model would be, on the same rows and under the same threat."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from nullsight.attacks.stages import search_kernel
from nullsight.audits.chunks import Chunk
from nullsight.explainers.gradients.integrated_gradients import IntegratedGradients
from nullsight.models.model import Model, predict
from nullsight.symmetries.discovery import discover
from nullsight.verifier.ledger import Ledger


class _Plane(nn.Module):
    mean: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, x: Tensor, y: Tensor) -> None:
        """A ridge regression of y on the standardised x."""
        super().__init__()
        scale = x.std(0).where(x.std(0) > 0, 1)
        standard = (x - x.mean(0)) / scale
        gram = standard.T @ standard + 1e-2 * len(x) * torch.eye(x.shape[1]).to(x)
        self.register_buffer("mean", x.mean(0))
        self.register_buffer("weight", torch.linalg.solve(gram, standard.T @ (y - y.mean(0))) / scale[:, None])
        self.register_buffer("bias", y.mean(0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.weight + self.bias


def linear_yardstick(chunk: Chunk, reference: Tensor) -> dict[str, int] | None:
    """None where no plane can be fitted. A linear model's level set is its kernel, so one scope covers both."""
    if chunk.x.dim() != 2 or len(reference) < 3 or chunk.x.shape[1] > 2048 or chunk.task.random_model:
        return None
    reference = reference[:: max(1, len(reference) // 2000)]
    plane = _Plane(reference.double(), predict(chunk.network, reference).double())
    network = Model(plane, regressor=chunk.network.regressor, squashed=False)
    task = replace(chunk.task, explainer=IntegratedGradients(plane.mean, 1))
    case = replace(chunk, task=task, network=network, x=chunk.x.double()).case()
    kernel, _ = discover(network, case.x)
    ledger = Ledger(case, kernel, torch.zeros_like(case.state.clean[:, 0]), thorough=False)
    search_kernel(ledger, "affine" if kernel.dim else "invariant")
    return {"forged": int(ledger.forged.sum()), "rows": len(case)}
