"""Fix the ranges of a dynamically quantised graph for trial runs.

DynamicQuantizeLinear derives one range from the whole batch, so a sample's rounding depends on the other samples. With
fixed ranges, any remaining dependence between samples shows that the axis is not a batch axis.
"""

from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from exporters.graph import graphs
from exporters.graph.shapes import Feed

Ranges = dict[str, np.ndarray]  # scales and zero points, by tensor name


def observe_ranges(path: Path, feed: Feed) -> Ranges:
    """Return the scale and zero point that each DynamicQuantizeLinear node of the main graph computes for `feed`."""
    model = graphs.load_graph(path)
    names = [name for node in model.graph.node if _is_dynamic_quantizer(node) for name in node.output[1:]]
    if not names:
        return {}
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return dict(zip(names, graphs.create_session(model, path.parent).run(names, feed), strict=True))


def load_with_fixed_ranges(path: Path, ranges: Ranges) -> ModelProto:
    model = graphs.load_graph(path)
    for node in filter(_is_dynamic_quantizer, model.graph.node):
        node.op_type = "QuantizeLinear"
        node.input.extend(node.output[1:])
        del node.output[1:]
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in ranges.items())
    return model


def _is_dynamic_quantizer(node: NodeProto) -> bool:
    return bool(node.op_type == "DynamicQuantizeLinear")
