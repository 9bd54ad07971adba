import copy
import pickle
import sys
import tomllib
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import skops.io
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from torch import nn

import nullsight as ns
from nullsight import limits
from nullsight.errors import EXTRAS
from nullsight.families.networks.passes.layers import activation, find_layer
from nullsight.families.tables.opening import encode

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = pd.DataFrame({"size": np.linspace(0, 9, 20), "colour": ["red", "blue", "green", "red"] * 5})
Y = np.arange(20) % 2


class Net(nn.Module):
    def __init__(self, spelled_out=False):
        super().__init__()
        self.first, self.last, self.spelled_out = nn.Linear(4, 6), nn.Linear(6, 2), spelled_out

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden.view(x.shape[0], 6) if self.spelled_out else hidden)


@pytest.mark.parametrize("search", [False, True])
def test_skops_needs_no_trust(search, tmp_path):
    first = make_column_transformer((StandardScaler(), make_column_selector("size")), remainder=OneHotEncoder())
    estimator = make_pipeline(first, MLPClassifier(4, max_iter=2))
    if search:
        estimator = GridSearchCV(estimator, {"mlpclassifier__alpha": [0.1]}, cv=2, scoring="accuracy")
    skops.io.dump(estimator.fit(TABLE, Y), tmp_path / "model.skops")
    model = ns.load_model(tmp_path / "model.skops")
    logits = model(encode(model, TABLE)).detach()
    np.testing.assert_allclose(logits.sigmoid()[:, 0], estimator.predict_proba(TABLE)[:, 1])


def test_skops_refusals(tmp_path):
    skops.io.dump(make_pipeline(FunctionTransformer(copy.copy), LogisticRegression()), tmp_path / "code.skops")
    with pytest.raises(ns.InputError, match=r"copy\.copy.*--trust"):
        ns.load_model(tmp_path / "code.skops")


def test_a_missing_extra_names_its_command(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"x")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ns.InputError, match=r"pip install .*\[onnx\]"):
        ns.load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("spec", ["model.pkl", "on_import.py:build", "on_call.py:build"])
def test_a_model_that_needs_a_missing_extra_names_its_command(spec, tmp_path, monkeypatch):
    (tmp_path / "model.pkl").write_bytes(b"cxgboost\nXGBClassifier\n.")
    (tmp_path / "on_import.py").write_text("import xgboost")
    (tmp_path / "on_call.py").write_text("def build():\n    import xgboost")
    monkeypatch.setitem(sys.modules, "xgboost", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ns.InputError, match=r"needs xgboost.*pip install .*\[trees\]"):
        ns.load_model(tmp_path / spec, trust=True)


@pytest.mark.parametrize(("module", "extra"), EXTRAS.items())
def test_the_extra_that_is_named_installs_the_module(module, extra, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    package = {"skimage": "scikit-image"}.get(module, module.replace("_", "-"))
    assert any(package in each for each in project["optional-dependencies"][extra])


@pytest.mark.parametrize("form", ["script", "export", "export with a fixed batch"])
def test_exports_need_trust_and_take_any_rows(form, tmp_path):
    net, x, path = Net(form.endswith("batch")), torch.randn(5, 4), tmp_path / "model.pt2"
    if form == "script":
        torch.jit.trace(net, x).save(path)
    else:
        torch.export.save(torch.export.export(net, (x[:2],)), path)
    with pytest.raises(ns.InputError, match="--trust"):
        ns.load_model(path)
    model = pickle.loads(pickle.dumps(ns.load_model(path, trust=True).double()))
    torch.testing.assert_close(model(x.double()), net.double()(x.double()))
    if form == "export":
        torch.testing.assert_close(activation(model, find_layer(model, "first"), x.double()), net.first(x.double()))


def test_pickles_load_with_trust(tmp_path):
    net, x = nn.Sequential(nn.Linear(4, 2), nn.Dropout()), torch.randn(5, 4)
    torch.save(net, tmp_path / "whole.pt")
    torch.testing.assert_close(ns.load_model(tmp_path / "whole.pt", trust=True)(x), net.eval()(x))
    joblib.dump(LogisticRegression().fit(TABLE[["size"]], Y), tmp_path / "model.joblib", compress=3)
    assert ns.load_model(tmp_path / "model.joblib", trust=True).feature_names == ("size",)
    torch.save(net.state_dict(), tmp_path / "state.pt")
    with pytest.raises(ns.InputError, match="weights but no model"):
        ns.load_model(tmp_path / "state.pt", trust=True)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", ["pkl", "pt", "pt2", "joblib", "onnx", "skops", "safetensors"])
@pytest.mark.parametrize("save", [torch.save, joblib.dump])
def test_no_code_runs_without_trust(suffix, save, tmp_path):
    path = tmp_path / f"model.{suffix}"
    save(Touch(tmp_path / "ran"), path)
    with pytest.raises(ns.InputError):
        ns.load_model(path)
    with pytest.raises(ns.InputError, match="--trust"):
        ns.load_model("torch.nn:Identity", weights=path)
    assert not (tmp_path / "ran").exists()
    load = partial(torch.load, weights_only=False) if save is torch.save else joblib.load
    with path.open("rb") as file:
        load(file)
    assert (tmp_path / "ran").exists()


def test_a_factory_in_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("credit_nets.py").write_text("from torch import nn\ndef build():\n    return nn.Linear(4, 2)\n")
    net = nn.Linear(4, 2)
    safetensors.torch.save_model(net, "right.safetensors")
    safetensors.torch.save_model(nn.Linear(4, 2, bias=False), "short.safetensors")
    before = torch.get_rng_state()
    for spec in ("credit_nets:build", f"{tmp_path}/credit_nets.py:build"):
        assert torch.equal(ns.load_model(spec, weights="right.safetensors").weight, net.weight)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ns.InputError, match=r"do not fit.*bias"):
        ns.load_model("credit_nets:build", weights="short.safetensors")
    with pytest.raises(ns.InputError, match="Did you mean 'build'"):
        ns.load_model("credit_nets:built")


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(ns.InputError, match="does not exist"):
        ns.load_model(tmp_path / "model.onnx")
    monkeypatch.setattr(limits, "MODEL_BYTES", 10)
    (tmp_path / "model.onnx").write_bytes(bytes(11))
    with pytest.raises(ns.InputError, match="the limit is"):
        ns.load_model(tmp_path / "model.onnx")
