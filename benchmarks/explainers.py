"""Each explainer on MLPs beside its peer, at the peer's best batch size."""

from functools import partial

import captum.attr as captum
import numpy as np
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import shuffle

import nullsight as ns
from benchmarks.harness import DEVICE, table, trained
from benchmarks.peers import compared, settings
from nullsight.explainers.kernel_shap import coalitions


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
            *settings(attribute, x, t, (80, 20)),
            *settings(attribute, x, t, (None,), internal_batch_size=(None, 1000, 4000)),
        ]
        yield compared(
            "IG",
            name,
            rows,
            partial(ns.IntegratedGradients(), model, x, t),
            peers,
            2 if " " in name or rows == 10 else 40,
        )


def _others(name, rows):
    model, test, train = trained(name)
    x, background, parts = test[:rows], train[:50], {"rows": (80, 20)}
    t = model(x).argmax(1)
    tried, layers = partial(settings, x=x, target=t), dict(model.named_children())
    first, bend = ("0", "1") if isinstance(model, torch.nn.Sequential) else ("first", "bend")
    neuron = int(layers[bend](layers[first](x)).abs().sum(0).argmax())
    smoothing = {"nt_samples": [50], "stdevs": [0.1], "abs": [False]}
    jobs = {
        "gradient": (ns.Gradient(), tried(captum.Saliency(model).attribute, abs=[False])),
        "input × gradient": (ns.InputXGradient(), tried(captum.InputXGradient(model).attribute)),
        "DeepLIFT": (ns.DeepLIFT(), tried(captum.DeepLift(model).attribute)),
        "GradientSHAP": (
            ns.GradientSHAP(background),
            tried(captum.GradientShap(model).attribute, baselines=[background], n_samples=[50], **parts),
        ),
        "SmoothGrad": (
            ns.SmoothGrad(),
            tried(captum.NoiseTunnel(captum.Saliency(model)).attribute, **smoothing, **parts),
        ),
        "occlusion": (
            ns.Occlusion(),
            tried(
                captum.Occlusion(model).attribute,
                rows=(None,),
                sliding_window_shapes=[(1,)],
                perturbations_per_eval=[1, 30],
            ),
        ),
        "layer conductance": (
            ns.LayerConductance(bend),
            tried(captum.LayerConductance(model, layers[bend]).attribute, **parts),
        ),
        "neuron conductance": (
            ns.NeuronConductance(first, neuron),
            tried(
                captum.NeuronConductance(model, layers[first]).attribute,
                neuron_selector=[neuron],
                method=["gausslegendre"],
                **parts,
            ),
        ),
    }
    for job, (ours, peers) in jobs.items():
        yield compared(job, name, len(x), partial(ours, model, x, t), peers, 2)


def _model_agnostic(name, model, x, train, predict, output):
    """`predict` gives the peers their arrays of `output`s and of probabilities."""
    background = train[:50]
    theirs = shap.KernelExplainer(lambda values: predict(values, output)[:, 1], background)
    peers = [lambda: theirs.shap_values(x, nsamples=2048, l1_reg=False, silent=True)]

    def ours():
        # shap draws its coalitions on every call, so ours are not kept from an earlier one either.
        coalitions.cache_clear()
        return ns.KernelSHAP(background, output=output)(model, x, 1)

    yield compared("KernelSHAP", name, len(x), ours, peers, 2 if "pipeline" in name else 10)
    lime = LimeTabularExplainer(train, random_state=0)

    def explain():
        found = [lime.explain_instance(row, partial(predict, output="probability"), num_features=len(row)) for row in x]
        return np.array([[weight for _, weight in sorted(each.local_exp[1])] for each in found])

    yield compared("LIME", name, len(x), lambda: ns.LIME(train, features=None)(model, x, 1), [explain], 5)


def _on_torch(name, rows):
    model, test, train = trained(name)

    @torch.no_grad()
    def predict(values, output):
        logits = model(torch.as_tensor(values).float().to(DEVICE))
        return (logits if output == "logit" else logits.softmax(1)).cpu().numpy()

    return _model_agnostic(name, model, test[:rows].cpu().numpy(), train.cpu().numpy(), predict, "logit")


def _on_scikit_learn(rows):
    x, y = load_wine(return_X_y=True)
    x, y = shuffle(x, y, random_state=0)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier((32, 16), random_state=0)).fit(x, y)
    model = ns.adapt(pipeline).to(DEVICE)
    return _model_agnostic(
        "wine pipeline", model, x[-rows:], x, lambda values, output: pipeline.predict_proba(values), "probability"
    )


def main():
    table("Integrated gradients", _integrated_gradients())
    others = (("breast-cancer", 10), ("flows", 1000), ("fashion-mnist gelu", 200))
    table("Other explainers on MLPs", (row for each in others for row in _others(*each)))
    on_torch = (("breast-cancer", 20), ("breast-cancer", 1), ("flows wide", 20))
    table("KernelSHAP and LIME", (row for each in on_torch for row in _on_torch(*each)))
    table("The same on a pipeline", _on_scikit_learn(20))
