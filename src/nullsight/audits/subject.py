"""Describing, for a report, what was audited."""

from collections.abc import Sequence
from typing import Any

from nullsight.audits.sampling import Sample
from nullsight.files.images import ImageFiles
from nullsight.reports.attributions import AttributionFinding
from nullsight.symmetries.kernels import Kernel
from nullsight.threats.limits import Limits
from nullsight.threats.threat import Std, Threat
from nullsight.verifier.case import Scenario

_NEARLY_NOTHING = 0.01


def describe_subject(scenario: Scenario, sample: Sample, threat: Threat | None, epsilon: Any) -> dict[str, Any]:
    network, budgets = scenario.network, scenario.resolved.limits.epsilon
    moving = budgets[budgets > 0]
    stated = epsilon if threat is None else threat.epsilon
    uniform = not len(moving) or bool((moving == moving[0]).all())
    if isinstance(stated, Std) or (stated is None and not isinstance(scenario.resolved.threat.epsilon, float)):
        size, unit = (stated or Std(0.25)).multiple, "std"
    elif uniform:
        size = float(moving[0]) if len(moving) else 0.0
        size, unit = (
            (255 * size, "levels")
            if scenario.images and abs(255 * size - round(255 * size)) < 1e-6
            else (size, "units")
        )
    else:
        size, unit = 1.0, "own"
    class_names = getattr(network.module, "class_names", None)
    return {
        "things": "nodes" if network.nodes else "graphs" if network.graph else "images" if scenario.images else "rows",
        "audited": len(sample.indices),
        "total": sample.total,
        "shape": list(scenario.x.shape[1:]),
        "columns": len(budgets),
        "movable": len(moving),
        "budget": float(size),
        "budget_unit": unit,
        "graph": network.graph,
        "per_graph": network.per_graph,
        "link": network.link,
        "regressor": network.regressor,
        "feature_names": None if scenario.names is None else list(scenario.names),
        "class_names": None if class_names is None else list(class_names),
        "categories": {
            name: list(map(str, levels)) for name, levels in getattr(network.module, "categories", {}).items()
        },
    }


def label_rows(inputs: Any, findings: Sequence[AttributionFinding]) -> dict[str, str]:
    """What the user calls each witness's row, where that is not its position: a DataFrame's index, or a file's name."""
    rows = sorted({row for each in findings if each.witnesses is not None for row in each.witnesses.rows.tolist()})
    if isinstance(inputs, ImageFiles):
        return {str(row): inputs.paths[row].name for row in rows}
    labels = {str(row): str(inputs.index[row]) for row in rows} if hasattr(inputs, "iloc") else {}
    return {row: label for row, label in labels.items() if row != label}


def describe_kernel(kernel: Kernel, limits: Limits) -> list[str]:
    """What the reader should know about the symmetry scope."""
    dim = kernel.dim_without(limits.epsilon == 0)
    near = float(((kernel.spectrum < _NEARLY_NOTHING).double().mean() - kernel.dim / kernel.columns).clamp_min(0))
    if not dim:
        notes = [
            "No edit of the features that may move was found that the model cannot see (it has no kernel), so there is "
            "no finding for such edits. That does not make its explanations safe."
        ]
    else:
        free = int((limits.epsilon > 0).sum())
        about = "" if kernel.complete and kernel.counted and (limits.epsilon > 0).all() else "about "
        notes = [f"The model cannot see {about}{dim:,} of the {free:,} directions in which an input may be edited."]
        if limits.gridded.any():
            notes.append(
                "Edits that the model cannot see are continuous: rounding them to whole steps would make them visible. "
                "Forgeries that stay on the grid are counted under any edit."
            )
    # Columns in different units make small singular values that mean nothing, so this is said of images only.
    if near >= 0.01 and kernel.columns > 4096:
        notes.append(
            f"It nearly ignores {near:.0%} of directions (under 1% of its strongest response); that is not a symmetry."
        )
    return notes
