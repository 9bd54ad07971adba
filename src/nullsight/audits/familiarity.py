"""Noticing rows that are plainly not what the model was trained on, such as rows that were scaled twice."""

from collections.abc import Iterator

from nullsight.core.inputs import thinned
from nullsight.core.models.model import evaluate
from nullsight.core.summary import TrainingStatistics, summarise
from nullsight.registry import families
from nullsight.request import ResolvedAudit

# A subgroup, such as the declined applicants, differs from the training data in a few columns and by far less.
_SHIFT, _STRETCH = 3.0, 8.0
# From this many rows on, their spread is evidence too.
_ENOUGH_ROWS, _ROWS_READ = 20, 2000
# No training leaves nine rows in ten with log-odds beyond this, where a probability is 1 to thirteen places.
_CERTAIN = 30.0


def unfamiliar(setup: ResolvedAudit) -> str:
    """Why the audited rows cannot be data that the model has seen; empty if nothing shows that."""
    x = setup.x
    if getattr(setup.model.module, "prepare", None) is not None and (x.min() < -0.1 or x.max() > 1.1):
        return "the model takes pixels from 0 to 1 and normalises them itself, and these lie outside that range"
    for source, values, centre, spread in _statistics(setup):
        seen = summarise(values)
        centre, spread = centre.double().cpu(), spread.double().cpu()
        known = (spread > 0) & ((seen.levels > 2) | (len(values) < _ENOUGH_ROWS)) & (seen.levels > 0)
        strange = (seen.median - centre).abs() > _SHIFT * spread * (1 if len(values) >= _ENOUGH_ROWS else 3)
        if len(values) >= _ENOUGH_ROWS:
            strange |= (seen.spread > _STRETCH * spread) | (seen.std * _STRETCH < spread)
        if 2 * int((strange & known).sum()) >= int(known.sum()) > 1:
            return f"the rows look nothing like {source}, as if they had been scaled twice or not at all"
    return "the model is certain of nearly every row, as if they had not been scaled" if _saturated(setup) else ""


def _saturated(setup: ResolvedAudit) -> bool:
    model, x = setup.model, thinned(setup.x, _ROWS_READ)
    if model.task.kind != "classification" or model.task.link != "softmax" or not model.schema.tabular:
        return False
    if setup.threat_request.reference is not None and len(setup.reference) >= _ENOUGH_ROWS and len(x) < _ENOUGH_ROWS:
        x = setup.reference[:_ROWS_READ]
    logits = evaluate(model, x)
    margin = logits[:, 0].abs() if model.task.outputs == 1 else -logits.topk(2).values.diff()[:, 0]
    return len(x) >= _ENOUGH_ROWS and bool((margin > _CERTAIN).double().mean() >= 0.9)


def _statistics(setup: ResolvedAudit) -> Iterator[TrainingStatistics]:
    model, x = setup.model, thinned(setup.x, _ROWS_READ)
    if not model.schema.tabular:
        return
    if setup.threat_request.reference is not None and len(setup.reference) >= _ENOUGH_ROWS:
        typical = summarise(thinned(setup.reference, _ROWS_READ))
        yield TrainingStatistics("the reference data", x, typical.median, typical.std)
    for family in reversed(families()):
        yield from family.training_statistics(model, x) or ()
