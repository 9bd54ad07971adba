"""ONNX files as modules, checked against ONNX Runtime."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx2pytorch
import onnxruntime
import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.links import Link, find_link
from nullsight.core.models.readout import unwrap
from nullsight.core.models.task import Kind
from nullsight.errors import InputError
from nullsight.families.networks.onnx import graph as onnx_graph
from nullsight.families.networks.onnx import scikit as onnx_scikit
from nullsight.families.networks.passes.batching import Chunked, first_that_agrees, probe_count
from nullsight.families.tables.agreement import check_agreement, probe_rows

_TYPES = onnx.TensorProto
_FLOATS = (_TYPES.FLOAT, _TYPES.DOUBLE, _TYPES.FLOAT16)
# ONNX Runtime supports no older opset.
_OLDEST_IN_RUNTIME = 7
# Two libraries' float32 kernels sum in different orders.
_TOLERANCE = 1e-3


class _Columns(nn.Module):
    """Feeds a model that has one input per column."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return self.body(*x.split(1, dim=1))


class _Hardsigmoid(nn.Module):
    """torch's own has no second derivative."""

    def forward(self, x: Tensor) -> Tensor:
        return (x / 6 + 0.5).clamp(0, 1)


def load_onnx(path: Path) -> Adapted:
    """A differentiable copy that takes any number of rows. A scikit-learn classifier is cut at its logits."""
    proto = onnx.load(path, format="protobuf")
    inputs = onnx_graph.real_inputs(proto.graph)
    _refuse_unfit(proto.graph, inputs)
    batch, *stated = _dimensions(inputs[0])
    stated = stated if len(inputs) == 1 else [len(inputs)]
    free = 224 if len(stated) == 3 else 32
    shape = [
        size or (3 if len(stated) == 3 and not axis and stated[2] not in (1, 3) else free)
        for axis, size in enumerate(stated)
    ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
    x = probe_rows(shape, rows=probe_count(shape, batch)).astype(dtype)
    output = _main_output(proto.graph)
    original = _run_original(proto, output, x, batch)

    ending = onnx_scikit.cut_to_logits(proto.graph, output)
    task: Kind | None = "classification" if ending else None
    if not ending:
        onnx_graph.keep_output(proto.graph, output)
        task = "regression" if proto.producer_name == "skl2onnx" and output == "variable" else None
    onnx_scikit.lower(proto.graph)
    onnx_graph.settle_weights(proto.graph)

    def check(out: Tensor, rows: slice) -> None:
        tolerance = max(_TOLERANCE, 20 * float(np.finfo(dtype).eps))
        check_agreement((ending(out) if ending else out).numpy(), original[rows], what=str(path), tolerance=tolerance)

    module = first_that_agrees(_conversions(proto, batch, len(inputs)), torch.from_numpy(x), check)
    link: Link | None = None
    if ending:
        with torch.no_grad():
            logits = unwrap(module(torch.tensor(x)))
        link = find_link(logits, None if ending.link == b"NONE" else original, _TOLERANCE)
    return Adapted(
        module,
        link=link,
        task=task,
        feature_names=[value.name for value in inputs] if len(inputs) > 1 else None,
        class_names=ending.classes if ending else None,
        input_shape=shape if all(stated) else None,
    ).eval()


def _dimensions(value: Any) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def _refuse_unfit(graph: Any, inputs: Sequence[Any]) -> None:
    for node in graph.node:
        if node.op_type.startswith("TreeEnsemble"):
            raise InputError(
                "The ONNX model is a tree ensemble, without the covers that TreeSHAP needs. Pass the file that its "
                "own library saves."
            )
        if "Quantize" in node.op_type:
            raise InputError("The ONNX model is quantised, so its gradients are zero. Pass the float model.")
    for value in inputs:
        if (kind := value.type.tensor_type.elem_type) not in _FLOATS:
            raise InputError(
                f"The ONNX model's input {value.name!r} has type {_TYPES.DataType.Name(kind)}; expected floats. Token "
                "ids, codes and text cannot be moved by a small ε. Export the part that takes embeddings or floats, "
                "or save a scikit-learn pipeline with skops."
            )
    shapes = {value.name: _dimensions(value) for value in inputs}
    columns = all(shape[1:] == [1] for shape in shapes.values())
    if not inputs or not (columns or (len(inputs) == 1 and len(shapes[inputs[0].name]) > 1)):
        raise InputError(f"The ONNX model's inputs are {shapes}; expected one, with rows first. Export it that way.")


def _main_output(graph: Any) -> str:
    names = [
        value.name
        for value in graph.output
        if value.type.HasField("sequence_type") or value.type.tensor_type.elem_type in (*_FLOATS, _TYPES.UNDEFINED)
    ]
    named = [name for word in ("logit", "prob", "score", "out") for name in names if word in name.lower()]
    if len(names) != 1 and not named:
        raise InputError(
            f"The ONNX model's outputs are {[value.name for value in graph.output]}; expected one that holds logits "
            "or probabilities. Export that output alone, or name it 'logits'."
        )
    return (named or names)[0]


def _run_original(proto: Any, output: str, x: np.ndarray, batch: int | None) -> np.ndarray:
    if any(not opset.domain and opset.version < _OLDEST_IN_RUNTIME for opset in proto.opset_import):
        proto = onnx.version_converter.convert_version(proto, _OLDEST_IN_RUNTIME)
    # The runtime refuses file versions newer than itself, though they only add types that are not audited.
    proto.ir_version = min(proto.ir_version, 10)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    outputs = []
    for chunk in np.split(x, len(x) // (batch or len(x))):
        (out,) = session.run([output], dict(zip(names, np.split(chunk, len(names), axis=1), strict=True)))
        if isinstance(out, list):
            # One dict per row. The runtime sorts its keys, as scikit-learn does its classes.
            out = [list(row.values()) for row in out]
        outputs.append(np.reshape(out, (len(chunk), -1)))
    return np.concatenate(outputs)


def _conversions(proto: Any, batch: int | None, inputs: int) -> Iterator[nn.Module]:
    """Copies of the model, the quickest first."""
    if batch is not None:
        freed = copy.deepcopy(proto)
        onnx_graph.free_batch(freed.graph, batch)
        yield _convert(freed, inputs)
    module = _convert(proto, inputs)
    yield module if batch is None else Chunked(module, batch)


def _convert(proto: Any, inputs: int) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        module = onnx2pytorch.ConvertModel(proto).eval()
    # The weights are in the module now, and worker processes need no second copy.
    del proto.graph.initializer[:]
    for name, child in module.named_children():
        if isinstance(child, nn.Hardsigmoid):
            setattr(module, name, _Hardsigmoid())
    return module if inputs == 1 else _Columns(module)
