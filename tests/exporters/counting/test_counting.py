import json

import numpy as np
import onnx
import onnxruntime
import pytest

from exporters.counting.graph_costs import count_layers
from exporters.graph import graphs
from exporters.model import Counts
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401
from tests.support import get_reference_path

pytestmark = pytest.mark.usefixtures("in_process")

UINT8_WEIGHTS = np.ones((4, 6), np.uint8)
GRID = np.stack(np.meshgrid(np.arange(6), np.arange(6)), -1).reshape(1, 36, 2).astype(np.float32)
FOUR_BIT_MATMUL = "com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>"
CASES = {
    "padded ceil_mode pool": (
        """(float[1,8,5,5] x) => (float[] y)
            {p = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) y = Conv(p, w)}""",
        {"w": (8, 8, 1, 1)},
        Counts(576, 576 + 200, 64),
    ),
    "size computed from large weights": (
        """(float[1,4] x) => (float[] y) {m = ReduceMean<keepdims=0>(d) a = Add(m, one) n = Cast<to=7>(a)
            s = Concat<axis=0>(n, four) e = Expand(x, s) y = MatMul(e, w)}""",
        {"d": np.full((64, 64), 9, np.float32), "one": np.ones(1, np.float32), "four": np.array([4]), "w": (4, 4)},
        Counts(160, 160, 4096 + 1 + 16),
    ),
    "size computed from input values": (
        """(float[1,4] x) => (float[] y) {m = ReduceSum<keepdims=0>(x) n = Cast<to=7>(m) a = Add(n, s)
            e = Tile(x, a) t = Transpose(e) y = MatMul(e, t)}""",
        {"s": np.array([1, 1])},
        Counts(None, None, 0),
    ),
    "size computed from random values": (
        """(float[1,4] x) => (float[] y) {r = RandomUniform<shape=[1], low=1.0, high=9.0>() n = Cast<to=7>(r)
            s = Concat<axis=0>(n, four) e = Expand(x, s) y = MatMul(e, w)}""",
        {"four": np.array([4]), "w": (4, 4)},
        Counts(None, None, 16),
    ),
    "STFT": (
        "(float[1,64,1] x) => (float[] y) {y = STFT(x, step, window)}",
        {"step": np.array(8), "window": (16,)},
        Counts(None, None, 0),
    ),
    "DFT": ("(float[1,64,1] x) => (float[] y) {y = DFT(x)}", {}, Counts(None, None, 0)),
    "determinant": ("(float[1,4,4] x) => (float[] y) {y = Det(x)}", {}, Counts(None, None, 0)),
    "non-maximum suppression": (
        "(float[1,5,4] x, float[1,1,5] s) => (int64[] y) {y = NonMaxSuppression(x, s)}",
        {},
        Counts(0, None, 0),
    ),
    "weights shared through views": (
        """(float[1,4] x) => (float[] y) {i = Identity(w) t = Transpose(w) a = MatMul(x, w) b = MatMul(a, i)
            y = MatMul(b, t)}""",
        {"w": (4, 4)},
        Counts(48, 48, 16),
    ),
    "untrained biases stored once": (
        "(float[1,4] x) => (float[] y) {c = Identity(b) a = Add(x, b) y = Add(a, c)}",
        {"b": np.zeros(4, np.float32)},
        Counts(0, 0, 8),
    ),
    "grid, anchors, strides and mask beside a learned embedding": (
        """(float[1,36,2] x) => (float[] y) {a = Add(x, embedding) b = Add(a, grid) i = Identity(anchors) c = Mul(b, i)
            d = Mul(c, strides) y = Add(d, mask)}""",
        {
            "embedding": (1, 36, 2),
            "grid": GRID,
            "anchors": (GRID + 0.5) / 7,
            "strides": np.repeat(np.float32([8, 16]), 18).reshape(36, 1),
            "mask": np.triu(np.full((36, 2), -np.inf, np.float32), 1),
        },
        Counts(0, 0, 72),
    ),
    "shared packed 4-bit matrix": (
        f"(float[1,32] x) => (float[] y) {{a = {FOUR_BIT_MATMUL}(x, w, s) y = {FOUR_BIT_MATMUL}(a, w, s)}}",
        {"w": np.ones((32, 1, 16), np.uint8), "s": (32,)},
        Counts(2048, 2048, 1024),
    ),
    "packed 4-bit embedding": (
        """(float[1,32] x) => (float[] y)
            {e = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(w, i, s) y = Add(x, e)}""",
        {"w": np.ones((10, 16), np.uint8), "i": np.array([3]), "s": (10, 1)},
        Counts(0, 0, 320),
    ),
    "grouped": (
        "(float[N,4,8,8] x) => (float[] y) {y = Conv<group=2, strides=[2,2], pads=[1,1,1,1]>(x, w)}",
        {"w": (6, 2, 3, 3)},
        Counts(6 * 16 * 18, 6 * 16 * 18, 108),
    ),
    "transposed": (
        "(float[1,4,5,5] x) => (float[] y) {y = ConvTranspose<group=2, strides=[2,2]>(x, w)}",
        {"w": (4, 3, 2, 2)},
        Counts(25 * 48, 25 * 48, 48),
    ),
    "bidirectional GRU": (
        '(float[7,batch,4] x) => (float[] y) {y = GRU<hidden_size=5, direction="bidirectional">(x, w, r)}',
        {"w": (2, 15, 4), "r": (2, 15, 5)},
        Counts(7 * 270, 7 * 270, 270),
    ),
    "integer": ("(uint8[1,4] x) => (int32[] y) {y = MatMulInteger(x, w)}", {"w": UINT8_WEIGHTS}, Counts(24, 24, 24)),
    "einsum": (
        '(float[1,3,4] x) => (float[] y) {y = Einsum<equation="...i,ij->...j">(x, w)}',
        {"w": (4, 5)},
        Counts(60, 60, 20),
    ),
    "normalise, activate, pool": (
        """(float[1,2,4,4] x) => (float[] y) {a = BatchNormalization(x, s, b, m, v) r = Relu(a)
            p = MaxPool<kernel_shape=[2,2]>(r) y = GlobalAveragePool(p)}""",
        {"s": (2,), "b": (2,), "m": (2,), "v": np.ones(2, np.float32)},
        Counts(0, 4 * 32, 4),
    ),
    "constant-folded product of weights": (
        "(float[1,4] x) => (float[] y) {w = MatMul(a, b) y = MatMul(x, w)}",
        {"a": (4, 2), "b": (2, 6)},
        Counts(24, 24, 20),
    ),
    "shape known only at run time": (
        "(float[1,40] x) => (float[] y) {g = com.microsoft.Gelu(x) y = MatMul(g, w)}",
        {"w": (40, 50)},
        Counts(2000, 2040, 2000),
    ),
    "data-dependent shape": (
        """(float[1,4] x) => (float[] y) {n = NonZero(x) f = Cast<to=1>(n) y = MatMul(w, f)}""",
        {"w": (3, 2)},
        Counts(None, None, 6),
    ),
    "a branch": (
        """(float[1,4] x) => (float[] y) {a = MatMul(x, w) s = ReduceSum<keepdims=0>(a) c = Cast<to=9>(s)
            y = If(c) <then_branch = t () => (float[] p) {p = MatMul(a, w)},
                       else_branch = e () => (float[] q) {q = Identity(a)}>}""",
        {"w": (4, 4)},
        Counts(None, None, 16),
    ),
    "a fused operator with no formula": (
        "(float[1,2,4] x) => (float[] y) {y = com.microsoft.Attention<num_heads=1>(x, w, b)}",
        {"w": (4, 12), "b": (12,)},
        Counts(None, None, 60),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_counts_are_exact_or_unknown(tmp_path, case):
    text, weights, expected = CASES[case]
    assert prepare_single_model(write_graph(tmp_path / "m.onnx", text, **weights), is_timed=False).counts == expected


def test_params_of_a_real_detector_exclude_its_anchors():
    path = get_reference_path("onnx/ultraface_rfb320.onnx")
    assert prepare_single_model(path).counts.params == 302_812 - 3 * 4420 * 2


def test_counts_follow_a_constant_input_that_sets_a_size(tmp_path):
    text = """(float[1,1,4,4] x, float[2] zoom) => (float[] y)
        {s = Concat<axis=0>(ones, zoom) r = Resize(x, "", s) y = Conv(r, w)}"""
    path = write_graph(tmp_path / "m.onnx", text, ones=np.ones(2, np.float32), w=(1, 1, 1, 1))
    assert [prepare_single_model(path, values={"zoom": zoom}).counts.macs for zoom in ("2", "3", "1..3")] == [
        64,
        144,
        None,
    ]


def create_random_pool(generator):
    operator = generator.choice(["MaxPool", "AveragePool", "LpPool"])
    kernel, strides = generator.integers(2, 4, 2), generator.integers(1, 4, 2)
    attributes = f"kernel_shape={kernel.tolist()}, strides={strides.tolist()}, ceil_mode={generator.integers(2)}"
    if generator.random() < 0.3:
        return f'{operator}<{attributes}, auto_pad="{generator.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}">'
    pads = generator.integers(0, np.tile(kernel, 2)).tolist()
    return f"{operator}<{attributes}, pads={pads}, dilations={generator.integers(1, 3, 2).tolist()}>"


def measure_tensor_sizes(path, names, shape):
    model = onnx.load(path)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [array.size for array in session.run(names, {"x": np.ones(shape, np.float32)})]


def test_counts_of_random_graphs_equal_those_from_runtime_shapes(tmp_path):
    compared_count = 0
    for seed in range(80):
        generator = np.random.default_rng(seed)
        shape = (1, 2, *generator.integers(20, 40, 2).tolist())
        nodes, weight_names = ["t0 = Identity(x)"], set()
        for index in range(2):
            weight_names.add(weight_name := generator.choice(["v", "w"]))
            operands = ", ".join(generator.permutation([f"c{index}", "scalar"]))
            nodes += [
                f"p{index} = {create_random_pool(generator)}(t{index})",
                f"w{index} = {generator.choice(['Identity', 'Transpose<perm=[1,0,2,3]>'])}({weight_name})",
                f"c{index} = Conv<pads=[1,1,1,1]>(p{index}, w{index})",
                f"t{index + 1} = {generator.choice(['Sub', 'Div'])}({operands})",
            ]
        text = f"(float{list(shape)} x) => (float[N,C,H,W] y) {{{' '.join(nodes)} y = Identity(t2)}}"
        weights = {"v": (2, 2, 3, 3), "w": (2, 2, 3, 3), "scalar": np.array(1.5, np.float32)}
        path = write_graph(tmp_path / f"{seed}.onnx", text, opset=19, ir=9, **weights)
        try:
            sizes = measure_tensor_sizes(path, ["t0", "t1", "c0", "c1"], shape)
        except graphs.RUNTIME_ERRORS:  # onnxruntime rejects some attribute combinations
            continue
        macs = 18 * sum(sizes[2:])
        assert prepare_single_model(path).counts == Counts(macs, macs + sum(sizes[:2]), 36 * len(weight_names)), text
        compared_count += 1
    assert compared_count >= 60


def test_layer_costs_are_exact_and_use_the_profiler_node_names(tmp_path):
    text = "(float[N,4] x) => (float[] y) {k = Constant<value_float=2.0>() a = MatMul(x, w) b = Mul(a, k) y = Relu(b)}"
    model = prepare_single_model(write_graph(tmp_path / "m.onnx", text, w=(4, 3)))
    layers = count_layers(model)
    assert [(layer.macs, layer.flops) for layer in layers] == [(12, 12), (0, 0), (0, 3)]
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.path, options)
    session.run(None, {"x": np.ones((1, 4), np.float32)})
    with open(session.end_profiling()) as file:
        event_names = [event["name"] for event in json.load(file) if event["name"].endswith("_kernel_time")]
    assert event_names == [f"{layer.name}_kernel_time" for layer in layers]
