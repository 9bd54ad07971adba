"""The algebraic paper's figures."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

import nullsight as ns
from nullsight.core.explainer import Explainer
from nullsight.experiments.datasets import Dataset
from nullsight.reports.pages import COLOURS, drawing


def heat_maps(model: nn.Module, images: Mapping[str, Tensor], explainers: Mapping[str, Explainer], path: Path) -> None:
    """A column for each flat 28×28 image, with its explanations under it. The first is the clean one."""
    x = torch.cat(list(images.values()))
    logits = model(x).detach()
    with drawing(2 * len(x), 2 * (1 + len(explainers)) + 0.3) as figure:
        grid = figure.subplots(1 + len(explainers), len(x), subplot_kw={"xticks": [], "yticks": []})
        for axes, title, image, change in zip(grid[0], images, x, (logits - logits[0]).abs().amax(1), strict=True):
            axes.imshow(image.view(28, 28), cmap="gray", vmin=0, vmax=1)
            axes.set_title(f"{title}\nlogits move {change:.0e}", fontsize=9)
        for row, (name, explainer) in zip(grid[1:], explainers.items(), strict=True):
            maps = explainer(model, x)
            limit = float(maps.abs().quantile(0.998))
            row[0].set_ylabel(name)
            for axes, heat in zip(row, maps, strict=True):
                axes.imshow(heat.view(28, 28), cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.savefig(path, dpi=110)


def bars(model: nn.Module, x: Tensor, explainers: Mapping[str, Explainer], data: Dataset, path: Path) -> None:
    """The clean and forged explanation of one row, side by side, for each explainer."""
    threat, names = ns.Threat(0.3, bounds=(0.0, 1.0)), data.feature_names or ()
    with drawing(11, 4.2) as figure:
        for axes, (name, explainer) in zip(figure.subplots(1, len(explainers)), explainers.items(), strict=True):
            result = ns.attack(model, x, explainer, threat, ns.TopK(5), scope="symmetry")
            clean, forged = result.clean[0], result.attributions[0]
            shown = torch.cat([clean.abs().topk(5).indices, forged.abs().topk(5).indices]).tolist()
            shown = list(dict.fromkeys(shown))
            places = torch.arange(len(shown))
            axes.barh(places - 0.2, clean[shown], 0.4, color=COLOURS[0], label="clean")
            axes.barh(places + 0.2, forged[shown], 0.4, color=COLOURS[1], label="forged")
            axes.set_yticks(places, [names[index] for index in shown])
            axes.invert_yaxis()
            axes.set_xlabel(f"{name} attribution (logits move by {float(result.drift[0]):.0e})")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        figure.suptitle(
            f"One row, predicted “{data.class_names[int(model(x).argmax())]}” before and after an edit of at most 0.3"
        )
        figure.savefig(path, dpi=110)
