"""Noticing rows that are plainly not what the model was trained on, such as rows that were scaled twice."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.core.inputs import thinned
from nullsight.core.models.model import evaluate
from nullsight.core.summary import summarise
from nullsight.request import Scenario

# A subgroup, such as the declined applicants, differs from the training data in a few columns and by far less.
_SHIFT, _STRETCH = 3.0, 8.0
# From this many rows on, their spread is evidence too.
_ENOUGH_ROWS, _ROWS_READ = 20, 2000
# No training leaves nine rows in ten with log-odds beyond this, where a probability is 1 to thirteen places.
_CERTAIN = 30.0

# Some values of the audited rows, [rows, columns], and the centre and the spread that they had in training.
Trace = tuple[str, Tensor, Tensor, Tensor]


def unfamiliar(scenario: Scenario) -> str:
    """Why the audited rows cannot be data that the model has seen; empty if nothing shows that."""
    x = scenario.x
    if getattr(scenario.model.module, "prepare", None) is not None and (x.min() < -0.1 or x.max() > 1.1):
        return "the model takes pixels from 0 to 1 and normalises them itself, and these lie outside that range"
    for source, values, centre, spread in _traces(scenario):
        seen = summarise(values)
        centre, spread = centre.double().cpu(), spread.double().cpu()
        known = (spread > 0) & ((seen.levels > 2) | (len(values) < _ENOUGH_ROWS)) & (seen.levels > 0)
        strange = (seen.median - centre).abs() > _SHIFT * spread * (1 if len(values) >= _ENOUGH_ROWS else 3)
        if len(values) >= _ENOUGH_ROWS:
            strange |= (seen.spread > _STRETCH * spread) | (seen.std * _STRETCH < spread)
        if 2 * int((strange & known).sum()) >= int(known.sum()) > 1:
            return f"the rows look nothing like {source}, as if they had been scaled twice or not at all"
    return "the model is certain of nearly every row, as if they had not been scaled" if _saturated(scenario) else ""


def _saturated(scenario: Scenario) -> bool:
    model, x = scenario.model, thinned(scenario.x, _ROWS_READ)
    if model.task.kind != "classification" or model.task.link != "softmax" or not model.schema.tabular:
        return False
    if scenario.request.reference is not None and len(scenario.reference) >= _ENOUGH_ROWS and len(x) < _ENOUGH_ROWS:
        x = scenario.reference[:_ROWS_READ]
    logits = evaluate(model, x)
    margin = logits[:, 0].abs() if model.task.outputs == 1 else -logits.topk(2).values.diff()[:, 0]
    return len(x) >= _ENOUGH_ROWS and bool((margin > _CERTAIN).double().mean() >= 0.9)


def _traces(scenario: Scenario) -> Iterator[Trace]:
    model, x = scenario.model, thinned(scenario.x, _ROWS_READ)
    if not model.schema.tabular:
        return
    if scenario.request.reference is not None and len(scenario.reference) >= _ENOUGH_ROWS:
        typical = summarise(thinned(scenario.reference, _ROWS_READ))
        yield "the reference data", x, typical.median, typical.std
    if model.original is not None and hasattr(model.original.subject, "get_params"):
        from nullsight.families.tables.estimators import scaler_statistics

        places = list(getattr(model.schema, "places", range(x.shape[1])))
        centre, spread = (
            torch.from_numpy(each[places]) for each in scaler_statistics(model.original.subject, max(places) + 1)
        )
        yield "the data that the pipeline's scaler was fitted on", x, centre, spread
    vectors = getattr(getattr(model.original, "subject", None), "support_vectors_", None)
    if isinstance(vectors, np.ndarray) and vectors.shape[1:] == x.shape[1:] and len(vectors) >= _ENOUGH_ROWS:
        yield "the model's support vectors", x, torch.from_numpy(vectors.mean(0)), torch.from_numpy(vectors.std(0))
    if model.trees is not None:
        # Trees split where the training data lay.
        splits = [edges[np.abs(edges) < 1e30] for edges in model.trees.edges]
        middle = [np.percentile(each, [25, 50, 75]) if len(each) >= 8 else np.zeros(3) for each in splits]
        low, centre, high = torch.from_numpy(np.stack(middle)).T
        yield (
            "the data that the trees were grown on",
            x,
            centre,
            (high - low).index_fill(0, torch.tensor(list(model.schema.levels)).long(), 0),
        )
    yield from _first_batch_norm(scenario, x)


def _first_batch_norm(scenario: Scenario, x: Tensor) -> Iterator[Trace]:
    layer = next((each for each in scenario.model.module.modules() if type(each) is nn.BatchNorm1d), None)
    # Its running statistics start from 0 and 1, and forget those only after some steps.
    if (
        layer is None
        or layer.num_batches_tracked is None
        or (1 - (layer.momentum or 1)) ** layer.num_batches_tracked > 1e-6
    ):
        return
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        evaluate(scenario.model, x)
    if seen and seen[0].dim() == 2 and layer.running_mean is not None and layer.running_var is not None:
        yield (
            "the data that the model's batch norm was trained on",
            seen[0],
            layer.running_mean,
            layer.running_var.sqrt(),
        )
