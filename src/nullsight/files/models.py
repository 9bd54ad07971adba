"""Opening a model by name or from a file."""

import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nullsight import limits
from nullsight.core.models.guard import seeded
from nullsight.core.models.opening import adapt
from nullsight.errors import InputError, check_installed, require
from nullsight.files import factory
from nullsight.registry import all_families, first

_EXPECTED = (
    "timm:NAME, hf:NAME, package.module:factory, a model folder, or a skops, XGBoost, LightGBM, CatBoost, ONNX, .pt2 "
    "or pickle file"
)
# skops does not list these as safe, though they only hold numbers and settings.
_PLAIN_TYPES = {
    "numpy.dtype",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._classification.accuracy_score",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
}


def load_model(spec: str | Path, *, weights: str | Path | None = None, trust: bool = False) -> nn.Module:
    """Open a model, in evaluation mode. Image models from timm and Hugging Face take pixels in [0, 1].

    `spec` is `timm:NAME`, `hf:NAME`, a folder of either, a file, or `package.module:factory`, which `weights` fills.
    Files that can run code as they load (`.pt2`, TorchScript, pickles) need `trust`.
    """
    try:
        # Building a module draws initial weights, which must neither disturb the caller nor vary between runs.
        with seeded(0), torch.inference_mode(False):
            model = _open(str(spec), None if weights is None else Path(weights).expanduser(), trust)
            return _as_module(model, str(spec)).eval()
    except InputError:
        raise
    except Exception as error:
        check_installed(f"The model {spec}", error)
        # Each library has its own exceptions for a broken or unreachable model, and few share a base class.
        raise InputError(
            f"The model {spec} could not be loaded ({type(error).__name__}: {str(error)[:600]}). Check that it is "
            f"complete, and is {_EXPECTED}."
        ) from error


def names_factory(spec: str) -> bool:
    plain = not spec.startswith(("timm:", "hf:")) and not Path(spec).expanduser().exists()
    return plain and bool(re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", spec))


def _open(spec: str, weights: Path | None, trust: bool) -> Any:
    if names_factory(spec):
        model = factory.build(spec)
        if weights is not None:
            factory.load_weights(model, weights, trust=trust)
        return model
    if weights is not None:
        raise InputError(f"Weights were given with {spec}, which has its own. They go with package.module:factory.")
    if (path := local_path(spec)) is not None and path.is_file():
        limits.check_file(path, limits.MODEL_BYTES)
    elif path is not None and not path.is_dir():
        raise InputError(f"The model {spec} does not exist; expected {_EXPECTED}.")
    if (model := first(family.load(spec, trust) for family in all_families())) is not None:
        return model
    assert path is not None
    return _open_file(path, trust)


def local_path(spec: str) -> Path | None:
    """The file or folder that `spec` names; None for a name on a model hub."""
    scheme, _, name = spec.partition(":")
    if scheme not in ("timm", "hf") or not name:
        return Path(spec).expanduser()
    return folder if (folder := Path(name).expanduser()).is_dir() else None


def archive_members(path: Path) -> set[str]:
    """Archives are told apart by their content, since `.pt` alone stands for three formats."""
    return (
        {Path(name).name for name in limits.check_archive(path, limits.MODEL_BYTES)}
        if zipfile.is_zipfile(path)
        else set()
    )


def _open_file(path: Path, trust: bool) -> Any:
    """A file that no family has taken."""
    suffix, members = path.suffix.lower(), archive_members(path)
    if "schema.json" in members:
        return open_skops(path, trust)
    if suffix == ".safetensors":
        raise _weights_alone(path)
    if "data.pkl" in members or suffix in (".pt", ".pth", ".ckpt", ".bin"):
        factory.require_trust(path, "a PyTorch pickle", trust)
        return torch.load(path, map_location="cpu", weights_only=False)
    if suffix == ".skops":
        raise InputError(f"{path} is not a whole skops archive. Save it again with skops.io.dump.")
    if suffix in (".h5", ".hdf5", ".keras", ".pb", ".tflite"):
        raise InputError(f"{path} is a Keras or TensorFlow model. Export it to ONNX, and pass that file.")
    if suffix in (".csv", ".tsv", ".xlsx", ".parquet", ".npy", ".npz", ".json", ".py", ".txt"):
        raise InputError(f"The model is {path}; expected {_EXPECTED}.")
    factory.require_trust(path, "taken for a pickle", trust)
    import joblib

    return joblib.load(path)


def open_skops(path: Path, trust: bool, vetted: Iterable[str] = ()) -> Any:
    """The caller checks, after loading, any objects of the `vetted` types."""
    skops = require("skops.io")
    types = skops.get_untrusted_types(file=path)
    if unknown := sorted(set(types) - _PLAIN_TYPES - set(vetted)):
        factory.require_trust(path, f"a skops file that refers to {', '.join(unknown)}", trust)
    return skops.load(path, trusted=types)


def _weights_alone(path: Path | str) -> InputError:
    return InputError(
        f"{path} holds weights but no model. Name the code that builds the model, as package.module:factory, and pass "
        "this file as its weights (--weights)."
    )


def _as_module(model: Any, spec: str) -> nn.Module:
    if isinstance(model, dict):
        raise _weights_alone(spec)
    return adapt(model)
