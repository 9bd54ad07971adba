"""Rewriting an ONNX graph into the forms that onnx2pytorch converts. Functions here change the graph in place."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

# onnx2pytorch looks for the constant inputs of these operators among the initializers.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization", "Reshape")


def attributes(node: Any) -> dict[str, Any]:
    """A node's attributes by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def real_inputs(graph: Any) -> list[Any]:
    """The inputs that the user supplies. Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def add_constant(graph: Any, values: np.ndarray) -> str:
    """Store an array in the graph, and give its name."""
    name = f"nullsight_{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def replace_nodes(graph: Any, nodes: list[Any]) -> None:
    """Make `nodes` the graph's nodes."""
    # Entries that are deleted from a repeated field stay valid, and `extend` copies them.
    del graph.node[:]
    graph.node.extend(nodes)


def keep_output(graph: Any, name: str) -> None:
    """Make `name` the only output, and remove the nodes that it does not depend on."""
    del graph.output[:]
    graph.output.append(helper.make_empty_tensor_value_info(name))
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        # A subgraph reads values that its node does not list.
        return
    needed, kept = {name}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    replace_nodes(graph, kept[::-1])


def settle_weights(graph: Any) -> None:
    """Put constants where onnx2pytorch looks for them, and remove what it trips over."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    as_weights = {name for node in graph.node if node.op_type in _LAYERS for name in node.input[1:]}
    nodes = []
    for node in graph.node:
        tensor = None
        if node.op_type == "Identity":
            # Exporters store equal weights once, and copy them with Identity.
            tensor = stored.get(node.input[0])
        elif node.op_type == "Constant" and node.output[0] in as_weights:
            tensor = attributes(node).get("value")
        if tensor is not None:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            stored[node.output[0]] = graph.initializer[-1]
            continue
        if attributes(node).get("training_mode") == 0:
            # onnx2pytorch stops at this attribute, though 0 is its default.
            node.attribute.remove(next(attribute for attribute in node.attribute if attribute.name == "training_mode"))
        if node.op_type == "MatMul":
            # onnx2pytorch takes any stored factor for the matrix on the right.
            for side, name in enumerate(node.input):
                if name in stored and (side == 0 or len(stored[name].dims) != 2):
                    node.input[side] = f"{node.output[0]}_factor{side}"
                    nodes.append(helper.make_node("Identity", [name], [node.input[side]]))
        nodes.append(node)
    replace_nodes(graph, nodes)


def free_batch(graph: Any, batch: int) -> None:
    """Let reshapes that spell out the batch size keep their input's first axis. The result needs checking."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    moving = {value.name for value in real_inputs(graph)}
    for node in graph.node:
        if not moving.intersection(node.input):
            continue
        moving.update(node.output)
        if node.op_type == "Reshape" and node.input[-1] in stored:
            shape = numpy_helper.to_array(stored[node.input[-1]]).copy()
            if len(shape) and shape[0] == batch:
                shape[0] = 0
                node.input[-1] = add_constant(graph, shape)
                del node.attribute[:]
