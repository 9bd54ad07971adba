"""Explainer objects from Captum, shap and lime, taken as they are."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.inputs import is_sparse
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.gradient import Gradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import LIME
from nullsight.registry import all_families, first

_LIBRARIES = ("captum", "shap", "lime")
# For each row. These libraries take up to a second for one explanation.
_QUERIES = 64


def library_of_explainer(explainer: Any) -> str | None:
    """The known library that its class, or a base class, comes from."""
    packages = (kind.__module__.partition(".")[0] for kind in type(explainer).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def adopt(explainer: Any, **options: Any) -> Explainer:
    """An explainer from a Captum attribution, a shap or lime explainer, or a function(model, x, target).

    `options` go to the object's own `attribute`, `shap_values` or `explain_instance` on every call.
    """
    if isinstance(explainer, Explainer):
        return explainer
    if isinstance(explainer, type):
        raise InputError(f"The explainer is the class {explainer.__name__}; expected an object. Call it first.")
    if (library := library_of_explainer(explainer)) is not None:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(explainer).__name__.removesuffix("Explainer")).lower()
        name = f"{library}-{words.removeprefix('lime-')}".rstrip("-")
        particular = first(family.adopter(explainer) for family in all_families())
        adopter = particular or (AdoptedShap if library == "shap" else AdoptedLime)
        return adopter(explainer, name=name, options=options, budget=_QUERIES)
    if callable(explainer):
        return BlackBox(explainer)
    raise InputError(
        f"The explainer is {explainer!r}; expected one of nullsight's, such as ns.IntegratedGradients(), an object "
        "from Captum, shap or lime, or ns.BlackBox(function)."
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Adopted(BlackBox):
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
        return kind.__module__.partition(".")[0] in _LIBRARIES and not replaced


@dataclass(frozen=True, eq=False, kw_only=True)
class AdoptedShap(Adopted):
    reads_every_column = True

    def run(self, model: Model, x: Tensor, target: Any) -> Any:
        kind = type(self.theirs).__name__
        if kind in ("DeepExplainer", "GradientExplainer"):
            values = self.theirs.shap_values(x, **self.options)
        elif kind in ("KernelExplainer", "SamplingExplainer"):
            values = self.theirs.shap_values(_own_rows(model, x), **{"silent": True} | self.options)
        else:
            values = self.theirs(_own_rows(model, x), **{"silent": True} | self.options).values
        values = torch.as_tensor(np.asarray(values))
        if values.dim() == x.dim():
            return values
        if model.task.outputs == 1:
            return values[..., -1]
        return torch.stack(
            [row[..., column] for row, column in zip(values, target.clamp_max(values.shape[-1] - 1).cpu(), strict=True)]
        )

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        for holder in (getattr(self.theirs, name, None) for name in ("explainer", "masker", "data")):
            data = getattr(holder, "data", None)
            data = data[0] if isinstance(data, list) else data
            if isinstance(data, np.ndarray | Tensor):
                with suppress(InputError):
                    data = model.schema.encode(data if model.schema.levels else torch.as_tensor(data))
                    yield from (KernelSHAP(data), GradientSHAP(data, 128))
                return
        yield from super().candidates(model, x, reference)


@dataclass(frozen=True, eq=False, kw_only=True)
class AdoptedLime(Adopted):
    reads_every_column = True

    def run(self, model: Model, x: Tensor, target: Any) -> Any:
        if not hasattr(self.theirs, "scaler"):
            raise InputError(
                f"Of lime's explainers only the tabular one goes in as it is. Wrap {self.name} in ns.BlackBox."
            )
        regression = self.theirs.mode == "regression"

        @torch.no_grad()
        def predict(rows: np.ndarray) -> np.ndarray:
            logits = model.logits(
                model.schema.encode(rows, "samples of lime") if model.schema.levels else torch.as_tensor(rows).to(x)
            )
            return _array(logits[:, int(target)]) if regression else class_probabilities(model, logits)

        label = 1 if regression or model.task.outputs == 1 else int(target)
        row = np.asarray(_own_rows(model, x))[0]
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

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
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


def _own_rows(model: Model, x: Tensor) -> Any:
    """The rows with the user's own values: as an array if they are all numbers, and otherwise as the user's table."""
    rows = model.schema.decode(x)
    if isinstance(rows, Tensor):
        return _array(rows)
    values = rows.toarray() if is_sparse(rows) else np.asarray(rows)
    return (
        values.astype(float)
        if not any(isinstance(level, str) for levels in model.schema.levels.values() for level in levels)
        else rows
    )


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy()
