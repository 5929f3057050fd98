"""Complete recipes, applied to random graphs and to third-party ONNX files."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from exporters.graph import graphs
from exporters.rewrites import RewriteRecipe, apply_recipe, find_independent_batch_axes
from tests.exporters.rewrites.networks import (
    RandomGraphBuilder,
    assert_close,
    assert_rewrite_preserves_outputs,
    get_input_shapes,
    propose_without_failures,
)
from tests.support import get_reference_path

FULL_RECIPE = RewriteRecipe(
    16, merge_siblings=True, pad_channels=True, pixel_axes=2, expand_elu=True, max_stacked_pixels=16, winograd=True
)


def create_random_model(network):
    tensors = [network.add_batch_norm(network.add_conv("x", network.choose(2, 3, 6)))]
    for _ in range(8):
        tensors.append(network.add_random_layer(tensors[-1]))
    output_name = network.choose(
        tensors[-1], network.add_classifier(tensors[-1]), network.add_classifier(network.add_global_pool(tensors[-1]))
    )
    return network.build_model(output_name, *network.choose([], [], [network.choose(*tensors)]))


def create_small_model(network, **options):
    return network.build_model(
        network.add_classifier(network.add_global_pool(network.add_residual_block(network.add_conv("x", 2)))), **options
    )


@pytest.mark.parametrize("seed", range(30))
def test_proposed_recipes_preserve_outputs_of_random_graph(seed):
    network = RandomGraphBuilder(seed)
    model = create_random_model(network)
    assert find_independent_batch_axes(model, get_input_shapes(network), {"x": 0}) == {
        output.name: 0 for output in model.graph.output
    }
    recipes = propose_without_failures(model, get_input_shapes(network), network.block_size, independent=True)
    assert len({recipe.describe() for recipe in recipes}) == len(recipes) > 0
    for recipe in recipes:
        assert_rewrite_preserves_outputs(network, model, recipe)


def test_spread_images_is_proposed_only_for_independent_images():
    network = RandomGraphBuilder(0)
    model = create_small_model(network)
    for independent in (True, False):
        recipes = propose_without_failures(model, get_input_shapes(network), 16, independent)
        assert (
            any(apply_recipe(model, recipe, get_input_shapes(network)).batch_multiple > 1 for recipe in recipes)
            == independent
        )


def test_fold_pixels_applies_at_batch_size_one():
    network = RandomGraphBuilder(0)
    model, shapes = create_small_model(network), {"x": (1, *network.shapes["x"])}
    rewritten = apply_recipe(model, propose_without_failures(model, shapes, 16, independent=True)[0], shapes)
    assert "fold pixels" in rewritten.applied_rewrites
    assert rewritten.batch_multiple == 1


def test_dynamic_image_size_is_preserved():
    network = RandomGraphBuilder(0, channels=3, size=(16, 16))
    model = create_small_model(network, declared_shape=("batch", 3, "rows", "columns"))
    for recipe in [FULL_RECIPE, *propose_without_failures(model, get_input_shapes(network), 16, independent=True)]:
        assert_rewrite_preserves_outputs(network, model, recipe, shape=(3, 7, 11))


def test_transposed_batch_axis_is_not_treated_as_channels():
    network = RandomGraphBuilder(0)
    transposed = network.add_node("Transpose", network.add_batch_norm(network.add_conv("x", 4)), perm=(1, 0, 2, 3))
    model = network.build_model(network.add_node("Mul", transposed, np.float32(3)))
    feeds = {"x": network.sample_normal(5, *network.shapes["x"])}
    tuned = apply_recipe(model, FULL_RECIPE, get_input_shapes(network)).model
    assert_close(graphs.create_session(tuned).run(None, feeds), graphs.create_session(model).run(None, feeds))


def test_names_metadata_and_versions_are_preserved():
    network = RandomGraphBuilder(0)
    model = create_small_model(network)
    helper.set_model_props(model, {"classes": "cat,dog"})
    tuned = assert_rewrite_preserves_outputs(network, model, FULL_RECIPE).model
    for field_name in ("metadata_props", "opset_import", "ir_version"):
        assert getattr(tuned, field_name) == getattr(model, field_name)
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)


def test_rewritten_model_can_be_rewritten_again():
    network = RandomGraphBuilder(0)
    first_result = assert_rewrite_preserves_outputs(
        network, create_small_model(network), RewriteRecipe(4, pad_channels=True)
    )
    assert_rewrite_preserves_outputs(network, first_result.model, RewriteRecipe(16, pad_channels=True))


def test_tensor_read_by_subgraph_keeps_its_layout():
    network = RandomGraphBuilder(0, opset=13)
    hidden = network.add_node("Relu", network.add_conv(network.add_residual_block(network.add_conv("x", 2)), 3))
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Neg", [hidden], ["inner"])], "branch", [], [result])
    branch_output = network.add_node("If", np.array(True), then_branch=branch, else_branch=branch)
    assert (
        "pad channels"
        in assert_rewrite_preserves_outputs(
            network, network.build_model(branch_output, network.add_conv(hidden, 2)), FULL_RECIPE
        ).applied_rewrites
    )


def test_shared_weights_stay_unchanged_for_other_consumers():
    network = RandomGraphBuilder(0, channels=3)
    shared = network.add_constant(network.sample_normal(3, 3, 1, 1))
    first = network.add_node("Relu", network.add_batch_norm(network.add_node("Conv", "x", shared)))
    second = network.add_node("Conv", first, network.add_node("Identity", shared))
    assert_rewrite_preserves_outputs(
        network, network.build_model(network.add_node("ConvTranspose", second, shared)), FULL_RECIPE
    )


def test_fed_initializer_is_not_treated_as_constant():
    network = RandomGraphBuilder(0, channels=3)
    model = network.build_model(network.add_batch_norm(network.add_conv("x", 3, bias=False)))
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, (3, 3, 3, 3)))
    assert apply_recipe(model, RewriteRecipe(16), get_input_shapes(network))
    assert apply_recipe(model, RewriteRecipe(16), get_input_shapes(network) | {"w0": (3, 3, 3, 3)}) is None


REFERENCE_MODELS = {  # the input shapes, and whether any rewrite applies
    "ultraface_rfb320.onnx": ({"input": (1, 3, 240, 320)}, True),
    "mnist_opset7.onnx": ({"Input3": (1, 1, 28, 28)}, True),
    "mnist_external/mnist.onnx": ({"input": (1, 1, 28, 28)}, True),
    "tiny_vww_float.onnx": ({"input_1": (1, 3, 96, 96)}, True),
    "ppocrv3_det.onnx": ({"x": (1, 3, 160, 160)}, True),
    "silero_vad.onnx": ({"input": (1, 576), "state": (2, 1, 128), "sr": ()}, False),
    "mnist_int8_qoperator.onnx": ({"Input3": (1, 1, 28, 28)}, False),
    "tiny_resnet8_qdq_nhwc.onnx": ({"input_1": (1, 32, 32, 3)}, False),
    "dtln_lstm.onnx": ({"input_2": (1, 1, 257), "input_3": (1, 2, 128, 2)}, False),
    "magika_int32.onnx": ({"bytes": (1, 2048)}, False),
    "logreg_iris_zipmap.onnx": ({"float_input": (3, 2)}, False),
}


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_reference_model_is_rewritten_exactly_or_skipped(name):
    model, (shapes, applies) = onnx.load(get_reference_path(f"onnx/{name}")), REFERENCE_MODELS[name]
    recipes = propose_without_failures(model, shapes, 16, independent=False)
    assert bool(recipes) == applies
    feeds = {key: np.random.default_rng(0).random(shape, np.float32) for key, shape in shapes.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for recipe in recipes:
        tuned = onnxruntime.InferenceSession(apply_recipe(model, recipe, shapes).model.SerializeToString(), options)
        assert_close(tuned.run(None, feeds), graphs.create_session(model).run(None, feeds))


def test_model_with_unloaded_external_weights_is_skipped():
    model = onnx.load(get_reference_path("onnx/mnist_external/mnist.onnx"), load_external_data=False)
    assert propose_without_failures(model, {"input": (1, 1, 28, 28)}, 16, independent=False) == []
