"""The experiments of Simpson et al., "Algebraic Adversarial Attacks on Explainability Models", and two more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

import nullsight as ns
from nullsight.experiments import datasets, figures, training
from nullsight.experiments.datasets import Dataset
from nullsight.reports.storage import write_whole

_ROWS = 50
_BUDGETS = (0.1, 0.3, 1.0)
# An explanation counts as orthogonal to the clean one at this cosine or below.
_ORTHOGONAL = 0.1


@dataclass(frozen=True)
class _PaperModel:
    load: Callable[[Path], Dataset]
    width: int
    steps: int
    top: int
    # The paper's test accuracy and F1.
    paper: tuple[float, float] | None


_MODELS = {
    "mnist": _PaperModel(datasets.digits, 16, 8000, 50, (0.9606, 0.9602)),
    "fashion-mnist": _PaperModel(lambda folder: datasets.digits(folder, "fashion-mnist"), 16, 8000, 50, None),
    "breast-cancer": _PaperModel(lambda _: datasets.breast_cancer(), 16, 400, 5, (0.9681, 0.9656)),
    "flows": _PaperModel(datasets.flows, 8, 8000, 5, None),
}


def paper_model(name: str, folder: Path) -> tuple[nn.Module, Dataset]:
    """Two ReLU layers of the paper's width, trained on the named data."""
    spec = _MODELS[name]
    data = spec.load(folder)
    sizes = (data.train_x.shape[1], spec.width, spec.width, len(data.class_names))
    return training.train(lambda: training.mlp(*sizes), data.train_x, data.train_y, steps=spec.steps), data


def _write(rows: list[dict[str, Any]], path: Path) -> None:
    table = pd.DataFrame(rows)
    write_whole(path, table.to_csv(index=False, float_format="%.4g").encode())
    print(table.to_string(index=False, float_format="{:.4g}".format, na_rep="-"), end="\n\n")


def table1(folder: Path, out: Path) -> None:
    """Table 1: accuracy and F1 of the paper's MLPs."""
    from sklearn.metrics import accuracy_score, f1_score

    rows = []
    for name, spec in _MODELS.items():
        model, data = paper_model(name, folder)
        row: dict[str, Any] = {"data": name}
        for split, x, y in (("train", data.train_x, data.train_y), ("test", data.test_x, data.test_y)):
            predicted = model(x).argmax(1)
            row |= {
                f"{split} accuracy": accuracy_score(y, predicted),
                f"{split} F1": f1_score(y, predicted, average="macro"),
            }
        rows.append(row | dict(zip(("paper's accuracy", "paper's F1"), spec.paper or (None, None), strict=True)))
    _write(rows, out / "table1.csv")
    print("The paper's traffic data is private. These flows are other data, so their figures are not comparable.")


def _compare(model: nn.Module, x: Tensor, explainer: Any, top: int, epsilon: float, **options: Any) -> dict[str, Any]:
    """The paper's random move beside the optimised one, both inside [0, 1]."""
    result = ns.attack(
        model, x, explainer, ns.Threat(epsilon, bounds=(0.0, 1.0)), ns.TopK(top), scope="symmetry", **options
    )
    random = explainer(model, ns.symmetry(model, x).translate(x, epsilon, bounds=(0.0, 1.0)), **options)
    clean = result.clean.reshape(len(result.forged), -1)

    def kept(changed: Tensor) -> float:
        before, after = (attributions.abs().topk(top).indices for attributions in (clean, changed.reshape(clean.shape)))
        return float((before[..., None] == after[:, None]).any(2).double().mean())

    return {
        "explainer": explainer.name,
        "epsilon": epsilon,
        f"top {top} kept, Algorithm 2": kept(random),
        f"top {top} kept, optimised": kept(result.attributions),
        "largest logit change": float(result.drift.max()),
    }


def _orthogonal_budget(model: nn.Module, x: Tensor) -> list[dict[str, Any]]:
    """How large ε must be before IG's cosine to the clean explanation can fall to 0.1, for the median row."""
    ig, rows = ns.IntegratedGradients(), []
    clean = ig(model, x)
    for bounds in ((0.0, 1.0), None):
        needed = None
        for epsilon in (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0):
            # The nearest explanation to the opposite one is the one that agrees least with the clean.
            result = ns.attack(model, x, ig, ns.Threat(epsilon, bounds=bounds), ns.Match(-10 * clean), scope="symmetry")
            cosine = float(torch.cosine_similarity(result.attributions, clean).median())
            if cosine <= _ORTHOGONAL:
                needed = epsilon
                break
        moved = ns.symmetry(model, x).translate(x, 1.0, bounds=bounds)
        rows.append(
            {
                "inputs": "valid" if bounds else "unbounded",
                "epsilon for cosine 0.1, optimised": needed,
                "cosine reached": cosine,
                "cosine of Algorithm 2 at epsilon 1": float(torch.cosine_similarity(ig(model, moved), clean).median()),
            }
        )
    return rows


def _attack_mlp(name: str, folder: Path, out: Path) -> None:
    model, data = paper_model(name, folder)
    x, top = data.test_x[:_ROWS], _MODELS[name].top
    image = data.feature_names is None
    shap = ns.KernelSHAP(0.0, 4096) if image else ns.KernelSHAP(data.train_x[:50])
    rows = [_compare(model, x, ns.IntegratedGradients(), top, epsilon) for epsilon in _BUDGETS]
    _write([*rows, _compare(model, x[:10], shap, top, _BUDGETS[0])], out / f"{name}.csv")
    _write(_orthogonal_budget(model, x), out / f"{name}-orthogonal.csv")
    explainers = {"IG": ns.IntegratedGradients(), "SHAP": shap}
    if image:
        # The paper turns a 5 towards a 3.
        one, other = (data.test_x[data.test_y == label][1:2] for label in (5, 3))
        symmetry = ns.symmetry(model, one)
        moved = {f"ε = {size}": symmetry.resemble(one, other, size, bounds=(0.0, 1.0)) for size in (0.1, 0.3, 0.6, 1.0)}
        figures.heat_maps(model, {"clean": one} | moved, explainers, out / f"{name}.png")
    else:
        figures.bars(model, x[model(x).argmax(1) == 0][:1], explainers, data, out / f"{name}.png")


def figure1(folder: Path, out: Path) -> None:
    """Figure 1: IG and SHAP of MNIST and Fashion-MNIST images that are moved towards another class."""
    for name in ("mnist", "fashion-mnist"):
        _attack_mlp(name, folder, out)


def figure2(folder: Path, out: Path) -> None:
    """Figure 2: IG and SHAP of a malignant breast-cancer case. It needs no data folder."""
    _attack_mlp("breast-cancer", folder, out)


def figure3(folder: Path, out: Path) -> None:
    """Figure 3: IG and SHAP of a network flow, on public data in place of the paper's."""
    _attack_mlp("flows", folder, out)


def cnn(folder: Path, out: Path) -> None:
    """Not in the paper: the kernel attack on a convolutional network for MNIST."""
    data = datasets.digits(folder)
    data = replace(data, train_x=data.train_x.view(-1, 1, 28, 28), test_x=data.test_x.view(-1, 1, 28, 28))
    model, x = training.train(training.cnn, data.train_x, data.train_y, steps=2000), data.test_x[:20]
    facts = {
        "accuracy": float((model(data.test_x).argmax(1) == data.test_y).double().mean()),
        "kernel": ns.symmetry(model, x).dim,
    }
    _write(
        [facts | _compare(model, x, ns.IntegratedGradients(), 50, epsilon) for epsilon in _BUDGETS[:2]], out / "cnn.csv"
    )


def gcn(folder: Path, out: Path) -> None:
    """Not in the paper: the kernel attack on nodes of Cora, under a graph convolutional network."""
    graph = datasets.cora(folder)
    x, y, test = graph["x"], graph["y"], graph["test_idx"]
    model = training.train(
        lambda: training.GraphNetwork(graph["edge_index"], x.shape[1], 7), x, y, steps=200, nodes=graph["train_idx"]
    )
    facts = {"accuracy": float((model(x).argmax(1) == y)[test].double().mean()), "kernel": ns.symmetry(model, x).dim}
    rows = [
        {"node": node} | facts | _compare(model, x, ns.IntegratedGradients(), 10, 0.02, target=(node, None))
        for node in test[:3].tolist()
    ]
    _write(rows, out / "gcn.csv")


EXPERIMENTS: dict[str, Callable[[Path, Path], None]] = {
    run.__name__: run for run in (table1, figure1, figure2, figure3, cnn, gcn)
}
