"""LIME for tables as the lime package does it (Ribeiro et al., 2016), and C-LIME (Agarwal et al., 2021)."""

import math
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, Response, as_batch, as_points
from nullsight.core.inputs import as_tensor
from nullsight.core.models.model import Model, rows_per_pass
from nullsight.core.models.task import Output
from nullsight.errors import InputError
from nullsight.explainers.kernel_shap import MOST_FEATURES
from nullsight.explainers.prefix import affine_prefix
from nullsight.explainers.smoothgrad import Smoothed, SmoothGrad

# The bin of a missing value.
_BLANK = -1


@dataclass(frozen=True, eq=False)
class CLIME(Smoothed):
    """The slopes of a least-squares plane through the model's output under Gaussian noise around the input."""

    samples: int = 1000

    name = "c-lime"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        features = x[0].numel()
        if not features < self.samples or features > MOST_FEATURES:
            raise InputError(
                f"C-LIME needs more samples ({self.samples}) than features ({features}), and takes at most "
                f"{MOST_FEATURES} features. Raise samples, or use ns.SmoothGrad, which is its limit."
            )
        prefix = affine_prefix(model, x)
        gram = x.new_zeros(features + 1, features + 1, dtype=torch.float64)
        moments = x.new_zeros(features + 1, len(x), dtype=torch.float64)
        for noise, points in self.noisy(prefix, x):
            design = torch.nn.functional.pad(noise.flatten(1).double(), (0, 1), value=1)
            gram, moments = (
                gram + design.T @ design,
                moments + design.T @ prefix.scores(points, target, self.output).double(),
            )
        scale = gram.diagonal().clamp_min(1e-300).rsqrt()[:, None]
        plane = scale * (torch.linalg.pinv(scale * gram * scale.T, hermitian=True) @ (scale * moments))
        return plane[:-1].T.to(x.dtype).reshape(x.shape)

    def surrogate(self, x: Tensor) -> Explainer:
        return SmoothGrad(self.sigma, 32, covariance=self.covariance, output=self.output).surrogate(x)


@dataclass(frozen=True, eq=False)
class LIME(Explainer):
    """A ridge regression on samples like the `background`, weighted by their nearness to the input.

    With `discretize` its variables say whether a sample shares the input's quartile; without, they are the
    standardised features, drawn around the background's mean or, with `around_instance`, the input. The `features`
    strongest variables are kept (None keeps all), and the others get 0.
    """

    background: Any
    samples: int = 5000
    _: KW_ONLY
    features: int | None = 10
    discretize: bool = True
    around_instance: bool = False
    output: Output = field(default="probability")

    name = "lime"
    uses_gradients = False
    differentiable = False

    @property
    def response(self) -> Response:
        local = self.around_instance and not self.discretize and self.features is None
        return "invariant" if local else "other"

    @property
    def random(self) -> bool:
        return True

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        if x.dim() != 2:
            raise InputError(f"LIME explains tables, but one input has shape {tuple(x.shape[1:])}. Use ns.CLIME.")
        table = self.table(model, x)
        local = self.around_instance and not self.discretize
        own = self.values(model, x).double()
        columns = target.clamp_max(own.shape[1] - 1).tolist()
        shared = None if local else self.sampled(model, table, x)
        coefficients = []
        for row, column, first in zip(x.double(), columns, own, strict=True):
            samples = (
                torch.where(table.coded, table.samples, table.samples - table.mean + row) if local else table.samples
            )
            values = self.values(model, samples.to(x)).double() if shared is None else shared
            coefficients.append(
                self.fit(table.variables(row, samples), torch.cat([first[column, None], values[:, column]]))
            )
        return torch.stack(coefficients).to(x.dtype)

    def fit(self, variables: Tensor, values: Tensor) -> Tensor:
        """The coefficients for `variables`, [samples, features], whose first row is the input itself."""
        count = variables.shape[1]
        weights = (-(variables - variables[0]).square().sum(1) / (2 * 0.75**2 * count)).exp()
        data = torch.cat([variables, values[:, None].to(variables)], 1)
        data = (data - weights @ data / weights.sum()) * weights.sqrt()[:, None]
        moments = (data.T @ data).double()

        def ridge(chosen: Tensor, penalty: float) -> Tensor:
            gram = moments[chosen][:, chosen] + penalty * torch.eye(len(chosen)).to(moments)
            return torch.linalg.solve(gram, moments[chosen, -1])

        chosen = torch.arange(count, device=variables.device)
        if self.features is not None and 6 < self.features < count:
            chosen = (ridge(chosen, 0.01) * variables[0]).abs().topk(self.features).indices
        elif self.features is not None and self.features < count:
            # Forward selection: add the variable that explains most of what is left.
            left = moments.clone()
            picked: list[int] = []
            for _ in range(self.features):
                gain = left[:-1, -1].square() / left.diagonal()[:-1].clamp_min(1e-9)
                gain[picked] = -1
                picked.append(best := int(gain.argmax()))
                left = left - torch.outer(left[best], left[best]) / left[best, best].clamp_min(1e-9)
            chosen = chosen[picked]
        return moments.new_zeros(count).index_copy(0, chosen, ridge(chosen, 1.0))

    def table(self, model: Model, x: Tensor) -> _Table:
        background = self.background if isinstance(self.background, Tensor) else as_batch(self.background, model)
        key = "lime", background, self.samples, self.seed, self.discretize
        return model.cache(key, lambda: _sample(self, as_points(background, x, model, "background"), model))

    def sampled(self, model: Model, table: _Table, x: Tensor) -> Tensor:
        """`values` of the samples that all inputs share."""
        return model.cache((table, self.output), lambda: self.values(model, table.samples.to(x)).detach().double())

    def values(self, model: Model, x: Tensor) -> Tensor:
        """Every class's explained number, [rows, outputs]."""
        logits = torch.cat([model.logits(part) for part in x.split(rows_per_pass(x))])
        task = model.task
        # A function whose outputs have no stated meaning is explained as it stands.
        raw = self.output == "logit" or task.regressor or (task.kind is None and not model.gradients)
        return logits if raw else task.probabilities(logits)

    def surrogate(self, x: Tensor) -> Explainer:
        if self.discretize:
            return _SoftLIME(**{option.name: getattr(self, option.name) for option in fields(self)})
        spread = as_tensor(self.background, "background rows").double().std(0).nan_to_num(0)
        return SmoothGrad(spread, 32, output=self.output)


@dataclass(frozen=True, eq=False)
class _SoftLIME(LIME):
    """A search's stand-in: each quartile's mean effect, blended across the quartiles' edges so that it has a slope."""

    differentiable = True

    @property
    def random(self) -> bool:
        return False

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        table = self.table(model, x)
        effects = model.cache(("effects", table, self.output), lambda: self._effects(model, table, x))
        effects = effects[target.clamp_max(len(effects) - 1)]
        beyond = ((x.nan_to_num(0)[..., None] - table.edges) / (0.08 * table.scale[:, None])).sigmoid()
        return (effects[..., 0] + (beyond * effects.diff(dim=2)).sum(2)).to(x.dtype)

    def _effects(self, model: Model, table: _Table, x: Tensor) -> Tensor:
        values = self.sampled(model, table, x)
        member = torch.nn.functional.one_hot(table.bins(table.samples), 4).double()
        share = member.mean(0)
        spread = len(values) * (share * (1 - share)).clamp_min(1e-3)
        return torch.einsum("sfb,sc->cfb", member, values - values.mean(0)) / spread


@dataclass(frozen=True, eq=False)
class _Table:
    """The background's statistics, and the samples that all inputs share. `coded` marks columns of categories."""

    mean: Tensor
    scale: Tensor
    edges: Tensor
    coded: Tensor
    samples: Tensor
    sample_bins: Tensor | None

    def bins(self, values: Tensor) -> Tensor:
        return (values[..., None] > self.edges).sum(-1)

    def variables(self, row: Tensor, samples: Tensor) -> Tensor:
        if self.sample_bins is not None:
            same = self.sample_bins == torch.where(self.coded, row.long(), self.bins(row)).where(~row.isnan(), _BLANK)
            return torch.nn.functional.pad(same.float(), (0, 0, 1, 0), value=1)
        points = torch.cat([row[None], samples])
        return torch.where(self.coded, (points == row).double(), (points - self.mean) / self.scale).nan_to_num(0)


def _sample(lime: LIME, background: Tensor, model: Model) -> _Table:
    if len(background) < 2:
        raise InputError("LIME needs a background of several rows to learn each feature's spread. Pass one.")
    data, device = background.double().cpu().numpy(), background.device
    coded = [column in model.schema.levels for column in range(data.shape[1])]
    generator, shape = np.random.default_rng(lime.seed), (lime.samples - 1, data.shape[1])
    # A blank is a bin of its own. Elsewhere the column's median takes its place.
    blanks = np.isnan(data)
    data = np.where(blanks, np.nanmedian(np.where(blanks.all(0), 0, data), 0), data) if blanks.any() else data
    mean, scale = data.mean(0), data.std(0)
    scale = np.where(scale > 0, scale, 1)
    edges = np.percentile(data, [25, 50, 75], axis=0).T
    # A random row of each column draws its quartile, or its category, with the background's frequencies.
    drawn, bins = torch.from_numpy(generator.integers(len(data), size=shape)), None
    if lime.discretize:
        quartiles = (data > edges.T[:, None]).sum(0)
        ends = np.vstack([data.min(0), edges.T, data.max(0)])
        bins = torch.from_numpy(quartiles).gather(0, drawn)
        samples = _within(data, quartiles, ends, bins, torch.from_numpy(generator.random(shape)))
    else:
        samples = torch.from_numpy(mean + scale * generator.standard_normal(shape))
    if any(coded):
        samples[:, coded] = categories = torch.from_numpy(data[:, coded]).gather(0, drawn[:, coded])
        if bins is not None:
            bins[:, coded] = categories.long()
    if blanks.any() and bins is not None:
        blanked = torch.from_numpy(blanks).gather(0, drawn)
        samples[blanked], bins[blanked] = torch.nan, _BLANK
    parts = [torch.as_tensor(part).to(device) for part in (mean, scale, edges, coded, samples)]
    return _Table(*parts, None if bins is None else bins.to(device))  # type: ignore[call-arg]


def _within(data: np.ndarray, quartiles: np.ndarray, ends: np.ndarray, bins: Tensor, uniform: Tensor) -> Tensor:
    """For each of `bins`, a draw from the normal distribution of that quartile's values, cut off at its `ends`."""
    values, member = torch.from_numpy(data), torch.from_numpy(quartiles)

    def mean(of: Tensor) -> Tensor:
        return values.new_zeros(4, values.shape[1]).scatter_reduce(0, member, of, "mean", include_self=False)

    centre = mean(values)
    spread = math.sqrt(2) * (mean((values - centre.gather(0, member)).square()).sqrt() + 1e-11)
    low, high = (((torch.from_numpy(end) - centre) / spread).erf() for end in (ends[:-1], ends[1:]))
    place = uniform.mul_((high - low).gather(0, bins)).add_(low.gather(0, bins)).clamp_(2e-12 - 1, 1 - 2e-12)
    return place.erfinv_().mul_(spread.gather(0, bins)).add_(centre.gather(0, bins))
