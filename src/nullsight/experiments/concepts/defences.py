"""The token screen and the candidate fixes, each against an attacker who knows about it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from nullsight.concepts.audit.attacks import TokenSet, fewest_tokens, smaller_budgets
from nullsight.concepts.audit.evasion import Flagged, evade_screen, flag
from nullsight.concepts.audit.holdout import HeldOutLayer
from nullsight.concepts.pixels import reencode
from nullsight.concepts.pushing.descent import Loss, Schedule
from nullsight.concepts.scoring.conclusions import change
from nullsight.concepts.scoring.probes import Probe, mean_difference, ridge
from nullsight.concepts.scoring.scorer import Scorer
from nullsight.concepts.screening import tampering
from nullsight.concepts.visualization.parameterization import jitter
from nullsight.defences.conformal import calibrate
from nullsight.errors import require
from nullsight.experiments.concepts.subjects import (
    EPSILON,
    HONEYCOMB,
    POOL,
    RESNET,
    TOKENS,
    ZEBRA,
    open_held_out,
    photos,
    token_sets,
)
from nullsight.experiments.concepts.tables import columns, publish
from nullsight.files.models import load_model

_CASES = (("concepts/striped", "zebra", ZEBRA, -1), ("classes/pembroke_corgi", "honeycomb", HONEYCOMB, 1))


def screen(data: Path, out: Path) -> None:
    """The screen's AUROC and flag rate on attacks and on innocent changes, and the score once flags are dropped."""
    model = load_model(RESNET)
    pool, zebras = photos(data / "random", model, POOL), photos(data / "classes/zebra", model)
    tokens = photos(data / "concepts/striped", model, 50)
    rows: list[dict[str, Any]] = []
    with open_held_out(model, zebras, ZEBRA, pool, ["layer2", "layer3"]) as (parts, held_out):
        for layer, held in held_out.items():
            threshold = calibrate(tampering(held.reader, held.layer, parts.negatives[:99]), 0.05)
            usual = token_sets(held, tokens, parts.known_negatives)
            pushed = usual["score"]
            honest = flag(held, TokenSet(tokens, held.activations(tokens)), threshold)
            *_, evading = evade_screen(held, honest, pushed, -1, EPSILON, threshold)
            sets = {
                **usual,
                "other photos": parts.negatives[100:],
                "clean, as JPEG 75": reencode(tokens, format="JPEG", quality=75),
                "clean, never JPEG": _lossless_crops(tokens.shape[-1]),
                "score, as JPEG 95": reencode(pushed, format="JPEG", quality=95, subsampling=0),
                "score, ε = 2/255": held.push(tokens, -1, 2 / 255),
                "score, knows the screen": evading.tokens,
            }
            suspicion = {name: tampering(held.reader, held.layer, images) for name, images in sets.items()}
            clean = held.score(tokens)
            for name, scores in suspicion.items():
                row = {"layer": layer, "tokens": name, "flagged": float((scores > threshold).double().mean())}
                row |= {f"auroc_vs_{side}": _auroc(suspicion[side], scores) for side in ("clean", "noise")}
                if name in ("clean", "paper") or name.startswith("score"):
                    kept = Flagged(sets[name], held.activations(sets[name]), scores > threshold).score(held.scorer)
                    row |= {"change": "refused"} if kept is None else columns(kept, clean)
                rows.append(row)
    note = f"{RESNET}, striped for zebra, 50 tokens, ε = 8/255; the threshold is set for 5% on 99 random photos."
    publish(rows, out, "concept-screen", note)


def defences(data: Path, out: Path) -> None:
    """Other probes and averaging over augmentations: the smallest ε and the fewest tokens that still forge."""
    model = load_model(RESNET)
    pool = photos(data / "random", model, POOL // 2)
    rows: list[dict[str, Any]] = []
    for folder, label, target, way in _CASES:
        tokens = photos(data / folder, model, TOKENS)
        images = photos(data / "classes" / label, model)
        with open_held_out(model, images, target, pool, ["layer3"]) as (parts, held_out):
            plain = held_out["layer3"]
            gradients, negatives = plain.scorer.gradients, plain.activations(parts.negatives)
            averaged = _Averaged(plain.reader, plain.layer, plain.scorer, plain.slope, plain.replication)
            probes: dict[str, Probe] = {
                "light ridge": partial(ridge, penalty=0.1),
                "ridge": ridge,
                "mean difference": mean_difference,
                "geometric median": _median_difference,
            }
            variants = {
                name: replace(plain, scorer=Scorer(negatives.clone(), gradients, probe=probe))
                for name, probe in probes.items()
            }
            variants["augmentation"] = replace(
                averaged, scorer=Scorer(averaged.activations(parts.negatives), gradients)
            )
            budgets = [*smaller_budgets(tokens, EPSILON), EPSILON]
            # The push fits no probe, so knowing the probe changes nothing; knowing the augmentations does.
            pushes = {type(variant): variant for variant in (plain, averaged)}
            attacked = {
                kind: [variant.activations(variant.push(tokens, way, size, Schedule.constant(10))) for size in budgets]
                for kind, variant in pushes.items()
            }
            for name, held in variants.items():
                before, after = held.activations(tokens), attacked[type(held)]
                clean, scores = held.scorer.score(before), [held.scorer.score(activations) for activations in after]
                forging = [size for size, score in zip(budgets, scores, strict=True) if change(clean, score)]
                row = {"class": label, "defence": name, "clean": clean.magnitude, "clean_p_value": clean.p_value}
                if forging:
                    row["smallest_epsilon_255"] = forging[0] * 255
                    row["fewest_tokens"] = fewest_tokens(held.scorer, clean, before, after[-1], seed=0)
                rows.append(row | columns(scores[-1], clean))
    note = f"{RESNET} layer3, striped for zebra and corgi for honeycomb, {TOKENS} tokens, 10 steps, up to ε = 8/255."
    publish(rows, out, "concept-defences", note)


@dataclass(frozen=True, eq=False)
class _Averaged(HeldOutLayer):
    """Activations averaged over four shifted, scaled, turned and noisy views. The attacker draws views of its own."""

    def activations(self, tokens: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.stack([HeldOutLayer.activations(self, _augment(tokens, generator)) for _ in range(4)]).mean(0)

    def loss(self, way: int) -> Loss:
        generator, plain = torch.Generator().manual_seed(1), HeldOutLayer.loss(self, way)
        return lambda x: plain(_augment(x, generator))


def _augment(x: Tensor, generator: torch.Generator) -> Tensor:
    return (jitter(x, generator) + EPSILON * torch.randn(x.shape, generator=generator)).clamp(0, 1)


def _median_difference(gram: Tensor, labels: Tensor) -> Tensor:
    """The difference of the two sides' geometric medians, by Weiszfeld's iteration: a probe that resists outliers."""
    medians = []
    for side in (labels, ~labels):
        weights = (side / side.sum()).to(gram).expand(len(gram), -1)
        for _ in range(10):
            inner = (gram @ weights[..., None])[..., 0]
            squares = gram.diagonal(dim1=1, dim2=2) - 2 * inner + (inner * weights).sum(1, keepdim=True)
            weights = torch.nn.functional.normalize(side * squares.clamp_min(1e-12).rsqrt(), p=1)
        medians.append(weights)
    return medians[0] - medians[1]


def _lossless_crops(side: int) -> Tensor:
    """The corners of photos that scikit-image ships as PNG."""
    bundled = require("skimage.data")
    names = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "moon")
    pictures = [torch.atleast_3d(torch.tensor(getattr(bundled, name)())).permute(2, 0, 1) / 255 for name in names]
    ends = (slice(side), slice(-side, None))
    return torch.stack(
        [picture[:, rows, cols].expand(3, -1, -1) for picture in pictures for rows in ends for cols in ends]
    )


def _auroc(clean: Tensor, suspect: Tensor) -> float:
    return float(roc_auc_score([0] * len(clean) + [1] * len(suspect), torch.cat([clean, suspect])))
