"""Refusals, target selection and stage planning, none of which needs Halide."""

import json

import numpy as np
import pytest

from devices.agent import machine
from devices.agent.halide_backend import CompiledNetwork
from exporters.compiler.layout import Axis, Layout
from exporters.compiler.network import read_network
from exporters.compiler.stages import build_stages
from exporters.compiler.targets import TARGETS, select_target
from exporters.errors import ExportError
from tests.exporters.compiler.mobile_networks import MobileGraphBuilder

BATCH = 4


@pytest.fixture
def builder():
    return MobileGraphBuilder(0, channels=4, size=(4, 4), opset=18)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("LRN", [], {"size": 3}),
        ("Softmax", [], {"axis": 0}),
        ("Transpose", [], {"perm": (1, 0, 2, 3)}),
        ("Reshape", [np.array([2, -1])], {}),
        ("ReduceMean", [np.array([0])], {}),
        ("Gather", [np.array([3, 2, 1, 0])], {"axis": 0}),
        ("Add", [np.ones((BATCH, 1, 1, 1), np.float32)], {}),
        ("MaxPool", [], {"kernel_shape": (2, 2), "dilations": (2, 2)}),
        ("Pad", [np.array([0, 0, 1, 1] * 2)], {"mode": "reflect"}),
        ("Pad", [np.array([0, 0, 1, 1] * 2), np.float32(1)], {}),
    ],
)
def test_unsupported_node_is_refused_by_name_in_one_line(builder, op_type, operands, attributes):
    unsupported = builder.add_node(op_type, builder.add_conv("x"), *operands, **attributes)
    builder.nodes[-1].name = "the culprit"
    with pytest.raises(ExportError) as error:
        read_network(builder.build_model(builder.add_node("Relu", unsupported)), {"x": (BATCH, 4, 4, 4)})
    expected = f"halide cannot compile node 'the culprit': this {op_type} is not supported; use another --runtime"
    assert str(error.value) == expected


def test_residual_block_stores_only_the_outputs_of_its_convolutions(builder):
    model = builder.build_model(builder.add_residual_block(builder.add_conv("x")))
    stages = build_stages(read_network(model, {"x": (BATCH, 4, 4, 4)}))
    assert [(stage.is_conv, len(stage.outputs)) for stage in stages] == [(False, 1), (True, 2), (True, 1), (True, 1)]


@pytest.mark.parametrize("axis", [Axis.IMAGES, Axis.CHANNELS, Axis.COLUMNS])
@pytest.mark.parametrize("seed", range(10))
def test_layout_separates_the_elements_and_covers_the_padding_with_zeros(axis, seed):
    rng, tile = np.random.default_rng(seed), 4
    shape, pads = tuple(rng.integers(1, 9, 3)), tuple(rng.integers(0, 3, 4))
    layout = Layout.from_vector_axis(axis, shape, pads, tile, lane_count=4)
    values = rng.uniform(1, 2, (tile, *shape))
    memory = np.full(10_000, np.nan)
    for image in range(1 if axis is Axis.IMAGES else tile):
        for runs in layout.zero_runs:
            for start in image * layout.strides[0] + runs.start + np.arange(runs.run_count) * runs.step:
                memory[start : start + runs.length] = 0
    memory[layout.compute_address(np.indices(values.shape))] = values
    expected = np.pad(values, ((0, 0), (0, 0), pads[::2], pads[1::2]))
    images, channels, rows, columns = np.indices(expected.shape)
    actual = memory[layout.compute_address([images, channels, rows - pads[0], columns - pads[1]])]
    np.testing.assert_array_equal(actual, expected)


def test_target_is_the_best_whose_every_feature_is_present():
    features = set(TARGETS["avx512"].features)
    assert select_target("x86_64", features, True).name == "avx512"
    assert select_target("x86_64", features - {"avx512bw"}, True).name == "avx2"
    assert select_target("x86_64", features - {"fma"}, True).name == "sse4"
    assert select_target("arm", ["neon"], True).name == "armhf"


@pytest.mark.parametrize("system", [("arm", ["vfp"], True), ("i386", ["sse4_1"], True), ("aarch64", ["neon"], False)])
def test_system_without_a_target_is_refused(system):
    with pytest.raises(ExportError, match="use another --runtime"):
        select_target(*system)


@pytest.mark.parametrize("requirement", [{"features": ["future_extension"]}, {"arch": "future_arch"}])
def test_library_for_another_processor_is_refused_before_it_is_loaded(requirement, tmp_path):
    manifest = {"arch": machine.read_architecture(), "features": [], "library": "absent.so"} | requirement
    (tmp_path / "network.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"the library needs .*future_"):
        CompiledNetwork(str(tmp_path / "network.json"), 1)
