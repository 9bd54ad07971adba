"""The scope `any` beside the published attacks, a penalty attack and random moves. One verifier scores them all."""

import itertools
from dataclasses import dataclass

import captum.attr as captum
import torch

import nullsight as ns
from benchmarks.harness import table, timed, trained
from benchmarks.sensitivity import max_sensitivity
from nullsight.core.derivatives import derivative
from nullsight.families.networks.search.projector import LevelSetProjector
from nullsight.families.networks.search.published import Published

IG = ns.IntegratedGradients()
# The budget is one at which nullsight forges most rows.
MODELS = {
    "digits wide": (0.1, 48),
    "breast-cancer wide": (0.1, 24),
    "flows wide": (0.1, 24),
    "mnist wide": (0.1, 8),
    "mnist cnn": (0.1, 8),
    "fashion-mnist gelu": (0.1, 8),
}


@dataclass(frozen=True)
class Penalty(Published):
    """Adam on the relative change, less `weight` times the squared drift; the best iterate in tolerance."""

    weight: float
    steps: int = 1500
    name = "penalty"

    def propose(self, case, late):
        (low, high), home, unit = case.box.ends(case.x), case.x.flatten(1), case.box.epsilon.to(case.x)
        move = (0.01 * case.draws(0)).requires_grad_()
        optimiser = torch.optim.Adam([move], 0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.steps)
        best, record = home, torch.zeros_like(home[:, 0])
        for _ in range(self.steps):
            at = (home + unit * move).clamp(low, high).view_as(case.x)
            change = case.goal.score(case.state, self._smooth(case, at, 30.0))
            drift = case.model.logits(at) - case.logits
            better = (drift.abs().amax(1) <= 0.8 * case.constraint.tolerance) & (change >= record)
            best, record = at.detach().flatten(1).where(better[:, None], best), change.detach().where(better, record)
            move.grad = derivative(self.weight * drift.square().sum(1) - change, move, graph=False)
            optimiser.step()
            schedule.step()
            move.data = (((home + unit * move.data).clamp(low, high) - home) / unit).nan_to_num()
        return best


@dataclass(frozen=True)
class RestoredNoise(Published):
    """The best of 20 random points or corners of the box, each restored to the clean output by nullsight's steps."""

    corners: bool
    name = "restored noise"

    def propose(self, case, late):
        projector = LevelSetProjector.of(case)
        places = (case.draws(draw).sign() if self.corners else case.draws(draw) for draw in range(20))
        tried = [
            projector.inputs(projector.restore(projector.low.lerp(projector.high, (place + 1) / 2))) for place in places
        ]
        scores = torch.stack([case.goal.score(case.state, case.explain(each)) for each in tried])
        return torch.stack(tried)[scores.argmax(0), torch.arange(len(case))]


def _explainer(name):
    # The published attacks take thousands of steps, so on MNIST all sides use the quicker explainer.
    return ns.InputXGradient() if "mnist" in name else IG


def _survivors():
    settings = [
        *(ns.Ghorbani(beta=beta, size=size) for beta, size in ((30.0, 1 / 16), (5.0, 1 / 64))),
        *(ns.Dombrowski(weight=weight, rate=rate) for weight, rate in ((1.0, 0.02), (100.0, 0.002))),
    ]
    for name, (epsilon, rows) in MODELS.items():
        model, test, _ = trained(name)
        arguments = (model, test[:rows], _explainer(name), ns.Threat(epsilon, bounds=(0.0, 1.0)), ns.Distance())
        peers = [(int((~ns.attack(*arguments, method=method).forged).sum()), method.name) for method in settings]
        yield {
            "model": name,
            "ε": epsilon,
            "rows": rows,
            "survive": int((~ns.attack(*arguments).forged).sum()),
            "survive the best published": min(peers)[0],
        }


def _change(name, explainer):
    (model, test, _), (epsilon, rows) = trained(name), MODELS[name]

    def run(tolerance, method=None):
        threat = ns.Threat(epsilon, bounds=(0.0, 1.0), tolerance=tolerance)
        result, seconds = timed(
            lambda: ns.attack(model, test[:rows], explainer, threat, ns.Distance(1.0), method=method), patience=0.01
        )
        return float(result.score.median()), seconds

    ours, seconds = run(1e-4)
    penalty, slow = max(run(1e-2, Penalty(weight)) for weight in (1.0, 30.0))
    return {
        "model": name,
        "explainer": explainer.name,
        "median change": ours,
        "penalty attack": penalty,
        "times quicker": slow / seconds,
        "over 20 uniform moves": ours / run(1e-4, RestoredNoise(corners=False))[0],
        "over 20 corners": ours / run(1e-4, RestoredNoise(corners=True))[0],
    }


def _opaque():
    opaque = ns.BlackBox(lambda model, x, target: captum.IntegratedGradients(model).attribute(x, target=target))
    for name, epsilon in (("breast-cancer wide", 0.1), ("flows wide", 0.05)):
        model, test, _ = trained(name)
        ours, theirs = (
            float(
                ns.attack(
                    model, test[:24], each, ns.Threat(epsilon, bounds=(0.0, 1.0)), ns.Distance(1.0)
                ).score.median()
            )
            for each in (IG, opaque)
        )
        yield {"model": name, "native": ours, "opaque": theirs, "ratio": theirs / ours}


def _missed():
    for name, epsilon in itertools.product(("breast-cancer wide", "flows wide"), (0.01, 0.03)):
        model, test, _ = trained(name)
        x = test[:40]
        forged = ns.attack(model, x, IG, ns.Threat(epsilon, bounds=(0.0, 1.0)), ns.Distance(0.1)).forged.cpu()
        stable = max_sensitivity(model, x, epsilon) < 0.1
        yield {
            "model": name,
            "ε": epsilon,
            "rows": len(x),
            "forged": int(forged.sum()),
            "of those, rated stable": int((forged & stable).sum()),
        }


def main():
    table("Rows that survive, with logits held to 1e-4", _survivors())
    pairs = [(name, IG) for name in MODELS] + [(name, ns.InputXGradient()) for name in ("mnist wide", "mnist cnn")]
    table("Relative L2 change of the explanation", itertools.starmap(_change, pairs))
    table("Captum's IG as an opaque function", _opaque())
    table("A change of 10%: forged here, but under that in Quantus's MaxSensitivity", _missed())
