"""Each explainer beside its peer, at the peer's best batch size, with the difference between their results."""

import itertools
from functools import partial

import captum.attr as captum
import numpy as np
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer

import nullsight as ns
from benchmarks.harness import DEVICE, RESNET, VIT, error, measured, pretrained, table, timed, trained
from nullsight.models.layers import find_layer


def _row(job, name, rows, ours, peers, target):
    """`peers` are the peer's settings; the quickest counts."""
    found, seconds, memory = measured(ours, patience=0.4)
    expected, peer_seconds, peer_memory = min(
        (measured(peer, patience=0.15) for peer in peers), key=lambda each: each[1]
    )
    return {
        "job": job,
        "model": name,
        "rows": rows,
        "ms": 1e3 * seconds,
        "peer ms": round(1e3 * peer_seconds, 2),
        "ratio": peer_seconds / seconds,
        "target": target,
        "difference": error(found, expected),
        "MB": round(memory),
        "peer MB": round(peer_memory),
    }


def _settings(attribute, x, target, rows=(None, 80, 20), **choices):
    """The peer on the whole batch and in parts, under each choice of its options."""
    options = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
    sizes = {min(size or len(x), len(x)) for size in rows}

    def run(size, chosen):
        return torch.cat(
            [attribute(part, target=t, **chosen) for part, t in zip(x.split(size), target.split(size), strict=True)]
        )

    return [partial(run, size, chosen) for size in sizes for chosen in options]


def _integrated_gradients():
    for name, rows in (
        ("breast-cancer", 569),
        ("flows", 1000),
        ("mnist", 1000),
        ("mnist", 10),
        ("flows wide", 1000),
        ("fashion-mnist gelu", 300),
    ):
        model, test, train = trained(name)
        x = torch.cat([test, train])[:rows]
        t = model(x).argmax(1)
        attribute = captum.IntegratedGradients(model).attribute
        peers = [
            *_settings(attribute, x, t, (80, 20)),
            *_settings(attribute, x, t, (None,), internal_batch_size=(None, 1000, 4000)),
        ]
        yield _row("IG", name, rows, partial(ns.IntegratedGradients(), model, x, t), peers, 2 if " " in name else 50)


def _others(name, rows):
    model, test, train = trained(name)
    x, background, parts = test[:rows], train[:50], {"rows": (80, 20)}
    t = model(x).argmax(1)
    settings, neuron = partial(_settings, x=x, target=t), int(model[:2](x).abs().sum(0).argmax())
    smoothing = {"nt_samples": [50], "stdevs": [0.1], "abs": [False]}
    jobs = {
        "gradient": (ns.Gradient(), settings(captum.Saliency(model).attribute, abs=[False])),
        "input × gradient": (ns.InputXGradient(), settings(captum.InputXGradient(model).attribute)),
        "DeepLIFT": (ns.DeepLIFT(), settings(captum.DeepLift(model).attribute)),
        "GradientSHAP": (
            ns.GradientSHAP(background),
            settings(captum.GradientShap(model).attribute, baselines=[background], n_samples=[50], **parts),
        ),
        "SmoothGrad": (
            ns.SmoothGrad(),
            settings(captum.NoiseTunnel(captum.Saliency(model)).attribute, **smoothing, **parts),
        ),
        "occlusion": (
            ns.Occlusion(),
            settings(
                captum.Occlusion(model).attribute,
                rows=(None,),
                sliding_window_shapes=[(1,)],
                perturbations_per_eval=[1, 30],
            ),
        ),
        "layer conductance": (
            ns.LayerConductance("1"),
            settings(captum.LayerConductance(model, model[1]).attribute, **parts),
        ),
        "neuron conductance": (
            ns.NeuronConductance("0", neuron),
            settings(
                captum.NeuronConductance(model, model[0]).attribute,
                neuron_selector=[neuron],
                method=["gausslegendre"],
                **parts,
            ),
        ),
    }
    for job, (ours, peers) in jobs.items():
        yield _row(job, name, len(x), partial(ours, model, x, t), peers, 2)


def _model_agnostic(name, rows):
    model, test, train = trained(name)
    x = test[:rows]

    @torch.no_grad()
    def logits(values):
        return model(torch.as_tensor(values).float().to(DEVICE))

    theirs = shap.KernelExplainer(lambda values: logits(values)[:, 1].cpu().numpy(), train[:50].cpu().numpy())
    peers = [lambda: theirs.shap_values(x.cpu().numpy(), nsamples=2048, l1_reg=False, silent=True)]
    yield _row("KernelSHAP", name, rows, lambda: ns.KernelSHAP(train[:50])(model, x, 1), peers, 10)
    lime = LimeTabularExplainer(train.cpu().numpy(), random_state=0)

    def explain():
        found = [
            lime.explain_instance(row, lambda values: logits(values).softmax(1).cpu().numpy(), num_features=len(row))
            for row in x.cpu().numpy()
        ]
        return np.array([[weight for _, weight in sorted(each.local_exp[1])] for each in found])

    yield _row("LIME", name, rows, lambda: ns.LIME(train, features=None)(model, x, 1), [explain], 5)


def _photos(name):
    model, x = pretrained(name, 8)
    t, one = model(x).argmax(1), x[:1]
    jobs = {
        "gradient": (x, ns.Gradient(), _settings(captum.Saliency(model).attribute, x, t, (8, 2), abs=[False]), 8),
        "IG": (
            one,
            ns.IntegratedGradients(),
            _settings(captum.IntegratedGradients(model).attribute, one, t[:1], (1,), internal_batch_size=[3, 10]),
            50,
        ),
    }
    if name == RESNET:
        theirs = captum.LayerGradCam(model, find_layer(model, "layer4")).attribute
        jobs["Grad-CAM"] = (
            x,
            ns.GradCAM("layer4", upsample=False),
            _settings(theirs, x, t, (8, 2), relu_attributions=[True]),
            None,
        )
    at = x[:4].clone().requires_grad_()
    bare = timed(lambda: torch.autograd.grad(model(at)[:, 0].sum(), at))[1] / len(at)
    for job, (inputs, ours, peers, passes) in jobs.items():
        row = _row(
            job,
            name.partition(".")[0],
            len(inputs),
            partial(ours, model, inputs, t[: len(inputs)]),
            peers,
            2 if DEVICE == "cuda" else 1.2,
        )
        yield row | {"bare passes over the peer's time": "" if passes is None else 1e3 * passes * bare / row["peer ms"]}


def main():
    table("Integrated gradients", _integrated_gradients())
    table(
        "Other explainers on MLPs",
        [*_others("breast-cancer", 10), *_others("flows", 1000), *_others("fashion-mnist gelu", 200)],
    )
    table(
        "KernelSHAP and LIME",
        [
            *_model_agnostic("breast-cancer", 1),
            *_model_agnostic("breast-cancer", 20),
            *_model_agnostic("flows wide", 20),
        ],
    )
    table("Photos", [*_photos(RESNET), *_photos(VIT)])
