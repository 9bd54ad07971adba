"""The explainers by their short names, set up as a careful user would from reference data."""

from collections.abc import Callable

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, suited
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import Model
from nullsight.core.models.task import Output
from nullsight.core.schema import Schema
from nullsight.core.summary import summarise, typical_row
from nullsight.errors import InputError, suggest
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import CLIME, LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.registry import all_families, families, first

# KernelSHAP's cost grows with the square of the columns, so a wider table gets it only when asked.
_WIDEST_FOR_SHAP = 64


class Reference:
    """Baselines and backgrounds from the reference rows."""

    def __init__(self, model: Model, reference: Tensor, seed: int) -> None:
        self.model, self.schema, self.seed = model, model.schema, seed
        self.rows = model.schema.observations(reference)
        # People explain what they can ask for: the probabilities of a classifier that shows no logits.
        probable = model.task.kind in ("classification", "multi-label") and model.task.link not in SCORES_ONLY
        self.output: Output = "probability" if probable and not model.white_box else "logit"

    def mean(self) -> Tensor:
        if self.rows.dim() == 4:
            # The mean of a few photos is a ghost of them; their mean colour shows nothing.
            return self.rows.mean((0, 2, 3), keepdim=True)[0]
        return typical_row(self.schema, self.rows)

    def sample(self, count: int) -> Tensor:
        if self.rows.shape[1:] != self.schema.shape:
            return self.mean()
        return self.rows[torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self.seed))[:count]]

    def sigma(self) -> Tensor | float:
        """Columns whose few values read as categories get no noise: a model may look them up in a table."""
        if self.rows.dim() == 4 or len(self.rows) < 2:
            return 0.1
        summary = summarise(self.rows)
        return (0.3 * summary.std * ~(summary.categorical & summary.whole & self.schema.tabular)).to(self.rows)


_BUILDERS: dict[str, Callable[[Reference], Explainer]] = {
    "ig": lambda data: IntegratedGradients(data.mean()),
    "gradient": lambda data: Gradient(),
    "input-x-gradient": lambda data: InputXGradient(),
    "gradient-shap": lambda data: GradientSHAP(data.sample(50)),
    "smoothgrad": lambda data: SmoothGrad(data.sigma()),
    "kernel-shap": lambda data: KernelSHAP(data.sample(16), max(512, 4 * data.rows[0].numel()), output=data.output),
    "occlusion": lambda data: Occlusion(baseline=data.mean(), output=data.output),
    "lime": lambda data: LIME(data.sample(1000)),
    "c-lime": lambda data: CLIME(data.sigma(), max(1000, 4 * data.rows[0].numel())),
}


def named_explainer(name: str, model: Model, reference: Tensor, seed: int) -> Explainer:
    """A family's own version of an explainer comes before the general one."""
    data, known = Reference(model, reference, seed), families() if name in _BUILDERS else all_families()
    tables = [*(family.explainers for family in known), _BUILDERS]
    if (explainer := first(table[name](data) for table in tables if name in table)) is None:
        names = dict.fromkeys(other for table in reversed(tables) for other in table)
        raise InputError(f"There is no explainer called {name!r}. {suggest(name, names)}")
    return suited(explainer, model)


def default_names(model: Model, x: Tensor) -> tuple[str, ...]:
    """What people most often ship for this kind of model and input."""
    schema = model.schema
    if (names := first(family.default_explainers(model, x) for family in families())) is not None:
        return names
    # Only a pipeline's twin has a gradient in a blank.
    if not model.gradients or (model.encoder is None and x.isnan().any()):
        return ("kernel-shap",)
    if schema.things == "images":
        return "gradient", "ig"
    return ("ig", "kernel-shap") if schema.tabular and schema.width <= _WIDEST_FOR_SHAP else ("ig",)


def describe_baseline(explainer: Explainer, schema: Schema, *, chosen: bool) -> str:
    """What the explainer compares a row with, in words; empty if nothing. A `chosen` one came by its short name."""
    explainer = getattr(explainer, "inner", explainer)
    if origin := getattr(explainer, "origin", None):
        return f"each field's {origin} value"
    kind = next((kind for kind in ("baseline", "background") if hasattr(explainer, kind)), None)
    if kind is None or (points := getattr(explainer, kind)) is None:
        return "the training rows, as the trees counted them" if explainer.name == "tree-shap" else ""
    if isinstance(points, int | float):
        return f"{points:g} in every feature"
    if not chosen:
        return f"the {kind} that was given"
    if kind == "background" and points.dim() > len(schema.shape):
        return f"{len(points)} reference rows, drawn at random"
    if schema.things == "images":
        return "the reference images' mean colour"
    return "the reference data's mean" + (
        ", with each category's commonest value" if schema.levels or schema.marked else ""
    )
