"""TCAV at one layer, for any number of token sets against the same negatives and class images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nullsight.concepts.scoring import significance
from nullsight.concepts.scoring.probes import Probe, fit, held_out_accuracy, ridge
from nullsight.concepts.scoring.significance import ALPHA, NULL_RUNS, draw_runs
from nullsight.errors import InputError

LEAST_TOKENS = 2
LEAST_NEGATIVES = 4
SET_SIZE = 50


@dataclass(frozen=True, eq=False)
class Score:
    """One concept's importance for one class at one layer.

    `magnitude` is the mean sensitivity and `sign` the share of positive ones, both averaged over the runs. The
    intervals (95%) cover the choice of negative sets only. `chance` is the size of magnitude that 5% of random
    concepts exceed. `adjusted_p_value` is corrected for every test made together with this one.
    """

    magnitude: float
    sign: float
    interval: tuple[float, float]
    sign_interval: tuple[float, float]
    p_value: float
    adjusted_p_value: float
    t_test_p_value: float
    chance: float
    accuracy: float
    images: int
    cavs: Tensor = field(repr=False)  # [runs, width], unit rows
    magnitudes: Tensor = field(repr=False)  # [runs], as are the next two
    signs: Tensor = field(repr=False)
    accuracies: Tensor = field(repr=False)

    @property
    def significant(self) -> bool:
        return self.adjusted_p_value <= ALPHA


class Scorer:
    """Scores token activations. The negatives' Gram matrix and the class gradients are computed once, here.

    `negatives` is [rows, width], and is centred in place. `gradients` has one [images, width] matrix a class. `tests`
    is the number of tests that Bonferroni's correction covers. Token sets of one size meet the same negative sets.
    """

    def __init__(
        self,
        negatives: Tensor,
        gradients: Sequence[Tensor],
        *,
        probe: Probe = ridge,
        runs: int = 70,
        tests: int = 1,
        permutations: int | None = None,
        seed: int = 0,
    ) -> None:
        # Centring keeps single-precision inner products accurate where activations share a large mean.
        self.centre = negatives.mean(0)
        self.negatives = negatives.sub_(self.centre)
        self.gram = _products(self.negatives, self.negatives)
        self.gradients = gradients
        self.directions = torch.stack([each.mean(0) for each in gradients])
        self.heights = _products(self.negatives, self.directions)
        self.probe, self.runs, self.tests, self.seed = probe, runs, tests, seed
        self.permutations = permutations or significance.enough_permutations(tests)

    def score(self, tokens: Tensor) -> Score:
        """The score of the activations `tokens` [rows, width] for the first class."""
        return self.scores(tokens)[0]

    def scores(self, tokens: Tensor) -> list[Score]:
        """One score a class, all from the same CAVs."""
        tokens = tokens - self.centre
        cross = _products(tokens, self.negatives)
        gram = torch.cat([torch.cat([_products(tokens, tokens), cross], 1), torch.cat([cross.T, self.gram], 1)])
        if not gram.any():
            raise InputError("The layer puts out the same values for every token and negative. Choose another layer.")
        count, size = len(tokens), min(len(tokens), SET_SIZE, len(self.negatives) // 2)
        generator = torch.Generator().manual_seed(self.seed)

        rows = draw_runs(torch.arange(len(gram))[None], count, size, self.runs, generator)[0]
        weights = gram.new_zeros(self.runs, len(gram)).scatter_(1, rows, fit(self.probe, gram, rows, count)).to(tokens)
        cavs = torch.nn.functional.normalize(weights[:, :count] @ tokens + weights[:, count:] @ self.negatives)
        accuracies = held_out_accuracy(self.probe, gram, rows, count, generator)

        few = min(self.runs, NULL_RUNS)
        orders = torch.rand(self.permutations, len(gram), generator=generator).argsort(1)
        rows = draw_runs(orders, count, size, few, generator).flatten(0, 1)
        heights = torch.cat([_products(tokens, self.directions), self.heights])
        random = torch.einsum("fn,fnc->cf", fit(self.probe, gram, rows, count), heights[rows])
        return [
            self._summarise(_products(cavs, gradients), null.reshape(-1, few), cavs, accuracies)
            for gradients, null in zip(self.gradients, random, strict=True)
        ]

    def _summarise(self, sensitivities: Tensor, random: Tensor, cavs: Tensor, accuracies: Tensor) -> Score:
        magnitudes, signs = sensitivities.mean(1), (sensitivities > 0).double().mean(1)
        null = significance.null_distribution(random, self.runs)
        p_value = significance.permutation_p_value(float(magnitudes.mean()), null)
        low, high = significance.mean_interval(signs)
        return Score(
            magnitude=float(magnitudes.mean()),
            sign=float(signs.mean()),
            interval=significance.mean_interval(magnitudes),
            sign_interval=(max(low, 0.0), min(high, 1.0)),
            p_value=p_value,
            adjusted_p_value=min(1.0, p_value * self.tests),
            t_test_p_value=significance.t_test_p_value(magnitudes, random[: self.runs, 0]),
            chance=float(null.abs().quantile(1 - ALPHA)),
            accuracy=float(accuracies.mean()),
            images=sensitivities.shape[1],
            cavs=cavs,
            magnitudes=magnitudes,
            signs=signs,
            accuracies=accuracies,
        )


def _products(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).cpu().double()
