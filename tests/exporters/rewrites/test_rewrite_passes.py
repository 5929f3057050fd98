"""Every rewrite applies to random graphs with its pattern, changes them as specified, and preserves the outputs."""

import numpy as np
import pytest

from exporters.graph import graphs
from exporters.rewrites import RewriteRecipe, apply_recipe
from tests.exporters.rewrites.networks import (
    BATCH,
    RandomGraphBuilder,
    assert_rewrite_preserves_outputs,
    count_nodes,
    get_input_shapes,
    run_tuned,
)

parametrize_seed = pytest.mark.parametrize("seed", range(12))


def create_narrow_model(network):
    x = network.add_residual_block(network.add_conv("x", network.choose(2, 3)))
    layers = (network.add_random_conv(network.add_activation(x), network.choose(2, 3, 5)) for _ in range(100))
    x = next(name for name in layers if network.shapes[name][1] % 2 == 0)  # odd rows cannot be folded
    return network.build_model(network.add_classifier(network.add_global_pool(network.add_residual_block(x))))


def list_conv_weight_shapes(rewritten):
    weights = {tensor.name: tuple(tensor.dims) for tensor in rewritten.model.graph.initializer}
    return [weights[node.input[1]] for node in rewritten.model.graph.node if node.op_type == "Conv"]


@parametrize_seed
def test_fusion_reduces_linear_chain_to_one_convolution(seed):
    network = RandomGraphBuilder(seed)
    x = network.add_batch_norm(
        network.add_conv("x", 64, network.choose((3, 3), (1, 2)), network.choose((1, 1), (1, 2)))
    )
    x = network.add_batch_norm(
        network.add_conv(x, 4, network.choose((1, 1), (2, 1)), network.choose((1, 1), (2, 1)), pads=[0] * 4)
    )
    rewritten = assert_rewrite_preserves_outputs(network, network.build_model(x), RewriteRecipe(network.block_size))
    assert [node.op_type for node in rewritten.model.graph.node] == ["Conv"]


@parametrize_seed
def test_fusion_with_padded_convolution_requires_zero_bias(seed):
    network, biased = RandomGraphBuilder(seed), seed % 2 == 0
    x = network.add_conv(network.add_conv("x", 64, (1, 3), bias=biased), 4, (3, 1))
    assert count_nodes(
        assert_rewrite_preserves_outputs(
            network, network.build_model(network.add_batch_norm(x)), RewriteRecipe(network.block_size)
        ),
        "Conv",
    ) == (2 if biased else 1)


@parametrize_seed
def test_merge_siblings_reduces_activation_count(seed):
    network = RandomGraphBuilder(seed)
    model = network.build_model(network.add_conv(network.add_branches(network.add_branches("x")), 4))
    rewritten = assert_rewrite_preserves_outputs(network, model, RewriteRecipe(network.block_size, merge_siblings=True))
    assert "merge siblings" in rewritten.applied_rewrites
    assert count_nodes(rewritten, "Elu") <= 6 < sum(node.op_type == "Elu" for node in model.graph.node)


@parametrize_seed
def test_selections_are_absorbed_into_weights(seed):
    network = RandomGraphBuilder(seed, opset=13)
    x = network.add_shuffle(network.add_node("Relu", network.add_conv("x", 12)), network.choose(2, 3, 4))
    x = network.add_node("Relu", network.add_conv(network.add_batch_norm(network.add_random_conv(x)), 8, group=2))
    part = network.add_node("Slice", x, *np.array([[1], [-1], [1], [2]]), shape=(3, *network.shapes[x][1:]))
    rewritten = assert_rewrite_preserves_outputs(
        network,
        network.build_model(network.add_conv(network.add_concat(part, x, network.add_gather(x, 3)), 4)),
        RewriteRecipe(network.block_size),
    )
    assert {node.op_type for node in rewritten.model.graph.node} <= {"Conv", "Relu", "BatchNormalization"}


@parametrize_seed
def test_max_pool_is_hoisted_above_scales_of_any_sign(seed):
    network = RandomGraphBuilder(seed)
    x = network.add_node(network.choose("Elu", "Tanh", "LeakyRelu", "Relu"), network.add_conv("x", 12))
    rewritten = assert_rewrite_preserves_outputs(
        network,
        network.build_model(network.add_pool(network.add_batch_norm(x), "MaxPool")),
        RewriteRecipe(network.block_size),
    )
    assert [node.op_type for node in rewritten.model.graph.node][:2] == ["Conv", "MaxPool"]


def test_max_pool_is_not_hoisted_above_decreasing_activation():
    network = RandomGraphBuilder(0)
    x = network.add_pool(network.add_node("LeakyRelu", network.add_conv("x", 4), alpha=-1.0), "MaxPool")
    assert apply_recipe(network.build_model(x), RewriteRecipe(16), get_input_shapes(network)) is None


@parametrize_seed
def test_pad_channels_aligns_inner_layers_to_block_size(seed):
    network = RandomGraphBuilder(seed)
    rewritten = assert_rewrite_preserves_outputs(
        network, create_narrow_model(network), RewriteRecipe(network.block_size, pad_channels=True)
    )
    assert "pad channels" in rewritten.applied_rewrites
    assert all(shape[0] % network.block_size == 0 for shape in list_conv_weight_shapes(rewritten))


@parametrize_seed
@pytest.mark.parametrize("axes", [1, 2])
def test_fold_pixels_preserves_outputs_at_any_batch_size(seed, axes):
    network = RandomGraphBuilder(seed, size=(24, 16))
    rewritten = assert_rewrite_preserves_outputs(
        network, create_narrow_model(network), RewriteRecipe(16, pad_channels=seed % 3 > 0, pixel_axes=axes)
    )
    assert "fold pixels" in rewritten.applied_rewrites
    assert rewritten.batch_multiple == 1


@parametrize_seed
def test_spread_images_preserves_outputs(seed):
    network = RandomGraphBuilder(seed)
    rewritten = assert_rewrite_preserves_outputs(
        network,
        create_narrow_model(network),
        RewriteRecipe(network.block_size, pad_channels=True, pixel_axes=seed % 3, max_lane_channels=3),
    )
    assert "spread images" in rewritten.applied_rewrites
    assert rewritten.batch_multiple == network.block_size


@pytest.mark.parametrize("value", [1e20, np.nan, np.inf])
@pytest.mark.parametrize("rewrite_name", ["spread images", "stack images"])
def test_extreme_image_does_not_change_other_images_in_same_tensor(rewrite_name, value):
    if rewrite_name == "spread images":
        network = RandomGraphBuilder(1)
        model = create_narrow_model(network)
    else:
        network = RandomGraphBuilder(1, channels=384, size=(2, 2))
        model = network.build_model(network.add_conv("x", 350, (1, 1)))
    rewritten = apply_recipe(
        model,
        RewriteRecipe(8, pad_channels=True, pixel_axes=2, max_lane_channels=3, max_stacked_pixels=16),
        get_input_shapes(network),
    )
    assert rewrite_name in rewritten.applied_rewrites
    images = network.sample_normal(BATCH, *network.shapes["x"])
    (before,) = run_tuned(rewritten, {"x": images})
    images[0] *= value
    (after,) = run_tuned(rewritten, {"x": images})
    assert (after[0] != before[0]).any()
    assert (after[1:] == before[1:]).all()


@pytest.mark.parametrize("shape", [(), (4, 1, 1)])
def test_constant_minus_tensor_fuses_into_convolution(shape):
    network = RandomGraphBuilder(0)
    model = network.build_model(network.add_node("Sub", network.sample_normal(*shape), network.add_conv("x", 4)))
    assert [
        node.op_type for node in assert_rewrite_preserves_outputs(network, model, RewriteRecipe(8)).model.graph.node
    ] == ["Conv"]


@parametrize_seed
def test_expand_elu_removes_elu_nodes(seed):
    network = RandomGraphBuilder(seed)
    x = network.add_node(
        "Mul", network.add_conv("x", 8), np.float32(network.choose(0.1, 1, 1000))
    )  # 1000 could overflow Exp
    x = network.add_node("Elu", x, alpha=network.choose(1.0, 0.3, 2.0, -1.0))
    rewritten = assert_rewrite_preserves_outputs(
        network, network.build_model(network.add_batch_norm(x)), RewriteRecipe(network.block_size, expand_elu=True)
    )
    assert count_nodes(rewritten, "Elu") == 0


@parametrize_seed
def test_final_linear_layer_is_folded_into_classifier(seed):
    network = RandomGraphBuilder(seed)
    x = network.add_batch_norm(network.add_conv(network.add_node("Relu", network.add_conv("x", 6)), 9, (1, 1)))
    rewritten = assert_rewrite_preserves_outputs(
        network,
        network.build_model(network.add_classifier(network.add_global_pool(x) if seed % 2 else x)),
        RewriteRecipe(network.block_size),
    )
    assert "fold heads" in rewritten.applied_rewrites
    assert count_nodes(rewritten, "Conv") == 1


@pytest.mark.parametrize("seed", range(4))
def test_stack_images_preserves_outputs(seed):
    network = RandomGraphBuilder(seed, channels=384, size=(1 + seed, 2))
    x = network.add_conv("x", 350, (1, 1))
    rewritten = assert_rewrite_preserves_outputs(
        network,
        network.build_model(network.add_activation(x) if seed % 2 else x),
        RewriteRecipe(network.block_size, max_stacked_pixels=16),
    )
    assert "stack images" in rewritten.applied_rewrites


@parametrize_seed
def test_winograd_uses_four_single_row_convolutions(seed):
    network = RandomGraphBuilder(seed, channels=32, size=(7 + seed % 4, 9))
    pads = [int(padding) for padding in network.rng.integers(2, size=4)]
    x = network.add_conv("x", 16, network.choose((3, 3), (3, 2)), (1, network.choose(1, 2)), pads)
    x = network.add_pool(network.add_node("Relu", x) if seed % 3 else x, "MaxPool")
    rewritten = assert_rewrite_preserves_outputs(
        network, network.build_model(x), RewriteRecipe(network.block_size, winograd=True)
    )
    assert [shape[2] for shape in list_conv_weight_shapes(rewritten) if shape[1] > 1] == [1] * 4


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("stride", [1, 2])
def test_auto_pad_convolution_is_fused(mode, stride):
    network = RandomGraphBuilder(stride, channels=2, size=(8, 9))
    x = network.add_node(
        "Conv", "x", network.sample_normal(3, 2, 2, 4), auto_pad=mode, strides=(stride, stride), shape=(3, 0, 0)
    )
    model = network.build_model(network.add_batch_norm(x))
    assert count_nodes(assert_rewrite_preserves_outputs(network, model, RewriteRecipe(16)), "BatchNormalization") == 0
    assert graphs.get_attribute(model.graph.node[0], "auto_pad") == mode.encode(), "the original was changed"
