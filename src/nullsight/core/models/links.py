"""How a classifier's logits become its probabilities."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# "independent" labels each have a sigmoid, and "one-vs-rest" divides those by their sum. Under "identity" the raw
# outputs are the probabilities, as a forest's are. A model with "margins" has none of its own, and one with an
# "unknown" link has some that are none of these.
Link = Literal["softmax", "independent", "one-vs-rest", "identity", "margins", "unknown"]
# Models with these are held and shown by their scores.
SCORES_ONLY: tuple[Link, ...] = ("margins", "unknown")


def log_weights(logits: Tensor, link: Link) -> Tensor:
    """Values whose softmax is the probabilities; the logits themselves where each has its own sigmoid."""
    if link == "identity":
        return logits.clamp_min(1e-12).log()
    return functional.logsigmoid(logits) if link == "one-vs-rest" and logits.shape[1] > 1 else logits


def probabilities(logits: Tensor, link: Link) -> Tensor:
    """Shaped like the logits: one logit gives the probability of class 1."""
    if link == "identity":
        return logits
    if logits.shape[1] == 1 or link == "independent":
        return logits.sigmoid()
    weights = log_weights(logits, link)
    # Along a short last axis torch's softmax uses no vector instructions.
    return weights.T.softmax(0).T if weights.shape[1] < 16 <= len(weights) // 16 else weights.softmax(1)


def sum_to_one(values: Tensor, tolerance: float = 0.0) -> bool:
    """Whether several outputs add up to 1 in every row, as classes' probabilities do."""
    tolerance = max(tolerance, 16 * torch.finfo(values.dtype).eps)
    return values.dim() > 1 and values.shape[-1] > 1 and bool((values.sum(-1) - 1).abs().max() < tolerance)


def find_link(logits: Tensor, original: np.ndarray | None, tolerance: float) -> Link:
    """The link that gives the `original` model's probabilities, if it has any, from its copy's logits."""
    if original is None:
        return "margins"
    expected = torch.as_tensor(original).double()[:, -logits.shape[1] :]
    finite = expected.isfinite().all(1)
    # Where every sigmoid underflows, each library has its own way of dividing by their sum.
    sound = finite & (logits.amax(1) > -10)
    candidates: tuple[Link, ...] = ("softmax", "one-vs-rest", "independent")
    for link in candidates if expected.shape == logits.shape else ():
        rows = sound if link == "one-vs-rest" else finite
        if rows.any() and (probabilities(logits.double(), link) - expected)[rows].abs().max() <= tolerance:
            return link
    return "unknown"
