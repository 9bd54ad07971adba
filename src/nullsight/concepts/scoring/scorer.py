"""TCAV at one layer, for any number of token sets against the same negatives and class images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nullsight.concepts.scoring import significance
from nullsight.concepts.scoring.probes import Probe, fit, held_out_accuracy, ridge
from nullsight.concepts.scoring.ranks import RankTest, heights, rank_test
from nullsight.concepts.scoring.replication import replication
from nullsight.concepts.scoring.significance import ALPHA, NULL_RUNS, draw_runs
from nullsight.errors import InputError

# A probe's accuracy needs one example of each side to fit and one to test, and a run takes half of the negatives.
LEAST_TOKENS = 2
LEAST_NEGATIVES = 4
SET_SIZE = 50


@dataclass(frozen=True, eq=False)
class Score:
    """One concept's importance for one class at one layer.

    `magnitude` is the mean sensitivity and `sign` the share of positive ones, both averaged over the runs. The
    intervals (95%) cover the choice of negative sets only. `chance` is the size of magnitude that 5% of random
    concepts exceed. `adjusted_p_value` is corrected for every test made together with this one.
    `replication` is the cosine to expect between the mean gradients of two halves of the class's images.
    `p_value` is a permutation test's, and `t_test_p_value` that of TCAV's usual test. `accuracy` is the probes' on
    held-out examples. `cavs`, `magnitudes`, `signs` and `accuracies` have one row a run.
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
    replication: float
    ranks: RankTest
    cavs: Tensor = field(repr=False)  # [runs, width], unit rows
    magnitudes: Tensor = field(repr=False)  # [runs], as are the next two
    signs: Tensor = field(repr=False)
    accuracies: Tensor = field(repr=False)

    @property
    def significant(self) -> bool:
        """Whether the adjusted p-value is at most 0.05."""
        return self.adjusted_p_value <= ALPHA

    @property
    def tolerated(self) -> int:
        """How many tokens may be replaced by anything, with the rank test's conclusion proved to stand."""
        return self.ranks.tolerated

    @property
    def tolerated_negatives(self) -> int:
        """How many negatives may be replaced by anything, with the rank test's conclusion proved to stand."""
        return self.ranks.tolerated_negatives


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
        self.gradients = gradients
        self.replications = [replication(gradient) for gradient in gradients]
        self.directions = torch.stack([gradient.mean(0) for gradient in gradients])
        # The rank test's proof needs heights that depend on no other example, so they are taken before centring.
        self.heights = heights(negatives, self.directions)
        # Centring keeps single-precision inner products accurate where activations share a large mean.
        self.centre = negatives.mean(0)
        self.negatives = negatives.sub_(self.centre)
        self.gram = _products(self.negatives, self.negatives)
        self.probe, self.runs, self.tests, self.seed = probe, runs, tests, seed
        self.permutations = permutations or significance.enough_permutations(tests)

    def score(self, tokens: Tensor) -> Score:
        """The score of the activations `tokens` [rows, width] for the first class."""
        return self.scores(tokens)[0]

    def magnitude(self, tokens: Tensor) -> float:
        """`score(tokens).magnitude`, without the cost of the permutations."""
        gram = self._gram(tokens - self.centre)
        rows = self._draw(torch.arange(len(gram))[None], self.runs, torch.Generator().manual_seed(self.seed))
        along = torch.cat([heights(tokens, self.directions), self.heights])[rows, 0]
        return float((fit(self.probe, gram, rows, len(tokens)) * along).sum(1).mean())

    def scores(self, tokens: Tensor) -> list[Score]:
        """One score a class, all from the same CAVs."""
        count, along = len(tokens), torch.cat([heights(tokens, self.directions), self.heights])
        tokens = tokens - self.centre
        gram, generator = self._gram(tokens), torch.Generator().manual_seed(self.seed)

        rows = self._draw(torch.arange(len(gram))[None], self.runs, generator)
        weights = gram.new_zeros(self.runs, len(gram)).scatter_(1, rows, fit(self.probe, gram, rows, count)).to(tokens)
        cavs = torch.nn.functional.normalize(weights[:, :count] @ tokens + weights[:, count:] @ self.negatives)
        accuracies = held_out_accuracy(self.probe, gram, rows, count, generator)

        few = min(self.runs, NULL_RUNS)
        rows = self._draw(torch.rand(self.permutations, len(gram), generator=generator).argsort(1), few, generator)
        random = torch.einsum("fn,fnc->cf", fit(self.probe, gram, rows, count), along[rows])
        return [
            self._summarise(index, null.reshape(-1, few), along[:count, index], cavs, accuracies)
            for index, null in enumerate(random)
        ]

    def _gram(self, centred: Tensor) -> Tensor:
        """The Gram matrix of the tokens followed by the negatives."""
        cross = _products(centred, self.negatives)
        gram = torch.cat([torch.cat([_products(centred, centred), cross], 1), torch.cat([cross.T, self.gram], 1)])
        if not gram.any():
            raise InputError("The layer puts out the same values for every token and negative. Choose another layer.")
        return gram

    def _draw(self, orders: Tensor, runs: int, generator: torch.Generator) -> Tensor:
        """[labellings, examples] -> [labellings × runs, examples of one fit]."""
        count = orders.shape[1] - len(self.negatives)
        return draw_runs(orders, count, min(count, SET_SIZE, len(self.negatives) // 2), runs, generator).flatten(0, 1)

    def _summarise(self, index: int, random: Tensor, along: Tensor, cavs: Tensor, accuracies: Tensor) -> Score:
        sensitivities = _products(cavs, self.gradients[index])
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
            replication=self.replications[index],
            ranks=rank_test(along, self.heights[:, index], self.tests),
            cavs=cavs,
            magnitudes=magnitudes,
            signs=signs,
            accuracies=accuracies,
        )


def _products(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).cpu().double()
