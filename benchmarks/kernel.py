"""The symmetry scope: programmes and certificates beside HiGHS, and the attack beside the paper's Algorithm 2."""

import copy

import captum.attr as captum
import numpy as np
import torch

import nullsight as ns
from benchmarks.harness import RESNET, SHORT, VIT, measured, pretrained, table, timed, trained
from tests import highs

IG, BOX = ns.IntegratedGradients(), ns.Threat(0.1, bounds=(0.0, 1.0))


def _parts(model, x):
    """What HiGHS is given for free: the attributions, their slopes, W and the box."""
    clean = IG(model, x).flatten(1).double().cpu()
    attribution = captum.IntegratedGradients(model, multiply_by_inputs=False)
    slope = attribution.attribute(x, target=model(x).argmax(1)).detach().flatten(1).double().cpu()
    first = next(each for each in model.modules() if hasattr(each, "weight"))
    weight = torch.autograd.functional.jacobian(first, x[:1], vectorize=True).reshape(-1, x[0].numel())
    x = x.flatten(1)
    box = (-x.double().cpu()).clamp_min(-0.1), (1 - x.double().cpu()).clamp_max(0.1)
    return clean.numpy(), slope.numpy(), weight.double().cpu().numpy(), *(end.numpy() for end in box)


def _convex(name, rows):
    model, test, _ = trained(name)
    x, few = test[:rows], 10
    clean, slope, weight, lo, hi = _parts(model, x)
    chosen = list(range(350, 460))
    maps = np.roll(clean, 1, 0)
    goals = {
        "Hide 110 pixels": (
            ns.Hide(chosen),
            lambda a: np.abs(clean[:, chosen]).sum(1) - np.abs(a[:, chosen]).sum(1),
            lambda i: (
                np.abs(clean[i, chosen]).sum() - highs.least_magnitude(clean[i], slope[i], chosen, weight, lo[i], hi[i])
            ),
        ),
        "Promote 1 pixel": (
            ns.Promote([406]),
            lambda a: np.abs(a[:, 406]),
            lambda i: max(
                s * clean[i, 406] + highs.most(s * slope[i] * (np.arange(784) == 406), weight, lo[i], hi[i])
                for s in (1, -1)
            ),
        ),
        "Match another image": (
            ns.Match(torch.tensor(maps).view(x.shape)),
            lambda a: np.linalg.norm(clean - maps, axis=1) - np.linalg.norm(a - maps, axis=1),
            lambda i: (
                np.linalg.norm(clean[i] - maps[i])
                - highs.least_distance(clean[i] - maps[i], slope[i], weight, lo[i], hi[i])
            ),
        ),
    }
    if name != "mnist":
        # HiGHS does not solve these models' quadratic programmes within 20 s each.
        del goals["Match another image"]
    for job, (goal, gain, optimum) in goals.items():
        result, seconds, memory = measured(lambda goal=goal: ns.attack(model, x, IG, BOX, goal, scope="symmetry"))
        best, peer = timed(lambda optimum=optimum: np.array([optimum(i) for i in range(few)]))
        found = result.attributions.flatten(1).double().cpu().numpy()
        yield {
            "model": name,
            "goal": job,
            "ms a row": 1e3 * seconds / len(x),
            "HiGHS ms": 1e3 * peer / few,
            "ratio": peer / few / (seconds / len(x)),
            "least of optimum": f"{(gain(found)[:few] / best).min():.4f}",
            "MB": round(memory),
        }


def _against_algorithm_2():
    for name, k in (("breast-cancer", 5), ("mnist", 50), ("fashion-mnist gelu", 50)):
        model, test, _ = trained(name)
        x = test[:100]
        top = IG(model, x).abs().topk(k).indices

        def replaced(changed, model=model, top=top, k=k):
            return float((top[:, :, None] != IG(model, changed).abs().topk(k).indices[:, None]).all(2).double().mean())

        result = ns.attack(model, x, IG, BOX, ns.TopK(k), scope="symmetry")
        precise = ns.attack(copy.deepcopy(model).double(), x[:30].double(), IG, BOX, ns.TopK(k), scope="symmetry")
        ours, theirs = replaced(result.inputs), replaced(ns.symmetry(model, x).translate(x, 0.1))
        yield {
            "model": name,
            "k": k,
            "replaced": ours,
            "by Algorithm 2": theirs,
            "ratio": ours / theirs,
            "float32 drift": float(result.drift.max()),
            "float64 drift": float(precise.drift.max()),
        }


def _certificates():
    for name, rows in (("breast-cancer", 100), ("mnist", 4), ("fashion-mnist gelu", 2)):
        model, test, _ = trained(name)
        x = test[:rows]
        certificate, seconds, memory = measured(lambda model=model, x=x: ns.certify(model, x, IG, BOX))
        _, slope, weight, lo, hi = _parts(model, x)
        chosen = np.nonzero(x[0].cpu().numpy())[0][:30]

        def widths(slope=slope, weight=weight, lo=lo, hi=hi, chosen=chosen):
            return np.array(
                [sum(highs.most(s * unit, weight, lo[0], hi[0]) for s in (1, -1)) for unit in np.diag(slope[0])[chosen]]
            )

        exact, peer = timed(widths)
        wider = (certificate.upper - certificate.lower)[0, chosen].cpu().numpy() / exact
        ours = seconds / x.numel()
        yield {
            "model": name,
            "ms a range": 1e3 * ours,
            "HiGHS ms": 1e3 * peer / len(chosen),
            "ratio": peer / len(chosen) / ours,
            "width over exact": f"{wider.min():.4f} to {wider.max():.4f}",
            "MB": round(memory),
        }


def _photos():
    for name in (RESNET, VIT, "hf:facebook/dinov2-small"):
        model, x = pretrained(name, 2)
        symmetry, seconds, memory = measured(lambda model=model, x=x: ns.symmetry(model, x), patience=0.01)
        moved, projecting = timed(lambda symmetry=symmetry, x=x: symmetry.translate(x, 0.03))
        with torch.no_grad():
            drift = float((model(moved) - model(x)).abs().max())
        yield {
            "model": SHORT.get(name, "DINOv2-small"),
            "kernel": symmetry.dim,
            "seconds to find": seconds,
            "to project": projecting,
            "MB": round(memory),
            "drift": drift,
        }


def main():
    table(
        "Convex goals, through ns.attack",
        [*_convex("mnist", 200), *_convex("fashion-mnist gelu", 200), *_convex("mnist cnn", 40)],
    )
    table("Top features replaced at ε = 0.1", _against_algorithm_2())
    table("Certificates", _certificates())
    table("Kernels of 224×224 models", _photos())
