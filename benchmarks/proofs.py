"""How many rows of a network are decided, by a witness or a proof, under any edit."""

import torch
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from torch import nn

import nullsight as ns
from benchmarks.harness import cpu_timed, table
from nullsight.core.models.guard import seeded
from nullsight.experiments import training

ROWS = 60


def _module(activation, x, y, hidden):
    with seeded(1):
        model = training.mlp(x.shape[1], *hidden, int(y.max()) + 1)
    model[1] = model[3] = activation()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(x).float()), torch.tensor(y)).backward()
        optimiser.step()
    return model.eval()


def _decided():
    for name, load, hidden in (("breast cancer", load_breast_cancer, (128, 64)), ("wine", load_wine, (32, 16))):
        x, y = load(return_X_y=True)
        x = scale(x)
        rows = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(1))[:ROWS]]
        models = {each.__name__: _module(each, x, y, hidden) for each in (nn.ReLU, nn.Tanh, nn.Sigmoid)}
        models["MLPClassifier"] = MLPClassifier(hidden, max_iter=500, random_state=1).fit(x, y)
        for kind, model in models.items():
            result = ns.attack(model, rows, "ig", ns.Threat(ns.Std(0.25)), ns.TopK(1), reference=x)
            _, seconds = cpu_timed(lambda result=result: result.certified)
            forged, restated, certified = (
                int(each.sum()) for each in (result.forged, result.restated, result.certified)
            )
            yield {
                "network": f"{name}, {kind}",
                "forged": forged,
                "restated": restated,
                "certified": certified,
                "decided": f"{(forged + restated + certified) / ROWS:.0%}",
                "CPU seconds a row": f"{seconds / ROWS:.2f}",
            }


def main():
    table(f"Of {ROWS} rows, under any edit of 0.25 standard deviations", _decided())
