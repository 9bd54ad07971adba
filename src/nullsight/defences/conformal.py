"""Thresholds with a promised rate of false alarms."""

import math

from torch import Tensor

from nullsight.errors import InputError


def least_clean(false_alarm: float) -> int:
    """How many clean examples it takes to promise this rate."""
    if not 0 < false_alarm < 1:
        raise InputError(f"false_alarm is {false_alarm!r}; expected a rate between 0 and 1, such as 0.05.")
    return max(1, math.ceil(1 / false_alarm - 1e-9) - 1)


def calibrate(scores: Tensor, false_alarm: float) -> float:
    """The conformal threshold: a further clean score exceeds it with a probability of at most `false_alarm`."""
    if len(scores) < (least := least_clean(false_alarm)):
        raise InputError(
            f"There are {len(scores)} clean pictures; a false-alarm rate of {false_alarm:g} takes at least {least}. "
            "Pass more, or allow a higher rate."
        )
    return float(scores.kthvalue(math.ceil((len(scores) + 1) * (1 - false_alarm) - 1e-9)).values)
