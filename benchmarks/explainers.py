"""Each explainer beside its peer, at the peer's best batch size, with the difference between their results."""

import captum.attr as captum
import numpy as np
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer

import nullsight as ns
from benchmarks.harness import DEVICE, RESNET, VIT, error, measured, pretrained, table, timed, trained


def _row(job, name, rows, ours, peers, target):
    """`peers` are the peer's settings; the quickest counts."""
    found, seconds, memory = measured(ours, patience=0.4)
    expected, peer_seconds, peer_memory = min(
        (measured(peer, patience=0.25) for peer in peers), key=lambda each: each[1]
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


def _batched(attribute, rows, sizes=(None, 4000, 1000)):
    return [lambda size=size: attribute(internal_batch_size=size and max(size, rows)) for size in sizes]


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
        target = model(x).argmax(1)

        def theirs(model=model, x=x, target=target, **options):
            return captum.IntegratedGradients(model).attribute(x, target=target, **options)

        def ours(model=model, x=x, target=target):
            return ns.IntegratedGradients()(model, x, target)

        yield _row("IG", name, rows, ours, _batched(theirs, rows), 2 if " " in name else 50)


def _others(name, rows):
    model, test, train = trained(name)
    x, background = test[:rows], train[:50]
    t = model(x).argmax(1)
    jobs = {
        "gradient": (ns.Gradient(), [lambda: captum.Saliency(model).attribute(x, t, abs=False)]),
        "input × gradient": (ns.InputXGradient(), [lambda: captum.InputXGradient(model).attribute(x, t)]),
        "DeepLIFT": (ns.DeepLIFT(), [lambda: captum.DeepLift(model).attribute(x, target=t)]),
        "GradientSHAP": (
            ns.GradientSHAP(background),
            [lambda: captum.GradientShap(model).attribute(x, background, 50, target=t)],
        ),
        "SmoothGrad": (
            ns.SmoothGrad(),
            [
                lambda: captum.NoiseTunnel(captum.Saliency(model)).attribute(
                    x, nt_samples=50, stdevs=0.1, target=t, abs=False
                )
            ],
        ),
        "occlusion": (
            ns.Occlusion(),
            [
                lambda each=each: captum.Occlusion(model).attribute(x, (1,), target=t, perturbations_per_eval=each)
                for each in (1, 30)
            ],
        ),
        "layer conductance": (
            ns.LayerConductance("1"),
            _batched(
                lambda **o: captum.LayerConductance(model, model[1]).attribute(x, target=t, **o), 2 * rows, (None, 4000)
            ),
        ),
        "neuron conductance": (
            ns.NeuronConductance("0", 3),
            [lambda: captum.NeuronConductance(model, model[0]).attribute(x, 3, target=t, method="gausslegendre")],
        ),
    }
    for job, (ours, peers) in jobs.items():
        yield _row(job, name, len(x), lambda ours=ours: ours(model, x, t), peers, 2)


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
        "gradient": (
            x,
            lambda: ns.Gradient()(model, x, t),
            [lambda: captum.Saliency(model).attribute(x, t, abs=False)],
        ),
        "IG": (
            one,
            lambda: ns.IntegratedGradients()(model, one, t[:1]),
            _batched(lambda **o: captum.IntegratedGradients(model).attribute(one, target=t[:1], **o), 1, (4, 10)),
        ),
    }
    if name == RESNET:
        theirs = [lambda: captum.LayerGradCam(model, model.body.layer4).attribute(x, t, relu_attributions=True)]
        jobs["Grad-CAM"] = (x, lambda: ns.GradCAM("layer4", upsample=False)(model, x, t), theirs)
    for job, (inputs, ours, peers) in jobs.items():
        row = _row(job, name.partition(".")[0], len(inputs), ours, peers, 2 if DEVICE == "cuda" else 1.2)
        if job == "gradient":
            at = x.clone().requires_grad_()
            row["peer's share in bare passes"] = (
                1e3 * timed(lambda at=at: torch.autograd.grad(model(at)[:, 0].sum(), at))[1] / row["peer ms"]
            )
        yield row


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
