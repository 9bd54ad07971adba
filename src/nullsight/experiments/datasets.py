"""The data sets of the algebraic paper's experiments, split for training and testing."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nullsight.errors import InputError, require

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Dataset:
    """Features scaled to [0, 1] by the training rows, as in the paper."""

    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    feature_names: tuple[str, ...] | None
    class_names: tuple[str, ...]


def _split(x: np.ndarray, y: np.ndarray, features: list[str], classes: list[str]) -> Dataset:
    order = np.random.default_rng(0).permutation(len(x))
    train, test = order[len(x) // 3 :], order[: len(x) // 3]
    low, high = x[train].min(0), x[train].max(0)
    scaled = torch.tensor(((x - low) / np.where(high > low, high - low, 1)).clip(0, 1), dtype=torch.float32)
    labels = torch.tensor(y, dtype=torch.long)
    return Dataset(scaled[train], labels[train], scaled[test], labels[test], tuple(features), tuple(classes))


def breast_cancer() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    return _split(data.data, data.target, list(data.feature_names), list(data.target_names))


def flows(folder: Path) -> Dataset:
    """ISCX VPN-nonVPN 2016. Its values span nine orders of magnitude, so their logarithms are used."""
    import pandas as pd

    table = pd.read_csv(_existing(folder / "flows" / "iscx_vpn2016_scenarioB_15s.csv")).drop_duplicates()
    labels = table.pop("class1").astype("category")
    values = np.log1p(table.to_numpy(float).clip(0))
    return _split(values, labels.cat.codes.to_numpy(), list(table.columns), list(labels.cat.categories))


def digits(folder: Path, name: str = "mnist") -> Dataset:
    """MNIST or Fashion-MNIST, flat: from `folder`, from Debian's package, or else downloaded into torch's cache."""
    places = [folder / name, *([_DEBIAN_FASHION] if name == "fashion-mnist" else [])]
    place = next((path for path in places if (path / "train-images-idx3-ubyte.gz").exists()), None)
    if place is None:
        datasets = require("torchvision.datasets")
        try:
            kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
            place = Path(kind(torch.hub.get_dir(), download=True).raw_folder)
        except (RuntimeError, OSError) as error:
            raise InputError(
                f"{places[0]} lacks the four idx .gz files, and downloading them failed: {error}"
            ) from error

    def read(file: str, header: int) -> Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress(_existing(place / file).read_bytes()), np.uint8, offset=header)
        )

    parts: list[Tensor] = []
    for split in ("train", "t10k"):
        parts.append(read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255)
        parts.append(read(f"{split}-labels-idx1-ubyte.gz", 8).long())
    train_x, train_y, test_x, test_y = parts
    return Dataset(train_x, train_y, test_x, test_y, None, tuple(map(str, range(10))))


def cora(folder: Path) -> dict[str, Tensor]:
    """The citation graph: `x` with rows that sum to one, `edge_index`, `y`, `train_idx` and `test_idx`."""
    with np.load(_existing(folder / "cora" / "cora.npz")) as file:
        graph = {key: torch.tensor(file[key]).long() for key in ("x", "edge_index", "y", "train_idx", "test_idx")}
    return graph | {"x": graph["x"] / graph["x"].sum(1, keepdim=True)}


def _existing(path: Path) -> Path:
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Pass --data with the folder that holds {path.parent.name}/{path.name}."
        )
    return path
