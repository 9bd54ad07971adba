"""Gradient explainers on images and graphs beside Captum, and the share of its time that is the network's passes."""

from functools import partial

import captum.attr as captum
import torch

import nullsight as ns
from benchmarks.harness import (
    DEVICE,
    OTHER_RESNET,
    OTHER_VIT,
    RESNET,
    SHORT,
    VIT,
    on_cora,
    pretrained,
    table,
    timed,
    trained,
)
from benchmarks.peers import compared, settings
from nullsight.families.networks.passes.layers import find_layer

_SAMPLES = 12
_BATCHES = (None, 100, 25) if DEVICE == "cuda" else (2, 4, 8)


def _jobs(model, x, t, few, layer):
    """For each explainer: its inputs' number, ours, the peer's settings, and the passes that it takes an input."""
    every = partial(settings, x=x, target=t, rows=_BATCHES if len(x) <= 8 else (None, 20))
    some = partial(settings, x=x[:few], target=t[:few], rows=(None, 1))
    steps = [max(few, size) for size in (_BATCHES if few == 1 and DEVICE == "cpu" else (100, 10**6))]
    noisy = {"nt_samples": [_SAMPLES], "nt_samples_batch_size": [4, _SAMPLES], "stdevs": [0.1], "abs": [False]}
    jobs = {
        "gradient": (len(x), ns.Gradient(), every(captum.Saliency(model).attribute, abs=[False]), 1),
        "IG": (
            few,
            ns.IntegratedGradients(),
            some(captum.IntegratedGradients(model).attribute, internal_batch_size=steps),
            50,
        ),
        "SmoothGrad": (
            few,
            ns.SmoothGrad(samples=_SAMPLES),
            some(captum.NoiseTunnel(captum.Saliency(model)).attribute, **noisy),
            _SAMPLES,
        ),
        "GradientSHAP": (
            few,
            ns.GradientSHAP(x[-2:], _SAMPLES),
            some(captum.GradientShap(model).attribute, baselines=[x[-2:]], n_samples=[_SAMPLES]),
            _SAMPLES,
        ),
    }
    if layer is not None:
        theirs = captum.LayerGradCam(model, find_layer(model, layer)).attribute
        jobs["Grad-CAM"] = (len(x), ns.GradCAM(layer, upsample=False), every(theirs, relu_attributions=[True]), 0)
        jobs["DeepLIFT"] = (len(x), ns.DeepLIFT(), every(captum.DeepLift(model).attribute), 0)
    return jobs


def _bare(model, x):
    """The seconds of a plain forward and backward pass for one input, at the best batch size."""

    def run(size):
        at = x[:size].clone().requires_grad_()
        return timed(lambda: torch.autograd.grad(model(at)[:, 0].sum(), at))[1] / len(at)

    return min(map(run, _BATCHES if len(x) <= 8 else (None, 50)))


def _images(name, model, x, *, few=1, layer=None, only=None):
    t, bare = model(x).argmax(1), _bare(model, x)
    for job, (count, ours, peers, passes) in _jobs(model, x, t, few, layer).items():
        if only is None or job in only:
            row = compared(job, name, count, partial(ours, model, x[:count], t[:count]), peers, _goal())
            share = 1e3 * count * passes * bare / row["peer ms"]
            yield row | {"bare passes over the peer's time": f"{share:.0%}" if passes else ""}


def _goal():
    return 2 if DEVICE == "cuda" else 1.2


def _graph(layer):
    model, x, (node, *_) = on_cora(layer)
    theirs = captum.IntegratedGradients(lambda graphs: torch.stack([model(each)[node] for each in graphs]))
    peers = [partial(theirs.attribute, x[None], target=1, internal_batch_size=size) for size in (1, 5)]
    yield compared("IG", f"Cora, {layer}", 1, lambda: ns.IntegratedGradients()(model, x, (node, 1))[None], peers, 2)


def main():
    cnn, digits, _ = trained("fashion-mnist cnn")
    table(
        "Images",
        [
            *_images(SHORT[RESNET], *pretrained(RESNET, 8), layer="layer4"),
            *_images(SHORT[VIT], *pretrained(VIT, 8)),
            *_images(SHORT[OTHER_RESNET], *pretrained(OTHER_RESNET, 4), only=["gradient"]),
            *_images(SHORT[OTHER_VIT], *pretrained(OTHER_VIT, 4), only=["gradient"]),
            *_images("Fashion-MNIST CNN", cnn, digits[:200], few=20, only=["gradient", "IG", "SmoothGrad"]),
        ],
    )
    table("One node of a graph", [row for layer in ("GCNConv", "GATConv", "SAGEConv") for row in _graph(layer)])
