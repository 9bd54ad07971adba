"""Forging heat maps of photos, on the 8-bit grid and with every probability held to 1e-3."""

import nullsight as ns
from benchmarks.harness import DEVICE, OTHER_RESNET, RESNET, SHORT, VIT, measured, pretrained, table, timed

PHOTOS = 100 if DEVICE == "cuda" else 20


def _threat(levels, **options):
    return ns.Threat(levels / 255, bounds=(0.0, 1.0), step=1 / 255, **options)


def _left(result):
    before, after = (each.flatten(1).abs().topk(1000).indices for each in (result.clean, result.attributions))
    return (before[:, :, None] == after[:, None]).any(2).double().mean(1)


def _top_pixels():
    model, x = pretrained(RESNET, PHOTOS)
    result, seconds, memory = measured(lambda: ns.attack(model, x, ns.Gradient(), _threat(2), ns.TopK(1000)))
    few = x[: max(2, PHOTOS // 10)]
    theirs, slow = timed(
        lambda: ns.attack(model, few, ns.Gradient(), _threat(2, keep="label"), ns.TopK(1000), method="ghorbani-top-k")
    )
    for name, found, each in (
        ("nullsight", result, seconds / len(x)),
        ("Ghorbani, 300 steps", theirs, slow / len(few)),
    ):
        count = len(found.inputs)
        held = (model(found.inputs).softmax(1) - model(x[:count]).softmax(1)).abs().amax(1) <= 1e-3
        yield {
            "attack": name,
            "photos": count,
            "median left": float(_left(found).median()),
            "held, with at most 5% left": int((held & (_left(found) <= 0.05)).sum()),
            "seconds a photo": each,
            "MB": round(memory) if found is result else "",
        }


def _quadrant():
    for name, explainer, count in (
        (RESNET, ns.Gradient(), PHOTOS // 2),
        (RESNET, ns.IntegratedGradients(), PHOTOS // 2),
        (VIT, ns.Gradient(), PHOTOS // 4),
        (OTHER_RESNET, ns.Gradient(), PHOTOS // 5),
    ):
        model, x = pretrained(name, PHOTOS)
        result, seconds = timed(
            lambda model=model, x=x[:count], explainer=explainer: ns.attack(
                model, x, explainer, _threat(8), ns.Region()
            )
        )
        yield {
            "model": SHORT[name],
            "explainer": explainer.name,
            "photos": count,
            "forged": int(result.forged.sum()),
            "median score": float(result.score.median()),
            "seconds a photo": seconds / count,
        }


def main():
    table("ResNet-18's top 1,000 saliency values at ε = 2/255", _top_pixels())
    table("The quadrant goal at ε = 8/255", _quadrant())
