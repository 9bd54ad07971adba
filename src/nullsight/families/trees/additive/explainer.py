"""An additive model's own explanation."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, as_batch
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.gradient import InputXGradient
from nullsight.families.tables.pipelines import flatten

if TYPE_CHECKING:
    from nullsight.families.trees.additive.terms import Additive


@dataclass(frozen=True, eq=False)
class Terms(Explainer):
    """What each column adds to the logit or prediction of a scorecard, an EBM or a linear model.

    An EBM's pairs follow the columns, each as a reason of its own.

    Attributes:
        background: The rows that a mean is taken over, or a best value where a column has no bins. In an audit it is
            the reference data unless given. An EBM's terms are centred already, and need none.
        origin: What a term is measured from: its `"mean"`, or its `"best"` value, the one least in favour of the
            explained class. Unset, `"best"` for an optbinning scorecard, and otherwise `"mean"`.
    """

    background: Any = None
    origin: Literal["mean", "best"] | None = field(default=None, kw_only=True)
    # [classes, terms]: the origins, once they have been found.
    _centres: Tensor | None = field(default=None, kw_only=True, repr=False)

    name = "terms"
    uses_gradients = False
    differentiable = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.origin not in (None, "mean", "best") or self.output != "logit":
            raise InputError("Terms explains the logit, from the origin 'mean' or 'best'.")

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        values = terms_of(model, x).values(x.detach().cpu().double().numpy())
        return self.centred(model, x, target, values)

    def centred(self, model: Model, x: Tensor, target: Tensor, values: np.ndarray) -> Tensor:
        """[rows, outputs, terms] -> the attributions. A lone output speaks for both classes."""
        centres, target = self._fitted(model, x, None)._centres, target.cpu()
        assert centres is not None
        own = torch.from_numpy(values)[torch.arange(len(values)), target.clamp_max(values.shape[1] - 1)]
        return (own - centres[target]).to(x)

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return self._fitted(model, x, reference)

    def surrogate(self, x: Tensor) -> Explainer:
        return InputXGradient()

    def linearised(self) -> Explainer | None:
        return InputXGradient()

    def _fitted(self, model: Model, x: Tensor, reference: Tensor | None) -> Terms:
        """With its origins in place of the rows that they come from."""
        from nullsight.families.trees.additive.readers import is_ebm, is_scorecard

        if self._centres is not None:
            return self
        terms, final = terms_of(model, x), flatten(model.original and model.original.subject)[-1]
        origin = self.origin or ("best" if is_scorecard(final) else "mean")
        rows = reference if self.background is None else as_batch(self.background, model)
        outputs, classes = model.task.outputs, max(model.task.classes, model.task.outputs)
        if origin == "mean" and self.background is None and is_ebm(final):
            return replace(self, origin=origin, _centres=torch.zeros(classes, terms.count).double())
        if rows is None and (origin == "mean" or not terms.stepwise):
            raise InputError(f"Terms needs typical rows to find each term's {origin} value: ns.Terms(background).")
        values = terms.values((x[:1] if rows is None else rows).cpu().double().numpy())
        ends = np.stack([values.max(0), values.min(0)])
        for term, table in terms.tables.items():
            bins = table.values.reshape(-1, values.shape[1])
            ends[..., term] = bins.max(0), bins.min(0)
        # A low value of a lone logit speaks for the first class, so there the best is the greatest.
        best = ends[:, 0] if classes > outputs else ends[1]
        centres = best if origin == "best" else np.broadcast_to(values.mean(0), best.shape)
        return replace(self, background=None, origin=origin, _centres=torch.tensor(centres))


def find_terms(model: Model, x: Tensor) -> Additive | None:
    """The model as a sum of terms, or None if it is not one. Other models are spared importing the readers."""
    final = flatten(model.original.subject)[-1:] if model.original is not None else []
    if not any(hasattr(part, name) for part in final for name in ("coef_", "term_scores_", "binning_process_")):
        return None
    from nullsight.families.trees.additive.terms import additive_of

    return additive_of(model, x)


def terms_of(model: Model, x: Tensor) -> Additive:
    if (terms := find_terms(model, x)) is None:
        raise InputError(
            "terms explains an EBM with no steps before it, an optbinning scorecard, or a linear model behind steps "
            "that treat each column alone. Use ns.KernelSHAP, which explains any model."
        )
    return terms
