"""How forgeable the exact SHAP values of a linear model would be, on the same rows and under the same threat."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from nullsight.audits.planning import AuditPlan
from nullsight.core.box import Box
from nullsight.core.case import make_case
from nullsight.core.doubts import is_random
from nullsight.core.ledger import Effort
from nullsight.core.models.model import Model, predict
from nullsight.core.runner import in_scope, run
from nullsight.core.schema import Schema
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.families.networks.symmetry.searches import KernelProgrammes

_WIDEST, _FITTED_ROWS = 2048, 2000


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


def linear_yardstick(plan: AuditPlan) -> dict[str, int] | None:
    """None where no plane stands for the model. A linear model's level set is its kernel, so one scope covers both."""
    sample, scenario = plan.sample, plan.sample.scenario
    schema, reference = scenario.model.schema, scenario.reference[:: max(1, len(scenario.reference) // _FITTED_ROWS)]
    numeric = schema.tabular and not schema.levels and schema.width <= _WIDEST and not reference.isnan().any()
    if (
        not numeric
        or len(reference) < 3
        or not isinstance(scenario.resolved.space, Box)
        or scenario.hold.keep == "label"
    ):
        return None
    jobs = (
        job
        for job in plan.jobs.values()
        if (case := sample.chunk(job, sample.indices[:2]).case()).shape == schema.shape and not is_random(case)
    )
    if (job := next(jobs, None)) is None or (chunk := sample.chunk(job, sample.indices[:1000])).x.isnan().any():
        return None
    plane = _Plane(reference.double(), predict(scenario.model, reference).double())
    plain = Schema(shape=schema.shape, dtype=torch.float64, device=schema.device, names=schema.names)
    question = replace(job.question, explainer=IntegratedGradients(plane.mean, 1))
    case = make_case(Model(plane, plain, scenario.model.task), question, chunk.x.double(), chunk.target, chunk.indices)
    narrow = in_scope(case, "symmetry", case.x)
    forged = 0 if narrow is None else int(run(narrow, Effort(), steps=[KernelProgrammes()]).forged.sum())
    return {"forged": forged, "rows": len(case)}
