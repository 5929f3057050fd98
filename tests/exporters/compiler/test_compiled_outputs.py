"""Compiles graphs for this machine, and compares the library's outputs with onnxruntime's."""

import numpy as np
import pytest

from devices.agent import machine
from devices.agent.halide_backend import HALIDE_VERSION, CompiledNetwork
from exporters.compiler.build import write_library
from exporters.compiler.layout import Axis
from exporters.compiler.library import MANIFEST_FILENAME, ensure_compiler
from exporters.compiler.network import read_network
from exporters.compiler.schedule import choose_schedule, schedule_tile
from exporters.compiler.stages import build_stages
from exporters.compiler.targets import TARGETS, select_target
from exporters.compiler.winograd_stages import list_stage_variants
from exporters.graph import graphs
from exporters.rewrites.read import UNARY_OPERATORS
from tests.device_fixtures import FAST_RUN_OPTIONS, read_saved_rows, requires_downloads
from tests.exporters.compiler.mobile_networks import MobileGraphBuilder, build_random_network
from tests.exporters.rewrites.networks import assert_close
from tests.support import run_bench

pytestmark = [pytest.mark.slow, requires_downloads]


def get_host_target():
    return select_target(machine.read_architecture(), machine.read_cpu_features(), has_glibc=True)


def compile_model(builder, model, directory, target, batch, randomize_axes=False, core_count=2):
    network = read_network(model, {"x": (batch, *builder.shapes["x"])})
    stages = build_stages(network)
    schedule = choose_schedule(stages, target, batch, core_count)
    if randomize_axes:
        stages = max(list_stage_variants(stages), key=len)
        tile = builder.choose(1, target.lane_count)
        options = [Axis.CHANNELS, Axis.COLUMNS, *[Axis.IMAGES] * (tile > 1)]
        schedule = schedule_tile(stages, target, tile, [builder.choose(*options) for _ in stages])
    tool_directory = ensure_compiler(HALIDE_VERSION, print)
    write_library(network, schedule, target, batch < core_count, tool_directory, directory)
    return CompiledNetwork(str(directory / MANIFEST_FILENAME), core_count)


def assert_matches_onnxruntime(compiled, model, images):
    assert_close(compiled.run({"x": images}), graphs.create_session(model).run(None, {"x": images}))


def check_random_network(seed, directory):
    builder, model = build_random_network(seed)
    target = get_host_target()
    if target.arch == "x86_64" and seed % 4 == 3:
        target = TARGETS["sse4"]
    compiled = compile_model(builder, model, directory, target, builder.choose(1, 19, 64), seed % 3 > 0)
    images = builder.sample_normal(19, *builder.shapes["x"])
    for batch in (1, 3, 16, 19):
        assert_matches_onnxruntime(compiled, model, images[:batch])

    clean_outputs, is_clean = compiled.run({"x": images}), np.arange(len(images)) % 3 != 1
    for value in (np.nan, np.inf):
        images[~is_clean] = value
        for actual, expected in zip(compiled.run({"x": images}), clean_outputs, strict=True):
            np.testing.assert_array_equal(actual[is_clean], expected[is_clean])


@pytest.mark.parametrize("seed", range(12))
def test_random_graph_matches_onnxruntime_and_keeps_images_independent(seed, tmp_path):
    check_random_network(seed, tmp_path)


@pytest.mark.parametrize("scale", [1e-1, 100])
def test_every_activation_matches_onnxruntime(scale, tmp_path):
    builder = MobileGraphBuilder(0, channels=3, size=(5, 9), opset=20)
    outputs = [builder.add_node(op_type, "x") for op_type in UNARY_OPERATORS]
    outputs += [builder.add_node("Gelu", "x", approximate="tanh"), builder.add_node("Clip", "x", "", np.float32(0.1))]
    model = builder.build_model(*outputs)
    compiled = compile_model(builder, model, tmp_path, get_host_target(), batch=2)
    assert_matches_onnxruntime(compiled, model, builder.sample_normal(2, 3, 5, 9) * np.float32(scale))


@pytest.mark.parametrize("seed", range(3))
def test_winograd_stages_match_onnxruntime(seed, tmp_path):
    builder = MobileGraphBuilder(seed, channels=9, size=(16, 8), opset=13)
    x = builder.add_conv(builder.add_residual_block("x"), 18, pads=(2, 0, 0, 2))
    x = builder.add_conv(x, 22, kernel=builder.choose((1, 3), (3, 3)), group=2)
    model = builder.build_model(builder.add_pool(builder.add_node("Relu", x), "MaxPool"))
    stages = build_stages(read_network(model, {"x": (1, 9, 16, 8)}))
    assert max(map(len, list_stage_variants(stages))) == len(stages) + 2 * 4
    compiled = compile_model(builder, model, tmp_path, get_host_target(), batch=19, randomize_axes=True)
    assert_matches_onnxruntime(compiled, model, builder.sample_normal(19, 9, 16, 8))


def test_threads_share_the_layers_of_a_single_image(tmp_path):
    builder = MobileGraphBuilder(0, channels=3, size=(61, 67), opset=13)
    features = builder.add_conv(builder.add_node("Relu", builder.add_conv("x", 37)), 67, strides=(2, 2))
    model = builder.build_model(builder.add_conv(features, 21))
    compiled = compile_model(builder, model, tmp_path, get_host_target(), batch=1, core_count=4)
    assert_matches_onnxruntime(compiled, model, builder.sample_normal(1, 3, 61, 67))
    with pytest.raises(ValueError, match=r"takes float32 images of shape \(3, 61, 67\)"):
        compiled.run({"x": builder.sample_normal(1, 3, 61, 66)})


def test_bench_run_times_a_compiled_model(tmp_path):
    run_bench("run", "mobilenet-gtsrb", "--runtime", "halide", *FAST_RUN_OPTIONS, "--out", "run.json", cwd=tmp_path)
    (row,) = read_saved_rows(tmp_path / "run.json")
    assert (row["status"], row["runtime"], row["runtime_version"]) == ("ok", "halide", HALIDE_VERSION)
