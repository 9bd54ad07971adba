"""The explainers by their short names, set up as a careful user would from reference data."""

from collections.abc import Callable

import torch
from torch import Tensor

from nullsight.errors import InputError, suggest
from nullsight.explainers.base import Explainer
from nullsight.explainers.gradients.deeplift import DeepLIFT
from nullsight.explainers.gradients.gradcam import GradCAM
from nullsight.explainers.gradients.gradient import Gradient, InputXGradient
from nullsight.explainers.gradients.gradient_shap import GradientSHAP
from nullsight.explainers.gradients.integrated_gradients import IntegratedGradients
from nullsight.explainers.gradients.smoothgrad import SmoothGrad
from nullsight.explainers.perturbation.kernel_shap import KernelSHAP
from nullsight.explainers.perturbation.lime import CLIME, LIME
from nullsight.explainers.perturbation.occlusion import Occlusion

_WIDEST_FOR_SHAP = 64


class _Data:
    """Baselines and backgrounds from the reference rows. `coded` lists columns of category codes."""

    def __init__(self, reference: Tensor, coded: list[int], graph: bool, seed: int) -> None:
        self.rows = reference.flatten(0, 1) if graph else reference
        self.coded, self.graph, self.seed = coded, graph, seed

    def mean(self) -> Tensor:
        if self.rows.dim() == 4:
            # The mean of a few photos is a ghost of them; their mean colour shows nothing.
            return self.rows.mean((0, 2, 3), keepdim=True)[0]
        mean = self.rows.mean(0)
        if self.coded:
            mean[self.coded] = self.rows[:, self.coded].mode(0).values
        return mean

    def sample(self, count: int) -> Tensor:
        if self.graph:
            return self.mean()
        return self.rows[torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self.seed))[:count]]

    def sigma(self) -> Tensor | float:
        if self.rows.dim() == 4 or len(self.rows) < 2:
            return 0.1
        sigma = 0.3 * self.rows.std(0)
        sigma[self.coded] = 0
        return sigma


_BUILDERS: dict[str, Callable[[_Data], Explainer]] = {
    "ig": lambda data: IntegratedGradients(data.mean()),
    "gradient": lambda data: Gradient(),
    "input-x-gradient": lambda data: InputXGradient(),
    "deeplift": lambda data: DeepLIFT(data.mean()),
    "gradient-shap": lambda data: GradientSHAP(data.sample(50)),
    "smoothgrad": lambda data: SmoothGrad(data.sigma()),
    "kernel-shap": lambda data: KernelSHAP(data.sample(16), max(512, 4 * data.rows[0].numel())),
    "occlusion": lambda data: Occlusion(baseline=data.mean()),
    "lime": lambda data: LIME(data.sample(1000)),
    "c-lime": lambda data: CLIME(data.sigma(), max(1000, 4 * data.rows[0].numel())),
    "grad-cam": lambda data: GradCAM(),
}
NAMES = tuple(_BUILDERS)


def named_explainer(name: str, reference: Tensor, *, coded: list[int], graph: bool, seed: int) -> Explainer:
    if name not in _BUILDERS:
        raise InputError(f"There is no explainer called {name!r}. {suggest(name, NAMES)}")
    return _BUILDERS[name](_Data(reference, coded, graph, seed))


def default_names(x: Tensor) -> tuple[str, ...]:
    """What people most often ship for this kind of input."""
    if x.dim() == 4:
        return "gradient", "ig"
    return ("ig", "kernel-shap") if x.dim() == 2 and x.shape[1] <= _WIDEST_FOR_SHAP else ("ig",)
