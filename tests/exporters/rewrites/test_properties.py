"""Seeded properties of all recipes on random graphs: no exception, equal outputs, and no NaN across images."""

import numpy as np
import onnx
import pytest

from exporters.graph import graphs, static_shapes
from exporters.rewrites import RECIPE_COUNT, apply_recipe, recipes
from tests.exporters.rewrites.networks import (
    BATCH,
    RandomGraphBuilder,
    assert_close,
    get_input_shapes,
    propose_without_failures,
    run_tuned,
)


def add_random_pool(network, tensor):
    """Add a pool with random ceil_mode, dilation and padding, and record the shape that onnxruntime computes."""
    if min(network.shapes[tensor][1:]) < 5:
        return tensor
    op_type, kernel = network.choose("MaxPool", "AveragePool"), (network.choose(2, 3), network.choose(2, 3))
    attributes = {
        "kernel_shape": kernel,
        "strides": (network.choose(1, 2), network.choose(1, 2)),
        "ceil_mode": network.choose(0, 1, 1),
    }
    if op_type == "MaxPool" or network.opset >= 19:
        attributes["dilations"] = (network.choose(1, 1, 2), network.choose(1, 1, 2))
    if auto_pad := network.choose(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"):
        attributes["auto_pad"] = auto_pad
    else:
        attributes["pads"] = [int(network.rng.integers(size)) for size in kernel * 2]
    pooled = network.add_node(op_type, tensor, **attributes)
    (output,) = graphs.create_session(network.build_model(pooled)).run(
        None, {"x": network.sample_normal(1, *network.shapes["x"])}
    )
    network.shapes[pooled] = output.shape[1:]
    return pooled


def add_random_arithmetic(network, tensor):
    """Add Sub, Div, Add or Mul with a scalar or per-channel constant on either side."""
    shape, op_type = network.shapes[tensor], network.choose("Sub", "Sub", "Div", "Div", "Add", "Mul")
    constant = np.asarray(1 + np.abs(network.sample_normal(*network.choose((), (1,), (1, 1, 1, 1), (shape[0], 1, 1)))))
    if network.choose(True, False):
        return network.add_node(op_type, tensor, constant)
    if op_type == "Div":  # keep the divisor away from zero
        tensor = network.add_node("Add", network.add_node("Sigmoid", tensor), np.float32(1))
    return network.add_node(op_type, constant, tensor, shape=shape)


def add_shared_weights(network, tensor):
    channel_count = network.shapes[tensor][0]
    weights = network.add_constant(network.sample_normal(channel_count, channel_count, 1, 1) / channel_count)
    return network.add_node(
        "Conv", network.add_activation(network.add_batch_norm(network.add_node("Conv", tensor, weights))), weights
    )


def create_random_model(seed):
    network = RandomGraphBuilder(seed, size=(12 + seed % 5, 9 + seed % 4), opset=(11, 13, 18, 19)[seed % 4])
    tensor = network.add_batch_norm(network.add_conv("x", network.choose(2, 3, 6)))
    layers = [add_random_pool, add_random_arithmetic] * 2 + [add_shared_weights, RandomGraphBuilder.add_random_layer]
    for index in network.rng.permutation(len(layers)):
        tensor = layers[index](network, tensor)
    tensor = network.add_conv(tensor, 3, (1, 1))
    # onnxruntime does not load a Gemm whose input size differs from the size that ONNX infers after a pool.
    inferred = onnx.shape_inference.infer_shapes(network.build_model(tensor)).graph.output[0].type.tensor_type.shape.dim
    can_flatten = tuple(dim.dim_value for dim in inferred[1:]) == network.shapes[tensor]
    features = network.choose(
        tensor if can_flatten else network.add_global_pool(tensor), network.add_global_pool(tensor)
    )
    return network, network.build_model(network.add_classifier(features) if seed % 3 else tensor)


def assert_recipes_are_exact_and_isolate_images(network, model, independent):
    images = network.sample_normal(BATCH, *network.shapes["x"])
    (expected,) = graphs.create_session(model).run(None, {"x": images})
    corrupted = images.copy()
    corrupted[0], corrupted[1, 0, 2, 2], corrupted[2, 0, 3, 3] = np.nan, np.inf, -np.inf
    proposed = propose_without_failures(model, get_input_shapes(network), network.block_size, independent)
    assert proposed
    for recipe in proposed:
        (actual,) = run_tuned(apply_recipe(model, recipe, get_input_shapes(network)), {"x": corrupted})
        assert_close([actual[3:]], [expected[3:]])


@pytest.mark.parametrize("seed", range(40))
def test_recipes_are_exact_and_isolate_images_on_random_graph(seed):
    assert_recipes_are_exact_and_isolate_images(*create_random_model(seed), independent=True)


@pytest.mark.parametrize("seed", range(60))
def test_inferred_pool_shape_equals_runtime_shape_or_is_unknown(seed):
    network = RandomGraphBuilder(seed, size=(5 + seed % 3, 5 + seed % 4), opset=(11, 19, 22)[seed % 3])
    pooled = add_random_pool(network, "x")
    inferred = static_shapes.infer_shapes(network.build_model(pooled), get_input_shapes(network))[0].get(pooled)
    if inferred is None:
        assert graphs.get_attribute(network.nodes[0], "auto_pad").startswith(b"SAME")
        assert max(graphs.get_attribute(network.nodes[0], "dilations")) > 1
    else:
        assert inferred == (BATCH, *network.shapes[pooled])


@pytest.mark.parametrize("layout", ["reshaped", "transposed"])
def test_images_stored_in_channels_stay_isolated(layout):
    network = RandomGraphBuilder(0, channels=BATCH, size=(8, 8))
    tensor = network.add_batch_norm(network.add_conv("x", BATCH if layout == "transposed" else 1))
    if layout == "transposed":
        tensor = network.add_node("Transpose", tensor, perm=(1, 0, 2, 3))
    else:
        tensor = network.add_node("Reshape", tensor, np.array([1, BATCH, 8, 8]), shape=(BATCH, 8, 8))
    # Each group reads two channels, so images 2 and 3 interact, and both are excluded from the comparison below.
    tensor = network.add_conv(tensor, group=BATCH // 2)
    model = network.build_model(
        network.add_node("Transpose", tensor, perm=(1, 0, 2, 3)), declared_shape=(BATCH, BATCH, 8, 8)
    )
    images = network.sample_normal(BATCH, BATCH, 8, 8)
    images[2] = np.nan
    (expected,) = graphs.create_session(model).run(None, {"x": images})
    for recipe in propose_without_failures(model, get_input_shapes(network), 8, independent=False):
        (actual,) = graphs.create_session(apply_recipe(model, recipe, get_input_shapes(network)).model).run(
            None, {"x": images}
        )
        assert np.isfinite(actual[4:]).all()
        assert_close([actual[4:]], [expected[4:]])


def test_recipe_count_equals_number_of_candidates():
    candidates = recipes._list_candidates(8, BATCH, independent=True)
    assert len(candidates) == RECIPE_COUNT
    assert candidates[-1] == recipes.RewriteRecipe(8)
