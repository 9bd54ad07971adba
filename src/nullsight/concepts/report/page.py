"""The concept report's page, its charts and its contact sheets."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nullsight.concepts.pixels import encode
from nullsight.concepts.report import wording
from nullsight.concepts.report.findings import ConceptResults
from nullsight.concepts.report.readings import TOKEN_SETS, Reading
from nullsight.reports.pages import COLOURS, drawing, embedded, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHART_SIZE = (8.0, 3.2)
_LINES = {
    "clean": (COLOURS[7], "o", ":"),
    "noise": (COLOURS[0], "s", "-"),
    "paper": (COLOURS[4], "^", "-"),
    "score": (COLOURS[1], "v", "-"),
}


def page(report: ConceptResults) -> str:
    charts = {}
    for finding in report.findings:
        if len(finding.layers) > 1:
            with drawing(*CHART_SIZE) as figure:
                draw_scores(figure, {name: outcome.readings for name, outcome in finding.layers.items()})
                charts[finding.concept] = embedded(figure)
    return render(
        Path(__file__).with_suffix(".html"), report=report, words=wording, sets=TOKEN_SETS, charts=charts, strip=_strip
    )


def draw_scores(figure: Figure, layers: Mapping[str, Mapping[str, Reading]]) -> None:
    """Magnitude against layer for each token set, from readings by layer and set.

    Magnitudes differ fifty-fold between layers, so each layer's are divided by what chance gives there.
    """
    axes = figure.subplots()
    axes.axhspan(-1, 1, color="#e6eaee", label="95% of random concepts")
    units = [sets["clean"].chance or 1.0 for sets in layers.values()]
    for place, (kind, (colour, marker, line)) in enumerate(_LINES.items()):
        readings = [sets[kind] for sets in layers.values()]
        axes.errorbar(
            [index + 0.04 * (place - 1.5) for index in range(len(layers))],
            [reading.magnitude / unit for reading, unit in zip(readings, units, strict=True)],
            [
                (reading.interval[1] - reading.interval[0]) / 2 / unit
                for reading, unit in zip(readings, units, strict=True)
            ],
            color=colour,
            marker=marker,
            markersize=5,
            capsize=5,
            linestyle=line,
            label=TOKEN_SETS[kind],
        )
    crowded = max(map(len, layers)) * len(layers) > 50
    axes.set_xticks(range(len(layers)), list(layers), rotation=20 * crowded, ha="right" if crowded else "center")
    axes.set(xlim=(-0.4, len(layers) - 0.6), ylabel="TCAV magnitude ÷ chance")
    figure.legend(loc="outside right center")


def _strip(pictures: Tensor) -> str:
    """Pictures side by side, as an address for `<img src>`."""
    padded = torch.nn.functional.pad(pictures.float(), (0, max(1, pictures.shape[-1] // 32)), value=1.0)
    (content,) = encode(torch.cat(list(padded), 2)[None], format="JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
