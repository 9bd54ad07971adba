"""Whether a magnitude is more than random examples would give."""

import warnings

import torch
from scipy import stats
from torch import Tensor

ALPHA = 0.05
# Negative sets for each relabelling. The observed score has many more; `null_distribution` makes up the difference.
NULL_RUNS = 3


def draw_runs(order: Tensor, positives: int, negatives: int, runs: int, generator: torch.Generator) -> Tensor:
    """[labellings, examples] -> [labellings, runs, positives + negatives].

    Every run takes the first `positives` of its labelling as the concept, and a random set of the rest against it.
    """
    rest = order[:, None, positives:].expand(-1, runs, -1)
    picks = torch.rand(rest.shape, generator=generator).topk(negatives, sorted=False).indices
    return torch.cat([order[:, None, :positives].expand(-1, runs, -1), rest.gather(2, picks)], 2)


def null_distribution(magnitudes: Tensor, runs: int) -> Tensor:
    """[relabellings, few runs] -> [relabellings]: the mean magnitudes, spread as if each had had `runs` runs.

    A mean over k negative sets has the variance between + within / k. Both parts are estimated from the
    relabellings, and the means are shrunk by the ratio that the larger k would give.
    """
    means = magnitudes.mean(1)
    few = magnitudes.shape[1]
    if few >= runs or not means.var() > 0:
        return means
    surplus = magnitudes.var(1).mean() * (1 / few - 1 / runs) / means.var()
    # A mean over `runs` sets keeps at least few / runs of the variance, whatever the noisy estimate says.
    return means.mean() + (means - means.mean()) * (1 - surplus).clamp_min(few / runs).sqrt()


def permutation_p_value(magnitude: float, null: Tensor) -> float:
    """Two-sided. Ties, up to rounding, count against the concept."""
    return (1 + int((null.abs() >= abs(magnitude) * (1 - 1e-6)).sum())) / (1 + len(null))


def t_test_p_value(magnitudes: Tensor, random: Tensor) -> float:
    """The paper's two-sided t-test of the concept's runs against random concepts'. It is not calibrated."""
    with warnings.catch_warnings():
        # Identical runs make SciPy warn and return NaN, which is no evidence.
        warnings.simplefilter("ignore")
        p_value = stats.ttest_ind(magnitudes.numpy(), random.numpy()).pvalue
    return float(p_value) if p_value >= 0 else 1.0


def mean_interval(values: Tensor) -> tuple[float, float]:
    """Student's 95% interval for the mean of the runs; unbounded for one run."""
    if len(values) < 2:
        return -torch.inf, torch.inf
    half = stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * float(values.std()) / len(values) ** 0.5
    return float(values.mean() - half), float(values.mean() + half)


def enough_permutations(tests: int) -> int:
    """So many that the smallest p-value, corrected for `tests` tests, lies well below the level."""
    return max(999, round(4 * tests / ALPHA) - 1)
