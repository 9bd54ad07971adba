"""The `ai.onnx.ml` operators in exports of scikit-learn models, as ordinary ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper
from onnx.numpy_helper import to_array
from torch import Tensor, cat

from nullsight.errors import InputError
from nullsight.families.networks.onnx.graph import add_constant, attributes, keep_output, real_inputs, replace_nodes

DOMAIN = "ai.onnx.ml"


@dataclass(frozen=True)
class Ending:
    """What was cut from the end of a classifier to leave its logits."""

    link: bytes = b"NONE"
    mirrored: bool = False
    normalised: bool = False
    classes: tuple[Any, ...] | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """The original's output."""
        out = cat([-logits, logits], 1) if self.mirrored else logits
        out = out.softmax(1) if self.link == b"SOFTMAX" else out.sigmoid() if self.link == b"LOGISTIC" else out
        return out / out.abs().sum(1, keepdim=True) if self.normalised else out


def cut_to_logits(graph: Any, output: str) -> Ending | None:
    """If `output` holds a scikit-learn classifier's probabilities, end the graph at its logits."""
    makers = {name: node for node in graph.node for name in node.output}
    classes, normalised = _classes(graph), False
    node = makers.get(output)
    while node is not None and node.op_type in ("ZipMap", "Identity", "Cast", "Normalizer"):
        normalised |= node.op_type == "Normalizer"
        node = makers.get(node.input[0])
    if node is None or classes is None:
        return None
    # A two-class model without probabilities puts out the second of its scores -z and z alone.
    picked = node.op_type == "ArrayFeatureExtractor" and node.input[0] in makers
    node = makers[node.input[0]] if picked else node
    if node.op_type == "LinearClassifier":
        keep_output(graph, node.output[1])
        link = attributes(node).get("post_transform", b"NONE")
        return Ending(link, _is_mirrored(node) and not picked, normalised, classes)
    if node.op_type == "Concat" and len(node.input) == 2:
        # Two classes: 1 - p beside p.
        node = makers.get(node.input[1])
    if node is None or node.op_type not in ("Softmax", "Sigmoid"):
        return None
    keep_output(graph, node.input[0])
    binary = node.op_type == "Sigmoid"
    return Ending(b"LOGISTIC" if binary else b"SOFTMAX", binary and len(classes) == 2, normalised, classes)


def _classes(graph: Any) -> tuple[Any, ...] | None:
    labels = [
        values for node in graph.node for key, values in attributes(node).items() if key.startswith("classlabels")
    ]
    labels += [to_array(tensor).tolist() for tensor in graph.initializer if tensor.name == "classes"]
    return tuple(label.decode() if isinstance(label, bytes) else label for label in labels[0]) if labels else None


def _is_mirrored(node: Any) -> bool:
    """Whether a linear classifier stores its one logit z as the two scores -z and z."""
    options = attributes(node)
    return len(options.get("intercepts", ())) == 2 and options.get("post_transform") != b"SOFTMAX"


def lower(graph: Any) -> None:
    """Replace the operators of scikit-learn exports."""
    source = real_inputs(graph)[0]
    kind = source.type.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    nodes = []

    def emit(operator: str, inputs: list[Any], output: str, **options: Any) -> None:
        names = [
            operand if isinstance(operand, str) else add_constant(graph, np.array(operand, dtype)) for operand in inputs
        ]
        nodes.append(helper.make_node(operator, names, [output], **options))

    for node in graph.node:
        options, out = attributes(node), node.output[-1]
        if node.op_type == "Cast" and node.input[0] == source.name and options["to"] == kind:
            # Left in, it would pin a float64 copy of the model to float32.
            emit("Identity", [source.name], out)
        elif node.domain != DOMAIN:
            nodes.append(node)
        elif node.op_type == "Scaler":
            emit("Sub", [node.input[0], options.get("offset", [0])], f"{out}_centred")
            emit("Mul", [f"{out}_centred", options.get("scale", [1])], out)
        elif node.op_type == "Imputer" and np.isnan(options.get("replaced_value_float", 0)):
            emit("Identity", [node.input[0]], out)
        elif node.op_type == "ArrayFeatureExtractor":
            emit("Gather", list(node.input), out, axis=1)
        elif node.op_type in ("LinearClassifier", "LinearRegressor"):
            bias = np.array(options.get("intercepts") or [0] * options.get("targets", 1))
            rows = slice(int(node.op_type == "LinearClassifier" and _is_mirrored(node)), None)
            weight = np.reshape(options["coefficients"], (len(bias), -1))
            emit("Gemm", [node.input[0], weight[rows], bias[rows]], out, transB=1)
        else:
            raise InputError(
                f"The ONNX model uses {node.op_type}, which has no differentiable copy here. If it is a scikit-learn "
                "pipeline, save it with skops and pass that file."
            )
    replace_nodes(graph, nodes)
