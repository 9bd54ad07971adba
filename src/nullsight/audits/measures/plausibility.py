"""Whether a witness would pass for a real row, given how the reference data's columns go together."""

from collections.abc import Iterator, Sequence

import numpy as np

from nullsight.audits.planning import AuditPlan, can_check_plausibility
from nullsight.core.inputs import thinned
from nullsight.reports.attributions import AttributionFinding

# More reference rows than this hardly change the regressions.
_MOST_ROWS = 5000
# Columns "move together" if the others explain this much of one's variance.
_EXPLAINED = 0.9
# One column settles another only if each of its values is seen this often, on average, and always with the same
# partner.
_REPEATS = 10

Oddity = tuple[np.ndarray, int, int]


def find_implausible(plan: AuditPlan, finding: AttributionFinding, _: Sequence[AttributionFinding]) -> dict[str, str]:
    """For each witness that gives itself away, by its row's position: how."""
    setup, witnesses = plan.sample.setup, finding.witnesses
    schema, reference = setup.model.schema, setup.reference
    if witnesses is None or not can_check_plausibility(plan):
        return {}
    real = thinned(reference, _MOST_ROWS).double().cpu().numpy()
    clean, forged = witnesses.clean_inputs.double().numpy(), witnesses.inputs.double().numpy()
    numeric = [column for column in range(schema.width) if column not in schema.levels]
    giveaways: dict[str, str] = {}
    for oddities, words in (
        (_disagreements(real, clean, forged), "{} and {} never disagree like this in the reference data"),
        (
            _departures(real, clean, forged, numeric),
            "{} and {} move together in the reference data, and here they do not",
        ),
    ):
        for odd, one, other in oddities:
            for row in witnesses.rows[odd].tolist():
                giveaways.setdefault(str(row), words.format(*(f"“{schema.label(column)}”" for column in (one, other))))
    return giveaways


def _disagreements(real: np.ndarray, clean: np.ndarray, forged: np.ndarray) -> Iterator[Oddity]:
    """Pairs in which the first column's value settles the second's, and the witnesses that break with that."""
    for one in range(real.shape[1]):
        values, first, inverse = np.unique(real[:, one], return_index=True, return_inverse=True)
        if not 1 < len(values) <= len(real) / _REPEATS:
            continue
        partners = real[first]
        for other in np.flatnonzero((partners[inverse] == real).all(0) & (partners != partners[0]).any(0)):
            pairs = set(zip(values.tolist(), partners[:, other].tolist(), strict=True))
            before, after = (
                np.array([(a, b) in pairs for a, b in zip(rows[:, one], rows[:, other], strict=True)])
                for rows in (clean, forged)
            )
            if other != one:
                yield before & ~after, one, int(other)


def _departures(real: np.ndarray, clean: np.ndarray, forged: np.ndarray, columns: list[int]) -> Iterator[Oddity]:
    """Columns that the others predict well, and the witnesses that lie further off than all but 1 real row in 1,000."""
    columns = [
        column for column in columns if np.isfinite(real[:, column]).sum() > 1 and np.nanstd(real[:, column]) > 0
    ]
    if not 1 < len(columns) <= len(real) / 3:
        return
    mean, scale = np.nanmean(real[:, columns], 0), np.nanstd(real[:, columns], 0)
    real, clean, forged = ((rows[:, columns] - mean) / scale for rows in (real, clean, forged))
    if len(real := real[np.isfinite(real).all(1)]) < 3 * len(columns):
        return
    precision = np.linalg.inv(real.T @ real / len(real) + 1e-9 * np.eye(len(columns)))
    # Row c of the precision matrix, over its diagonal entry, gives column c less its regression on the others.
    usual, before, after = (np.abs(rows @ precision / precision.diagonal()) for rows in (real, clean, forged))
    for place in np.flatnonzero(1 / precision.diagonal() < 1 - _EXPLAINED):
        limit = np.maximum(np.quantile(usual[:, place], 0.999), 1.5 * before[:, place]) + 1e-6
        partner = np.abs(np.where(np.arange(len(columns)) == place, 0, precision[place])).argmax()
        yield after[:, place] > limit, columns[place], columns[partner]
