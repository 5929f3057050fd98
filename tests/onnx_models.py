"""Small ONNX files with known costs and known faults."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT


def save_model(path, nodes, shape, weights=None, output_shape=None):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", FLOAT, shape)],
        [helper.make_tensor_value_info("y", FLOAT, output_shape)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def create_conv_chain(path, layer_count=2, seed=0, channel_count=16, image_size=8):
    """Save a chain of equally sized convolutions, whose latency is proportional to `layer_count`."""
    rng = np.random.default_rng(seed)
    names = ["x", *(f"t{index}" for index in range(1, layer_count)), "y"]
    nodes, weights = [], {}
    for index in range(layer_count):
        # Near-identity weights keep a hundred layers from overflowing or producing denormals.
        weight = rng.normal(0, 0.05 / channel_count, (channel_count, channel_count, 3, 3))
        weight[:, :, 1, 1] += np.eye(channel_count)
        weights[f"w{index}"] = weight.astype(np.float32)
        nodes.append(helper.make_node("Conv", [names[index], f"w{index}"], [f"c{index}"], f"conv{index}", pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [names[index + 1]], f"relu{index}"))
    shape = ["n", channel_count, image_size, image_size]
    return save_model(path, nodes, shape, weights, shape)


def create_high_memory_model(path, mb_per_image):
    """Save a model with a small input and output, and one intermediate tensor of `mb_per_image` MB."""
    nodes = [
        helper.make_node("Tile", ["x", "repeats"], ["big"]),
        helper.make_node("ReduceMax", ["big", "axes"], ["y"]),
    ]
    weights = {"repeats": np.array([1, int(mb_per_image * 1e6 / 4000)]), "axes": np.array([1])}
    return save_model(path, nodes, ["n", 1000], weights, ["n", 1])


def create_loop_model(path, iteration_count):
    """Save a model that loops `iteration_count` times, at about a microsecond per iteration for any batch size."""
    create_value_info = helper.make_tensor_value_info
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Cos", ["before"], ["after"])],
        "body",
        [
            create_value_info("turn", TensorProto.INT64, []),
            create_value_info("go", TensorProto.BOOL, []),
            create_value_info("before", FLOAT, [1, 4]),
        ],
        [create_value_info("on", TensorProto.BOOL, []), create_value_info("after", FLOAT, [1, 4])],
    )
    node = helper.make_node("Loop", ["turns", "", "x"], ["y"], body=body)
    return save_model(path, [node], [1, 4], {"turns": np.array(iteration_count)}, [1, 4])


def create_stalling_model(path, stall_fraction, iteration_count=200, stall_factor=10):
    """Save a model that loops `stall_factor` times as long on a random `stall_fraction` of its calls."""
    loop_model = onnx.load(create_loop_model(path, iteration_count))
    nodes = [
        helper.make_node("RandomUniform", [], ["draw"], shape=[1], seed=1.0),
        helper.make_node("Less", ["draw", "fraction"], ["stalls"]),
        helper.make_node("Where", ["stalls", "long", "short"], ["counts"]),
        helper.make_node("Squeeze", ["counts"], ["turns"]),
        *loop_model.graph.node,
    ]
    weights = {"fraction": np.float32(stall_fraction), "short": iteration_count, "long": stall_factor * iteration_count}
    return save_model(path, nodes, [1, 4], weights, [1, 4])
