"""The three checks, on a population with its outputs and the attributions that are claimed for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nullsight.audits.crosscheck.dependence import Imitation, mean_of
from nullsight.core.explainer import Explainer, as_batch, as_points, innermost
from nullsight.core.goals.base import unit
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.core.summary import summarise, typical_row
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.reports.pages import number
from nullsight.reports.understatement import MATTERS_TO_OUTPUT, TIMES, ColumnCheck, Estimate, Letters

# Attributions that add up to the outputs correlate with them at least this well, in any units.
_ADDS_UP = 0.9
# Real rows say too little if an imitation of the outputs explains less of their variance than this.
_IMITATED = 0.5
# A column belongs in a letter if it leads the first reason outside it by this share of the margin's unit.
_CLEARLY = 0.05
# Each value of a column with no more than this many is looked at alone. Within a band of a number's values, honest
# explanations differ too much for that.
_FEW_VALUES = 12
# A smaller background cannot be told from a random one.
_LEAST_BACKGROUND = 20


@dataclass(frozen=True, eq=False)
class Claim:
    """`attributions` are for the first rows of `x`, which are in random order. `outputs` lists the forms that they may
    explain, such as logits and probabilities. `sensitivities` are slopes, and not parts of the output."""

    schema: Schema
    x: Tensor
    outputs: Sequence[np.ndarray]
    attributions: np.ndarray
    letter: ReasonCodes
    sensitivities: bool = False

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for column, name in enumerate(self.letter.reason_names(self.schema.width, self.schema.names)):
            groups.setdefault(name, []).append(column)
        return groups

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return np.stack([values[:, columns].sum(1) for columns in self.groups.values()], 1)

    @cached_property
    def fit(self) -> tuple[np.ndarray, float]:
        """The form of the outputs that the attributions come nearest to adding up to, and that correlation."""
        total = self.attributions.sum(1)
        with np.errstate(invalid="ignore", divide="ignore"):
            correlations = np.nan_to_num([np.corrcoef(total, form[: len(total)])[0, 1] for form in self.outputs])
        return self.outputs[int(abs(correlations).argmax())], float(abs(correlations).max())

    @property
    def rough(self) -> bool:
        """Whether the attributions do not add up to the outputs, or each row names only its main columns."""
        named = self.attributions != 0
        return self.fit[1] < _ADDS_UP or bool(np.ptp(named.sum(1)) == 0 and named[0].sum() < named.any(0).sum())

    @cached_property
    def claimed(self) -> np.ndarray:
        """[rows, groups], in the units of the first form of the outputs."""
        values, spread = self.attributions, self.outputs[0][: len(self.attributions)].std()
        if self.sensitivities:
            x = self.x[: len(values)].double().cpu().numpy()
            values = values * np.nan_to_num(x - np.nanmean(x, 0), posinf=0, neginf=0)
        values = self.by_group(values)
        size = values.sum(1).std() if not self.rough or self.sensitivities else np.sqrt((values**2).mean(0).sum())
        return values * spread / (size or 1)

    def describe(self) -> list[ColumnCheck]:
        checks = []
        for name, values in zip(self.groups, self.claimed.T, strict=True):
            # Where attributions are no parts of the output, their size is all that they claim.
            centred = values - values.mean() * (not self.rough)
            spread = Estimate(*np.sqrt(np.maximum(mean_of(centred**2), 0)).tolist())
            checks.append(ColumnCheck(name, mean_of(abs(values)), spread))
        return checks


def check_real_rows(claim: Claim, checks: list[ColumnCheck], *, suspects_only: bool) -> str:
    """Fill in each `dependence`, or only where it may be far above the claim. Returns why that could not be done."""
    x = claim.x.double().cpu().numpy().clip(-1e30, 1e30)
    # A form that the attributions do not add up to would be unfair to them where it bends.
    outputs = claim.outputs[0] if claim.rough else claim.fit[0]
    imitation = Imitation(x, outputs * claim.outputs[0].std() / outputs.std(), claim.schema)
    if imitation.explained < _IMITATED:
        return f"what real rows show, as the columns account for only {max(imitation.explained, 0):.0%} of the outputs"
    groups = list(claim.groups.values())
    ceilings = imitation.ceilings(groups) if suspects_only else np.full(len(groups), np.inf)
    for at, (check, columns, ceiling) in enumerate(zip(checks, groups, ceilings, strict=True)):
        if ceiling > max(TIMES * check.spread.high, MATTERS_TO_OUTPUT * claim.outputs[0].std()):
            checks[at] = replace(check, dependence=imitation.dependence(columns))
    return ""


def check_population(claim: Claim, checks: list[ColumnCheck], values: np.ndarray) -> None:
    """Fill in each `population`, from the interventional SHAP `values` of the first rows."""
    for at, own in enumerate(claim.by_group(values).T):
        checks[at] = replace(checks[at], population=mean_of(abs(own)))


def check_letters(
    claim: Claim, checks: list[ColumnCheck], values: np.ndarray, decisions: Mapping[str, np.ndarray]
) -> None:
    """Fill in each column's `letters`. For each decision, its rows have the sign that speaks for it, and others 0."""
    k, rows = claim.letter.k, len(values)
    for decision, signs in decisions.items():
        true, claimed = (part * signs[:rows, None] for part in (claim.by_group(values), claim.claimed[:rows]))
        edge, claimed_edge = (-np.sort(-np.pad(part, [(0, 0), (0, k + 1)]))[:, k, None] for part in (true, claimed))
        belongs = true - edge > _CLEARLY * unit(torch.from_numpy(true)).numpy()[:, None]
        left_out = belongs & (claimed <= claimed_edge)
        for at, columns in enumerate(claim.groups.values()):
            parts = {"": np.ones(rows, bool)} | (_by_value(claim, columns[0], rows) if len(columns) == 1 else {})
            letters = (
                Letters(
                    decision,
                    value,
                    int(abs(signs[:rows][part]).sum()),
                    int(belongs[part, at].sum()),
                    int(left_out[part, at].sum()),
                )
                for value, part in parts.items()
            )
            checks[at] = replace(checks[at], letters=[*checks[at].letters, *(own for own in letters if own.belongs)])


def _by_value(claim: Claim, column: int, rows: int) -> dict[str, np.ndarray]:
    cells, levels = claim.x[:rows, column].double().cpu().numpy(), claim.schema.levels.get(column)
    known, blank = np.unique(cells[~np.isnan(cells)]), {"blank": np.isnan(cells)}
    if levels or len(known) <= _FEW_VALUES:
        return {f"“{levels[int(cell)]}”" if levels else number(cell): cells == cell for cell in known} | blank
    return blank if blank["blank"].any() else {}


def check_background(
    claim: Claim, checks: list[ColumnCheck], values: np.ndarray, own: np.ndarray, signs: set[float]
) -> None:
    """Fill in each `bias`, from the population values of the background's `own` rows.

    A background row's part in a column's mean attribution is minus its own value, so rows that are high in a column
    lower that column for everyone. `signs` are the directions in which a contribution is a reason.
    """
    population, background = claim.by_group(values), claim.by_group(own)
    shifts = background.mean(0) - population.mean(0)
    # A rare and large value makes the background's own spread the fairer one.
    errors = np.maximum(population.std(0), background.std(0)) * math.sqrt(1 / len(background) + 1 / len(population))
    for at, (shift, error) in enumerate(zip(shifts.tolist(), errors.tolist(), strict=True)):
        bias = max(sign * shift for sign in signs)
        checks[at] = replace(checks[at], bias=bias, standard_errors=bias / error if error else 0.0)


def background_of(explainer: Explainer, model: Model) -> Tensor | None:
    """The rows that it compares with, if they are enough to test."""
    if (points := getattr(_built_in(explainer), "background", None)) is None:
        return None
    return rows if len(rows := as_batch(points, model)) >= _LEAST_BACKGROUND else None


def has_central_baseline(explainer: Explainer, model: Model, population: Tensor) -> bool:
    """Whether it compares each row with one baseline, in the middle of the population."""
    own = _built_in(explainer)
    if (baseline := getattr(own, "baseline", 0.0 if own.name == "input-x-gradient" else None)) is None:
        return False
    summary, point = summarise(population), as_points(baseline, population[:1], model)[0].double().cpu()
    ends = torch.stack([typical_row(model.schema, population).double().cpu(), summary.median]).aminmax(dim=0)
    return not ((point - point.clamp(*ends)).abs() > summary.std / 2).any()


def _built_in(explainer: Explainer) -> Explainer:
    """The explainer itself or, for the user's own, the built-in one that it was seen to equal."""
    own = innermost(explainer)
    likeness = own.behaviour.likeness if isinstance(own, BlackBox) else None
    return likeness.explainer if likeness is not None and likeness.close else own
