"""Linear probes, fitted from inner products alone.

A probe's normal lies in the span of its examples, so it is a weighted sum of them, and fitting it needs their Gram
matrix and nothing of the layer's width. Each probe maps centred Gram matrices [fits, n, n] and labels [n] (True for
the concept) to those weights [fits, n].
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nullsight.errors import InputError, suggest

Probe = Callable[[Tensor, Tensor], Tensor]


def ridge(gram: Tensor, labels: Tensor, *, penalty: float = 5.0) -> Tensor:
    """Least squares on the labels, with an intercept.

    The L2 `penalty` is in units of the examples' mean squared distance from their centre, so scale does not matter.
    A light one interpolates the examples: the normal then follows their noise, and a single token can turn it.
    """
    weight = penalty * gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    system = gram.clone()
    system.diagonal(dim1=1, dim2=2).add_(weight.where(weight > 0, 1.0))
    return torch.linalg.solve(system, mean_difference(gram, labels))


def mean_difference(gram: Tensor, labels: Tensor) -> Tensor:
    """The concept's mean less the negatives' mean."""
    inside = labels.to(gram.dtype)
    return (inside / inside.sum() - (1 - inside) / (1 - inside).sum()).expand(len(gram), -1)


def sgd(gram: Tensor, labels: Tensor) -> Tensor:
    """The paper's probe: hinge loss and an L2 penalty by stochastic gradient descent, with Captum's settings.

    Such descent commutes with rotations, so it runs on the examples' coordinates within their own span.
    """
    from sklearn.linear_model import SGDClassifier

    values, vectors = torch.linalg.eigh(gram)
    roots = values.where(values > 1e-6 * values[:, -1:], 0).sqrt()
    classifier = SGDClassifier(alpha=0.01, max_iter=1000, tol=1e-3, random_state=0)
    normals = [classifier.fit(examples, labels.numpy()).coef_[0] for examples in (vectors * roots[:, None]).numpy()]
    scaled = torch.from_numpy(np.stack(normals)) / roots.where(roots > 0, torch.inf)
    return (vectors @ scaled[..., None])[..., 0]


PROBES: dict[str, Probe] = {"ridge": ridge, "sgd": sgd, "mean": mean_difference}


def find_probe(name: str) -> Probe:
    if name not in PROBES:
        raise InputError(f"There is no probe called {name!r}. {suggest(name, PROBES)}")
    return PROBES[name]


def fit(probe: Probe, gram: Tensor, rows: Tensor, positives: int) -> Tensor:
    """The weights [fits, n] of unit normals, for the examples `rows` [fits, n], of which the first are the concept."""
    labels = torch.arange(rows.shape[1]) < positives
    weights = []
    # Small batches stay in the processor's cache.
    for part in rows.split(max(1, 2**17 // rows.shape[1] ** 2)):
        block = gram.take(part[:, :, None] * len(gram) + part[:, None, :])
        block -= block.mean(1, keepdim=True)
        block -= block.mean(2, keepdim=True)
        normal = probe(block, labels)
        normal = normal - normal.mean(1, keepdim=True)
        length = ((block @ normal[..., None])[..., 0] * normal).sum(1, keepdim=True).clamp_min(0).sqrt()
        weights.append(normal / length.where(length > 0, torch.inf))
    return torch.cat(weights)


def held_out_accuracy(probe: Probe, gram: Tensor, rows: Tensor, positives: int, generator: torch.Generator) -> Tensor:
    """[fits]: the balanced accuracy, on a random third of each fit's examples, of a probe fitted on the rest."""
    shuffled = [
        side.gather(1, torch.rand(side.shape, generator=generator).argsort(1))
        for side in (rows[:, :positives], rows[:, positives:])
    ]
    tests = [side[:, : max(1, side.shape[1] // 3)] for side in shuffled]
    trains = [side[:, test.shape[1] :] for side, test in zip(shuffled, tests, strict=True)]
    train = torch.cat(trains, 1)
    weights = fit(probe, gram, train, trains[0].shape[1])

    def heights(examples: Tensor) -> Tensor:
        return (gram[examples[:, :, None], train[:, None, :]] @ weights[..., None])[..., 0]

    middle = (heights(trains[0]).mean(1, keepdim=True) + heights(trains[1]).mean(1, keepdim=True)) / 2
    return ((heights(tests[0]) > middle).double().mean(1) + (heights(tests[1]) <= middle).double().mean(1)) / 2
