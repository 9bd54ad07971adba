"""Explainer objects from Captum, shap and lime, taken as they are."""

import inspect
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.inputs import is_sparse
from nullsight.core.models.model import MODEL_ERRORS, Model
from nullsight.errors import InputError, require
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.base import Explainer
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.families.networks.explainers.conductance import LayerConductance, NeuronConductance
from nullsight.families.networks.explainers.deeplift import DeepLIFT
from nullsight.families.networks.explainers.gradcam import GradCAM
from nullsight.families.networks.symmetry.edits import Response
from nullsight.families.tables.pipelines import flatten
from nullsight.families.trees.explainer import TreeSHAP, on_thresholds


def adopt(explainer: Any, **options: Any) -> Explainer:
    """An explainer from a Captum attribution, a shap or lime explainer, or a function(model, x, target).

    `options` go to the object's own `attribute`, `shap_values` or `explain_instance` on every call.
    """
    if isinstance(explainer, Explainer):
        return explainer
    if isinstance(explainer, type):
        raise InputError(f"The explainer is the class {explainer.__name__}; expected an object. Call it first.")
    for kind in type(explainer).__mro__:
        if (library := kind.__module__.partition(".")[0]) in _ADAPTERS:
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(explainer).__name__.removesuffix("Explainer")).lower()
            name = f"{library}-{words.removeprefix('lime-')}".rstrip("-")
            adapter = _ShapTree if library == "shap" and kind.__name__ == "TreeExplainer" else _ADAPTERS[library]
            return adapter(explainer, name=name, options=options, budget=64)
    if callable(explainer):
        return BlackBox(explainer)
    raise InputError(
        f"The explainer is {explainer!r}; expected one of nullsight's, such as ns.IntegratedGradients(), an object "
        "from Captum, shap or lime, or ns.BlackBox(function)."
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Foreign(BlackBox):
    """`function` is a library's own object, which each adapter's `run` calls in that library's way."""

    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """The object need not be callable."""

    @property
    def theirs(self) -> Any:
        return self.function

    @property
    def genuine(self) -> bool:
        """Whether it is of the library's own class, with none of its methods replaced."""
        kind = type(self.theirs)
        replaced = any(inspect.isfunction(getattr(kind, name, None)) for name in vars(self.theirs))
        return kind.__module__.partition(".")[0] in _ADAPTERS and not replaced


@dataclass(frozen=True, eq=False, kw_only=True)
class _Captum(Foreign):
    @property
    def response(self) -> Response:
        """That of the built-in twin, if this is Captum's own class and the two gave equal numbers."""
        likeness = self.behaviour.likeness
        if self.genuine and likeness is not None and likeness.exact and type(likeness.explainer) is type(self._twin()):
            return likeness.explainer.response
        return "other"

    def run(self, network: Model, x: Tensor, target: Any) -> Any:
        parameters = inspect.signature(self.theirs.attribute).parameters
        needed = [
            name for name, each in parameters.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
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
        if network.task.outputs == 1 and network.node is None:
            target = None
        arguments = ({"target": target} if "target" in parameters or "kwargs" in parameters else {}) | self.options
        # Captum needs a batch, so a lone graph gains an axis.
        x = (x[None] if network.per_graph else x).requires_grad_()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", category=UserWarning, module="captum")
                found = self.theirs.attribute(x, **arguments)
        except MODEL_ERRORS as error:
            raise InputError(
                f"Captum's {type(self.theirs).__name__} failed on inputs of shape {tuple(x.shape)}: {error}. If it "
                "must be called in another way, wrap that call in ns.BlackBox."
            ) from error
        if not isinstance(found, Tensor):
            raise InputError(
                f"Captum's {type(self.theirs).__name__} returns several things with these options. Leave out those "
                "that add results."
            )
        return found[0] if network.per_graph else found

    def candidates(self, network: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        twin = self._twin()
        return itertools.chain([] if twin is None else [twin], super().candidates(network, x, reference))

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


@dataclass(frozen=True, eq=False, kw_only=True)
class _Shap(Foreign):
    reads_every_column = True

    def run(self, network: Model, x: Tensor, target: Any) -> Any:
        kind = type(self.theirs).__name__
        if kind in ("DeepExplainer", "GradientExplainer"):
            values = self.theirs.shap_values(x, **self.options)
        elif kind in ("KernelExplainer", "SamplingExplainer"):
            values = self.theirs.shap_values(_own_rows(network, x), **{"silent": True} | self.options)
        else:
            values = self.theirs(_own_rows(network, x), **{"silent": True} | self.options).values
        values = torch.as_tensor(np.asarray(values))
        if values.dim() == x.dim():
            return values
        if network.task.outputs == 1:
            return values[..., -1]
        return torch.stack(
            [row[..., column] for row, column in zip(values, target.clamp_max(values.shape[-1] - 1).cpu(), strict=True)]
        )

    def candidates(self, network: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        for holder in (getattr(self.theirs, name, None) for name in ("explainer", "masker", "data")):
            data = getattr(holder, "data", None)
            data = data[0] if isinstance(data, list) else data
            if isinstance(data, np.ndarray | Tensor):
                with suppress(InputError):
                    data = network.schema.encode(data if network.schema.levels else torch.as_tensor(data))
                    yield from (KernelSHAP(data), GradientSHAP(data, 128))
                return
        yield from super().candidates(network, x, reference)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ShapTree(Foreign):
    """shap's TreeExplainer of the model, or of its pipeline's last step. If `proved`, its twin equals it."""

    proved: bool = False

    def run(self, network: Model, x: Tensor, target: Any) -> Any:
        if (players := network.players) is None:
            raise InputError(
                "shap's TreeExplainer needs a tree ensemble in which each feature comes from one column. Audit the "
                "ensemble on the features that it takes, or wrap your own call in ns.BlackBox."
            )
        table, final = players.table(x), flatten(network.original and network.original.subject)[-1]
        if type(final).__module__ == "xgboost.core" and "c" in (final.feature_types or ()):
            # shap cannot tell from a booster that it takes categories, so its users pass a matrix that says so.
            table = require("xgboost").DMatrix(table, enable_categorical=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                values = self.theirs.shap_values(table, **{"check_additivity": False} | self.options)
        except Exception as error:
            # shap and the tree libraries each have their own exceptions.
            raise InputError(f"shap's TreeExplainer failed on the rows ({str(error)[:300]}).") from error
        values = np.atleast_3d(values.toarray() if is_sparse(values) else values).transpose(0, 2, 1)
        return players.gather(values, target)

    def candidates(self, network: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        if self.theirs.data is None or self.theirs.feature_perturbation != "interventional":
            yield TreeSHAP()
        elif network.players is not None:
            rows = network.players.rows_behind(self.theirs.data, torch.cat([reference, x]))
            yield TreeSHAP(reference[:100] if rows is None else rows)

    def prepare(self, network: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        found: Any = super().prepare(network, x, target, reference)
        if not self.genuine or network.trees is None or (twin := found.tree_twin()) is None:
            return found
        # shap has its own reading of some libraries' comparisons, which shows only on a threshold, a blank or a level.
        rows = on_thresholds(network, reference)
        classes = torch.arange(len(rows)) % network.task.outputs
        ours, theirs = (each.explain(network, rows, classes) for each in (twin, found))
        return replace(found, proved=bool((ours - theirs).abs().max() <= 1e-5 * ours.abs().max()))

    def tree_twin(self, *, exact: bool = False) -> Explainer | None:
        return super().tree_twin(exact=exact and not self.proved)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Lime(Foreign):
    reads_every_column = True

    def run(self, network: Model, x: Tensor, target: Any) -> Any:
        if not hasattr(self.theirs, "scaler"):
            raise InputError(
                f"Of lime's explainers only the tabular one goes in as it is. Wrap {self.name} in ns.BlackBox."
            )
        regression = self.theirs.mode == "regression"

        @torch.no_grad()
        def predict(rows: np.ndarray) -> np.ndarray:
            logits = network.logits(
                network.schema.encode(rows, "samples of lime") if network.schema.levels else torch.as_tensor(rows).to(x)
            )
            return _array(logits[:, int(target)]) if regression else class_probabilities(network, logits)

        label = 1 if regression or network.task.outputs == 1 else int(target)
        row = np.asarray(_own_rows(network, x))[0]
        if row.dtype == object or len(row) != len(self.theirs.scaler.mean_):
            raise InputError(
                f"lime's explainer takes {len(self.theirs.scaler.mean_)} numbers a row, but the rows hold "
                f"{len(row)} values{', some of them text' if row.dtype == object else ''}. Wrap your own call of it "
                "in ns.BlackBox, or use ns.LIME."
            )
        with seeded_lime(self.theirs, self.seed):
            explanation = self.theirs.explain_instance(row, predict, labels=(label,), **self.options)
        weights = np.zeros((1, x.shape[1]))
        for feature, weight in explanation.local_exp[label]:
            weights[0, feature] = weight
        return weights

    def candidates(self, network: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        discretize, around = self.theirs.discretizer is not None, self.theirs.sample_around_instance
        yield LIME(
            reference, features=self.options.get("num_features", 10), discretize=discretize, around_instance=around
        )
        yield Gradient()


@contextmanager
def seeded_lime(theirs: Any, seed: int) -> Iterator[None]:
    """lime's explainers have a generator of their own, which is left as it was found."""
    state = theirs.random_state.get_state()
    theirs.random_state.seed(seed % 2**32)
    try:
        yield
    finally:
        theirs.random_state.set_state(state)


def class_probabilities(model: Model, logits: Tensor) -> np.ndarray:
    """[rows, classes], with both classes of a model that has one output."""
    shares = model.task.probabilities(logits.double())
    return _array(shares if shares.shape[1] > 1 else torch.cat([1 - shares, shares], 1))


def _own_rows(network: Model, x: Tensor) -> Any:
    """The rows with the user's own values: as an array if they are all numbers, and otherwise as the user's table."""
    rows = network.schema.decode(x)
    if isinstance(rows, Tensor):
        return _array(rows)
    values = rows.toarray() if is_sparse(rows) else np.asarray(rows)
    return (
        values.astype(float)
        if not any(isinstance(level, str) for each in network.schema.levels.values() for level in each)
        else rows
    )


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy()


_ADAPTERS: dict[str, type[Foreign]] = {"captum": _Captum, "shap": _Shap, "lime": _Lime}
