"""Repairing a tree ensemble: keep the splits, and refit the leaves."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.models.model import Model
from nullsight.pipelines import flatten
from nullsight.repairs.base import Method
from nullsight.trees.readers import reader_for
from nullsight.verifier.case import Question


class Refit(Method):
    """It steadies path-dependent TreeSHAP. Other explainers read the same leaves, and are judged afresh."""

    name = "the leaves were refitted"
    strengths = (0.15, 0.4, 1.0, 2.0, 4.0, 8.0, 20.0)
    # The forecast takes the model's noise for signal, so it ran well above the true loss on credit tables.
    auc_cost = 0.0075

    def applies(self, model: Model, question: Question) -> bool:
        return model.trees is not None

    def prepare(self, model: Model, question: Question, x: Tensor) -> Callable[[float], Any]:
        from nullsight.trees.refit import refit_leaves

        assert model.trees is not None
        assert model.original is not None
        trees, subject, reference = model.trees, model.original.subject, x.cpu().double().numpy()
        final = flatten(subject)[-1]
        reader: Any = reader_for(final)

        def edit(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
            draws = torch.from_numpy(random.uniform(-1, 1, rows.shape))
            return question.space.sample(torch.from_numpy(rows).to(x), draws.to(x)).cpu().double().numpy()

        def build(strength: float) -> Any:
            classifies = not model.task.regressor
            fitted = refit_leaves(trees, reference, edit, strength, classifies=classifies, seed=question.seed)
            changed = reader.with_leaves(final, np.split(fitted.value, trees.roots[1:]))
            # The copy of a pipeline takes the new estimator wherever the original holds the old one.
            return copy.deepcopy(subject, {id(final): changed})

        return build
