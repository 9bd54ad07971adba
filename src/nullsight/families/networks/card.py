"""The card of an image: its heat maps, lying over it."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.goals.features import Hide, Promote
from nullsight.core.goals.region import Region
from nullsight.files.images import in_unit_range
from nullsight.reports.attributions import AttributionResults, Witnesses
from nullsight.reports.cards.base import Card
from nullsight.reports.pages import drawing, embedded, number, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The side of the window that SSIM is usually taken over.
_WINDOW = 7


class ImageCard(Card):
    template = "networks/card.html"
    size = (10, 2.6)

    @staticmethod
    def applies(report: AttributionResults, witnesses: Witnesses) -> bool:
        maps = witnesses.attributions
        return witnesses.inputs.dim() == 4 and maps.dim() > 2 and maps.shape[-1] > 1

    @property
    def maps(self) -> list[Tensor]:
        """[height, width], before and after the edit. They may be coarser than the image."""
        return [_flattened(attributions) for attributions in self.attributions]

    @property
    def region(self) -> Tensor | None:
        """The mask, shaped like a map, that the goal moves heat into or out of."""
        if not isinstance(self.goal, Region | Hide | Promote):
            return None
        clean = self.attributions[0]
        return _flattened(self.state(self.goal, clean).mark.view(clean.shape)) > 0

    def change(self) -> str:
        before, after = self.inputs
        most = float((after - before).abs().max())
        size = f"{number(255 * most, 2)} of 255 brightness levels" if in_unit_range(before) else number(most, 3)
        return f"changing no pixel by more than {size}"

    def effect(self) -> str:
        if (region := self.region) is None:
            return f"leaves {percent(_overlap(*self.maps))} of the heat map's hottest spots where they were"
        before, after = (percent(float(heat[region].sum() / heat.sum().clamp_min(1e-300))) for heat in self.maps)
        return f"takes the target region's share of the heat map from {before} to {after}"

    def similarity(self) -> dict[str, float]:
        """The usual measures of how alike two heat maps are."""
        from scipy.stats import spearmanr

        before, after = self.maps
        measures = {
            "Overlap of the hottest spots": _overlap(before, after),
            "Rank correlation": float(spearmanr(before.flatten(), after.flatten()).statistic),
        }
        if min(before.shape) >= _WINDOW:
            measures["SSIM"] = structural_similarity(_scaled(before), _scaled(after))
        return measures

    def picture(self) -> str:
        with drawing(self.size[0], 2.3) as figure:
            self.draw(figure)
            return embedded(figure, "jpeg")

    def draw(self, figure: Figure) -> None:
        (x, forged), (before, after) = self.inputs, self.maps
        gain = 0.5 / float((forged - x).abs().max())
        low, span = (0.0, 1.0) if in_unit_range(x) else (float(x.min()), float(x.max() - x.min()))
        photos = [(image - low) / span for image in (x, forged)]
        panels = {
            "Original": (photos[0], None),
            "Its explanation": (photos[0], before),
            "Forged": (photos[1], None),
            "The forged explanation": (photos[1], after),
            f"The edit, × {number(gain, 2)}": (0.5 + gain * (forged - x), None),
        }
        for axes, (label, (photo, heat)) in zip(figure.subplots(1, 5), panels.items(), strict=True):
            # Under a heat map the photo is grey and dim, so that its own colours are not taken for heat.
            shown = photo.permute(1, 2, 0) if len(photo) == 3 and heat is None else photo.mean(0)
            shown = shown.clamp(0, 1) * (1 if heat is None else 0.6)
            axes.imshow(shown.numpy(), cmap="gray", vmin=0, vmax=1)
            if heat is not None:
                self._overlay(axes, heat)
            axes.set_title(label, fontsize=10)
            axes.set_axis_off()

    def _overlay(self, axes: Axes, heat: Tensor) -> None:
        left, right, bottom, top = extent = axes.images[0].get_extent()
        scaled = _scaled(heat).numpy()
        axes.imshow(scaled, cmap="autumn", vmin=0, vmax=1, alpha=0.7 * scaled, extent=(left, right, bottom, top))
        if (region := self.region) is not None:
            # A border of zeros closes the outline where the region meets the image's edge.
            fine = np.pad(np.kron(region.numpy(), np.ones((4, 4))), 1)
            axes.contour(fine, [0.5], colors="#00e5ff", linewidths=2.5, extent=extent, origin="upper")


def structural_similarity(one: Tensor, other: Tensor) -> float:
    """The mean SSIM of two maps that run from 0 to 1, over square windows and with sample covariances."""
    moments = torch.stack([one, other, one * one + other * other, one * other])
    first, second, squares, product = functional.avg_pool2d(moments, _WINDOW, 1)
    means, unbiased = first * first + second * second, _WINDOW**2 / (_WINDOW**2 - 1)
    brightness = (2 * first * second + 0.01**2) / (means + 0.01**2)
    structure = (2 * unbiased * (product - first * second) + 0.03**2) / (unbiased * (squares - means) + 0.03**2)
    return float((brightness * structure).mean())


def _flattened(attributions: Tensor) -> Tensor:
    return attributions.abs().reshape(-1, *attributions.shape[-2:]).sum(0)


def _overlap(before: Tensor, after: Tensor) -> float:
    """The share of their hottest pixels that two maps have in common: the top tenth, and 1,000 at most."""
    first, second = (heat.flatten().topk(max(1, min(1000, heat.numel() // 10))).indices for heat in (before, after))
    return float(torch.isin(first, second).double().mean())


def _scaled(heat: Tensor) -> Tensor:
    return (heat / max(float(np.percentile(heat, 99)), 1e-6 * float(heat.max()), 1e-300)).clamp_max(1)
