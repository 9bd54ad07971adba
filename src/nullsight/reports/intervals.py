"""The interval on a share."""

from functools import cache


@cache
def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    from scipy.stats import binomtest

    if not trials:
        return 0.0, 1.0
    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)
