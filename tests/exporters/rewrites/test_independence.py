"""Batch independence analysis. All axes have the same size, so that shapes alone cannot reveal a wrong axis."""

import numpy as np
import pytest

from exporters.graph import graphs
from exporters.rewrites import find_independent_batch_axes
from tests.exporters.rewrites.networks import RandomGraphBuilder, assert_close

AXIS_SIZE = 4


def create_int64_array(*values):
    return np.array(values, np.int64)


def add_batch_size(network):
    return network.add_node("Gather", network.add_node("Shape", "x"), create_int64_array(0))


def add_batch_transpose(network):
    return network.add_node("Transpose", "x", perm=(1, 0, 2, 3))


INDEPENDENT_CASES = {
    "softmax over channels": (0, lambda network: network.add_node("Softmax", "x", axis=1)),
    "mean of each image": (
        0,
        lambda network: network.add_node("Sub", "x", network.add_node("ReduceMean", "x", axes=(1, 2, 3))),
    ),
    "computed flatten": (
        0,
        lambda network: network.add_node(
            "Reshape", "x", network.add_node("Concat", add_batch_size(network), create_int64_array(-1), axis=0)
        ),
    ),
    "batch moved": (1, add_batch_transpose),
    "product within an image": (
        0,
        lambda network: network.add_node(
            "MatMul", "x", network.add_node("MatMul", "x", network.sample_normal(AXIS_SIZE, AXIS_SIZE))
        ),
    ),
    "padded rows": (0, lambda network: network.add_node("Pad", "x", create_int64_array(0, 0, 1, 1, 0, 0, 1, 1))),
    "upsampled": (0, lambda network: network.add_node("Resize", "x", "", np.float32([1, 1, 2, 2]))),
    "sliced, batch whole": (
        0,
        lambda network: network.add_node(
            "Slice", "x", create_int64_array(0, 1), create_int64_array(2**31 - 1, 3), create_int64_array(0, 1)
        ),
    ),
    "sliced channels": (
        0,
        lambda network: network.add_node(
            "Slice", "x", create_int64_array(1), create_int64_array(3), create_int64_array(1)
        ),
    ),
}
DEPENDENT_CASES = {
    "softmax over the batch": lambda network: network.add_node("Softmax", "x", axis=0),
    "softmax over the moved batch": lambda network: network.add_node("Softmax", add_batch_transpose(network), axis=1),
    "mean of the batch": lambda network: network.add_node("Sub", "x", network.add_node("ReduceMean", "x", axes=(0,))),
    "mean of everything": lambda network: network.add_node("Sub", "x", network.add_node("ReduceMax", "x")),
    "reshape across images": lambda network: network.add_node(
        "Reshape", "x", create_int64_array(AXIS_SIZE, -1, AXIS_SIZE, AXIS_SIZE)
    ),
    "reversed batch": lambda network: network.add_node(
        "Slice", "x", create_int64_array(-1), create_int64_array(-999), create_int64_array(0), create_int64_array(-1)
    ),
    "first hundred images": lambda network: network.add_node(
        "Slice", "x", create_int64_array(0), create_int64_array(100), create_int64_array(0)
    ),
    "shifted batch": lambda network: network.add_node("Pad", "x", create_int64_array(1, 0, 0, 0, -1, 0, 0, 0)),
    "running sum": lambda network: network.add_node("CumSum", "x", np.int64(0)),
    "sum with its transpose": lambda network: network.add_node("Add", "x", add_batch_transpose(network)),
    "image by image similarity": lambda network: network.add_node(
        "Gemm", *[network.add_node("Flatten", "x")] * 2, transB=1
    ),
    "divided by the batch size": lambda network: network.add_node(
        "Div", "x", network.add_node("Cast", add_batch_size(network), to=1)
    ),
    "a constant per image": lambda network: network.add_node("Add", "x", network.sample_normal(AXIS_SIZE, 1, 1, 1)),
    "constant batch size": lambda network: network.add_node(
        "Reshape", "x", create_int64_array(AXIS_SIZE, AXIS_SIZE**3)
    ),
    "noise": lambda network: network.add_node("Add", "x", network.add_node("RandomNormal", shape=(1,))),
    "unknown operator": lambda network: network.add_node("Relu", "x", domain="custom"),
}


def analyze_graph(add_layers, opset=17):
    network = RandomGraphBuilder(0, AXIS_SIZE, (AXIS_SIZE, AXIS_SIZE), opset)
    model = network.build_model(add_layers(network))
    return network, model, find_independent_batch_axes(model, {"x": (AXIS_SIZE,) * 4}, {"x": 0})


@pytest.mark.parametrize("name", INDEPENDENT_CASES)
def test_independent_graph_returns_batch_axis_and_matches_single_image_runs(name):
    axis, add_layers = INDEPENDENT_CASES[name]
    network, model, output_axes = analyze_graph(add_layers)
    assert output_axes == {model.graph.output[0].name: axis}
    session, images = graphs.create_session(model), network.sample_normal(*(AXIS_SIZE,) * 4)
    single_image_outputs = [session.run(None, {"x": image[None]})[0] for image in images]
    assert_close([np.concatenate(single_image_outputs, axis)], session.run(None, {"x": images}))


@pytest.mark.parametrize("name", DEPENDENT_CASES)
def test_dependent_graph_returns_none(name):
    assert analyze_graph(DEPENDENT_CASES[name])[2] is None


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_computed_flatten_is_independent_in_old_opsets(opset):
    assert analyze_graph(INDEPENDENT_CASES["computed flatten"][1], opset)[2]


def test_softmax_before_opset_13_spans_all_later_axes():
    def add_layers(network):
        return network.add_node("Softmax", add_batch_transpose(network), axis=0)

    assert analyze_graph(add_layers, opset=13)[2]
    assert analyze_graph(add_layers, opset=11)[2] is None


@pytest.mark.parametrize("training", [0, 1])
def test_batch_normalization_is_dependent_only_in_training_mode(training):
    def add_layers(network):
        return network.add_node("BatchNormalization", "x", *np.ones((4, AXIS_SIZE), np.float32), training_mode=training)

    assert (analyze_graph(add_layers)[2] is None) == bool(training)
