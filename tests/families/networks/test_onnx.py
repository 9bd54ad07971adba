import pickle

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import nullsight as ns

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(3, 2, (60, 4)).astype(np.float32)
Y = np.array(["a", "b", "c"])[np.arange(60) % 3]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Linear(18, 5), nn.Hardsigmoid(), nn.BatchNorm1d(5), nn.Linear(5, 3))

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


class Attending(nn.Module):
    """Its reshapes mix the batch with other axes, and it has a weight on the left of a product."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(8, 8))
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        heads = (self.mix @ x).reshape(len(x) * 2, 8, 4)
        mixed = (heads @ heads.transpose(1, 2) / 50).softmax(-1) @ heads
        return self.head(mixed.reshape(len(x), 64))


def reload(proto, tmp_path):
    if proto is not None:
        onnx.save(proto, tmp_path / "model.onnx")
    return pickle.loads(pickle.dumps(ns.load_model(tmp_path / "model.onnx")))


def curvature(model, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


@pytest.mark.parametrize(
    ("kind", "opset", "batch"),
    [(Convolutional, 7, 1), (Convolutional, 11, 4), (Convolutional, 17, 1), (Attending, 13, 1), (Attending, 17, 2)],
)
def test_fixed_batches_take_any_rows(kind, opset, batch, tmp_path):
    torch.manual_seed(0)
    net = kind().eval()
    if opset < 9:
        net.head[1] = nn.Tanh()
    torch.onnx.export(net, torch.rand(batch, 1, 8, 8), tmp_path / "model.onnx", opset_version=opset, dynamo=False)
    model, x = reload(None, tmp_path), torch.rand(7, 1, 8, 8)
    assert model.input_shape == (1, 8, 8)
    torch.testing.assert_close(model(x), net(x))
    if kind is Convolutional and opset >= 9:
        net.head[1].forward = lambda z: (z / 6 + 0.5).clamp(0, 1)
    torch.testing.assert_close(curvature(model, x), curvature(net, x), rtol=1e-3, atol=1e-7)


def graph_of(nodes, *, opset=13, kind=TensorProto.FLOAT, **weights):
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    inputs = [helper.make_tensor_value_info("x", kind, [1, 4])]
    inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in stored]
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def test_an_opset_older_than_the_runtime(tmp_path):
    node = helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1, broadcast=1)
    model = reload(graph_of([node], opset=6, w=X[:3], b=X[3, :3]), tmp_path)
    np.testing.assert_allclose(model(torch.from_numpy(X)).detach(), X @ X[:3].T + X[3, :3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("y", [Y, (Y == "a").astype(int)], ids=["three", "two"])
@pytest.mark.parametrize("final", [LogisticRegression(), MLPClassifier(5, max_iter=3, random_state=0)])
def test_scikit_classifiers_give_logits(final, y, zipmap, tmp_path):
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), PCA(3), final).fit(X, y)
    model = reload(to_onnx(pipeline, X[:1], options={"zipmap": zipmap}), tmp_path)
    logits = model(torch.from_numpy(X)).detach()
    probabilities = logits.softmax(1) if logits.shape[1] > 1 else torch.cat([-logits, logits], 1).sigmoid()
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(X), atol=1e-5)
    assert model.class_names == tuple(map(str, pipeline.classes_))


@pytest.mark.parametrize("final", [Ridge(), MLPRegressor(hidden_layer_sizes=5, max_iter=3)])
@pytest.mark.parametrize("table", [X, pd.DataFrame(X, columns=list("pqrs"))], ids=["array", "frame"])
def test_scikit_regressors(final, table, tmp_path):
    first = ColumnTransformer([("m", MinMaxScaler(), [2, 0])], remainder="passthrough")
    pipeline = make_pipeline(first, final).fit(table, X[:, 0])
    model = reload(to_onnx(pipeline, table[:1]), tmp_path)
    np.testing.assert_allclose(model(torch.from_numpy(X)).detach()[:, 0], pipeline.predict(table), atol=1e-4)
    assert (model.task, model.feature_names) == ("regression", None if table is X else tuple("pqrs"))


def test_refusals(tmp_path):
    with pytest.raises(ns.InputError, match="tree ensemble"):
        reload(to_onnx(DecisionTreeClassifier().fit(X, Y), X[:1]), tmp_path)
    with pytest.raises(ns.InputError, match="Token ids"):
        reload(graph_of([helper.make_node("Gather", ["w", "x"], ["y"])], kind=TensorProto.INT64, w=X), tmp_path)


def test_a_wrong_conversion_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "tanh", torch.sin)
    with pytest.raises(ns.InputError, match="differs from the original"):
        reload(graph_of([helper.make_node("Tanh", ["x"], ["y"])]), tmp_path)
