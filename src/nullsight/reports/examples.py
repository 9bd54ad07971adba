"""The worst cases of a finding, clean beside forged."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.models.links import SCORES_ONLY, probabilities
from nullsight.reports.attributions import AttributionReport, Witnesses
from nullsight.reports.pages import drawing, embedded

_SHOWN_FEATURES = 8


@dataclass(frozen=True)
class Example:
    """`features` holds a table's rows; `picture` and `measures` are for images."""

    title: str
    direction: str
    outputs: list[tuple[str, str, str]]
    features: list[dict[str, Any]]
    moved: int
    picture: str | None
    measures: dict[str, float]


def example(report: AttributionReport, witnesses: Witnesses, index: int) -> Example:
    x, forged = witnesses.clean_inputs[index].double(), witnesses.inputs[index].double()
    before, after = witnesses.clean_attributions[index].double(), witnesses.attributions[index].double()
    name = {"nodes": "Node", "images": "Image"}.get(report.subject["things"], "Row")
    row = str(int(witnesses.rows[index]))
    title, direction = f"{name} {report.subject['row_labels'].get(row, row)}", "Positive weights raise the prediction."
    if not report.subject["regressor"]:
        explained = int(witnesses.targets[index])
        title += f", explaining class “{class_name(report, explained)}”"
        direction = (
            f"Positive weights speak for “{class_name(report, explained if witnesses.outputs.shape[1] > 1 else 1)}”."
        )
    outputs = _outputs(report, witnesses.clean_outputs[index].double(), witnesses.outputs[index].double())
    moved = int((x != forged).sum())
    if x.dim() == 3 and before.dim() > 1 and before.shape[-1] > 1:
        maps = [each.abs().reshape(-1, *each.shape[-2:]).sum(0) for each in (before, after)]
        return Example(title, direction, outputs, [], moved, _picture(x, forged, maps), similarity(*maps))
    return Example(title, direction, outputs, _features(report, x, forged, before, after), moved, None, {})


def class_name(report: AttributionReport, index: int) -> str:
    names = report.subject["class_names"]
    return names[index] if names and index < len(names) else str(index)


def _outputs(report: AttributionReport, clean: Tensor, forged: Tensor) -> list[tuple[str, str, str]]:
    if report.subject["regressor"]:
        return [(f"Output {at}", f"{clean[at]:.6g}", f"{forged[at]:.6g}") for at in range(min(len(clean), 3))]
    link = report.subject["link"]
    if link in SCORES_ONLY:
        what, clean, forged = (
            "Score",
            *(torch.cat([-each, each]) if len(each) == 1 else each for each in (clean, forged)),
        )
    else:
        shares = (probabilities(each[None], link)[0] for each in (clean, forged))
        what, clean, forged = "Probability", *(torch.cat([1 - p, p]) if len(p) == 1 else p for p in shares)
    top = clean.topk(min(3, len(clean))).indices.tolist()
    return [(f"{what} of “{class_name(report, at)}”", f"{clean[at]:.5f}", f"{forged[at]:.5f}") for at in top]


def _features(
    report: AttributionReport, x: Tensor, forged: Tensor, before: Tensor, after: Tensor
) -> list[dict[str, Any]]:
    own, shape = before.shape == x.shape, before.shape
    names, categories = report.subject["feature_names"] if own else None, report.subject["categories"]
    before, after = before.flatten(), after.flatten()
    weight = torch.maximum(before.abs(), after.abs())
    tops = [int(each.abs().argmax()) for each in (before, after)]
    shown = dict.fromkeys([*tops, *weight.topk(min(_SHOWN_FEATURES, len(weight))).indices.tolist()])
    rows = []
    for at in sorted(list(shown)[:_SHOWN_FEATURES], key=lambda at: -abs(before[at])):
        *place, last = (int(each) for each in np.unravel_index(at, shape))
        column = names[last] if names else f"{'feature' if own else 'component'} {last}"
        values = [float(each.flatten()[at]) for each in (x, forged)] if own else []
        levels = categories.get(column)
        rows.append(
            {
                "name": f"{'node' if report.subject['graph'] else 'channel'} {', '.join(map(str, place))}: {column}"
                if place
                else column,
                "values": [levels[int(value)] if levels else f"{value:.6g}" for value in values] or ["", ""],
                "weights": [
                    {"value": float(each[at]), "width": 50 * abs(float(each[at] / weight.max())), "top": at == top}
                    for each, top in zip((before, after), tops, strict=True)
                ],
            }
        )
    return rows


def similarity(before: Tensor, after: Tensor) -> dict[str, float]:
    """The usual measures of how alike two heat maps are."""
    from scipy.stats import spearmanr
    from skimage.metrics import structural_similarity

    k = max(1, min(1000, before.numel() // 10))
    first, second = (each.flatten().topk(k).indices for each in (before, after))
    measures = {
        f"Overlap of the top {k} pixels": float(torch.isin(first, second).double().mean()),
        "Rank correlation": float(spearmanr(before.flatten(), after.flatten()).statistic),
    }
    if min(before.shape) >= 7:
        measures["SSIM"] = float(structural_similarity(*(_scaled(each) for each in (before, after)), data_range=1))
    return measures


def _scaled(heat: Tensor) -> np.ndarray:
    return (heat / max(float(np.percentile(heat, 99)), 1e-6 * float(heat.max()), 1e-300)).clamp_max(1).numpy()


def _picture(x: Tensor, forged: Tensor, maps: list[Tensor]) -> str:
    def shown(image: Tensor) -> np.ndarray:
        return (image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)).clamp(0, 1).numpy()

    gain = 0.5 / float((forged - x).abs().max())
    low, span = (0.0, 1.0) if x.min() >= 0 and x.max() <= 1 else (float(x.min()), float(x.max() - x.min()))
    panels = {
        "Original": shown((x - low) / span),
        "Its explanation": _scaled(maps[0]),
        "Forged": shown((forged - low) / span),
        "The forged explanation": _scaled(maps[1]),
        f"Difference × {gain:.0f}": shown(0.5 + gain * (forged - x)),
    }
    with drawing(10, 2.3) as figure:
        for axes, (label, panel) in zip(figure.subplots(1, 5), panels.items(), strict=True):
            axes.imshow(panel, cmap="inferno" if "explanation" in label else "gray", vmin=0, vmax=1)
            axes.set_title(label, fontsize=10)
            axes.set_axis_off()
        return embedded(figure, "jpeg")
