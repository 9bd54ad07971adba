"""Captum's attribution objects, taken as they are."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nullsight.core.explainer import Explainer, Response
from nullsight.core.instances import instances_of
from nullsight.core.models.model import MODEL_ERRORS, Model
from nullsight.errors import InputError
from nullsight.explainers.adopted.libraries import Adopted, library_of_explainer
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.families.networks.explainers.conductance import LayerConductance, NeuronConductance
from nullsight.families.networks.explainers.deeplift import DeepLIFT
from nullsight.families.networks.explainers.gradcam import GradCAM


@dataclass(frozen=True, eq=False, kw_only=True)
class _Captum(Adopted):
    @property
    def response(self) -> Response:
        """The built-in twin's response, if this is Captum's own class and the two gave equal numbers."""
        likeness = self.behaviour.likeness
        if self.genuine and likeness is not None and likeness.exact and type(likeness.explainer) is type(self._twin()):
            return likeness.explainer.response
        return "other"

    def run(self, model: Model, x: Tensor, target: Any) -> Any:
        parameters = inspect.signature(self.theirs.attribute).parameters
        needed = [
            name
            for name, parameter in parameters.items()
            if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
        ]
        if missing := [name for name in needed[1:] if name not in self.options]:
            raise InputError(
                f"Captum's {type(self.theirs).__name__} needs {', '.join(missing)}. Pass "
                f"ns.adopt(explainer, {missing[0]}=...)."
            )
        baselines = self.options.get("baselines")
        if (
            "Shap" not in type(self.theirs).__name__
            and isinstance(baselines, Tensor)
            and baselines.dim() == x.dim()
            and len(baselines) > 1
        ):
            raise InputError(
                "A Captum object takes one baseline for all rows here. For one a row, use nullsight's own explainer."
            )
        if model.task.outputs == 1 and instances_of(model).picked is None:
            target = None
        arguments = ({"target": target} if "target" in parameters or "kwargs" in parameters else {}) | self.options
        # Captum needs a batch, so a lone graph gains an axis.
        x = (x if model.batched else x[None]).requires_grad_()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", category=UserWarning, module="captum")
                attributions = self.theirs.attribute(x, **arguments)
        except MODEL_ERRORS as error:
            raise InputError(
                f"Captum's {type(self.theirs).__name__} failed on inputs of shape {tuple(x.shape)}: {error}. If it "
                "must be called in another way, wrap that call in ns.BlackBox."
            ) from error
        if not isinstance(attributions, Tensor):
            raise InputError(
                f"Captum's {type(self.theirs).__name__} returns several things with these options. Leave out those "
                "that add results."
            )
        return attributions if model.batched else attributions[0]

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        twin = self._twin()
        return itertools.chain([] if twin is None else [twin], super().candidates(model, x, reference))

    def _twin(self) -> Explainer | None:
        get, layer = self.options.get, getattr(self.theirs, "layer", "")
        baseline, steps = 0.0 if get("baselines") is None else get("baselines"), get("n_steps", 50)
        twins = {
            "IntegratedGradients": lambda: IntegratedGradients(baseline, steps),
            "Saliency": lambda: Gradient(absolute=get("abs", True)),
            "InputXGradient": InputXGradient,
            "DeepLift": lambda: DeepLIFT(baseline),
            "GradientShap": lambda: GradientSHAP(baseline),
            "DeepLiftShap": lambda: GradientSHAP(baseline),
            "KernelShap": lambda: KernelSHAP(baseline),
            "ShapleyValueSampling": lambda: KernelSHAP(baseline),
            "FeatureAblation": lambda: Occlusion(baseline=baseline),
            "Occlusion": lambda: Occlusion(get("sliding_window_shapes"), baseline, stride=get("strides") or 1),
            "NoiseTunnel": lambda: SmoothGrad(get("stdevs", 1.0)),
            "LayerGradCam": lambda: GradCAM(layer, relu=get("relu_attributions", False), upsample=False),
            "LayerConductance": lambda: LayerConductance(layer, baseline, steps),
            "NeuronConductance": lambda: NeuronConductance(layer, get("neuron_selector"), baseline, steps),
        }
        return twins[name]() if (name := type(self.theirs).__name__) in twins else None


def captum_adopter(explainer: Any) -> type[Explainer] | None:
    return _Captum if library_of_explainer(explainer) == "captum" else None
