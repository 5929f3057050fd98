"""Seeded random ONNX graphs, and assertions that a rewrite preserves their outputs."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from devices.agent.runner import Runner, Settings
from exporters.graph import graphs
from exporters.rewrites import apply_recipe, propose_recipes

BATCH = 16
TOLERANCE = 1e-4
ACTIVATIONS = ("Relu", "Elu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid")


class RandomGraphBuilder:
    """Builds a graph on the input "x" and tracks the (channels, rows, columns) of every tensor."""

    def __init__(self, seed, channels=None, size=None, opset=None):
        self.rng = np.random.default_rng(seed)
        self.opset = opset or self.choose(7, 11, 13, 18)
        self.block_size = self.choose(4, 8, 16)
        self.nodes, self.weights = [], []
        self.shapes = {
            "x": (channels or self.choose(1, 2, 3), *(size or (self.choose(8, 12, 16), self.choose(6, 8, 9))))
        }

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sample_normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def add_constant(self, value):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_node(self, op_type, *inputs, shape=None, **attributes):
        names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], **attributes))
        self.shapes[name] = shape or self.shapes.get(names[0])
        return name

    def add_conv(self, x, outputs=None, kernel=(3, 3), strides=(1, 1), pads=None, group=1, bias=True, dilations=(1, 1)):
        inputs, *size = self.shapes[x]
        outputs = outputs or inputs
        extents = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        pads = pads or [extent // 2 for extent in extents] + [extent - extent // 2 for extent in extents]
        size = [(size[i] + pads[i] + pads[i + 2] - extents[i] - 1) // strides[i] + 1 for i in (0, 1)]
        weight = self.sample_normal(outputs, inputs // group, *kernel)
        values = [weight / np.float32(weight[0].size ** 0.5), *([self.sample_normal(outputs)] if bias else [])]
        settings = {"strides": strides, "pads": pads, "group": group, "dilations": dilations}
        return self.add_node("Conv", x, *values, shape=(outputs, *size), **settings)

    def add_random_conv(self, x, outputs=None):
        """Add a convolution with a random kernel, stride, dilation and asymmetric padding."""
        if min(self.shapes[x][1:]) < 5:
            return self.add_conv(x, outputs)
        kernel = self.choose(1, 2, 3), self.choose(1, 2, 3)
        pads = [int(self.rng.integers(kernel_size)) for kernel_size in kernel * 2]
        strides, dilations = (
            (self.choose(1, 1, 2), self.choose(1, 1, 2)),
            (self.choose(1, 1, 1, 2), self.choose(1, 1, 1, 2)),
        )
        group = 1 if outputs else self.shapes[x][0]
        return self.add_conv(x, outputs, kernel, strides, pads, group, self.choose(True, False), dilations)

    def add_batch_norm(self, x):
        """Add a BatchNormalization whose scales are positive, negative or occasionally zero."""
        channels = self.shapes[x][0]
        scale = self.sample_normal(channels) * (self.rng.random(channels) > 0.1)
        variance = np.abs(self.sample_normal(channels)) + 0.5
        return self.add_node(
            "BatchNormalization", x, scale, self.sample_normal(channels), self.sample_normal(channels), variance
        )

    def add_activation(self, x):
        return self.add_node(self.choose(*ACTIVATIONS), x)

    def add_pool(self, x, op_type):
        channels, rows, columns = self.shapes[x]
        return self.add_node(op_type, x, shape=(channels, rows // 2, columns // 2), kernel_shape=(2, 2), strides=(2, 2))

    def add_concat(self, *parts):
        shape = (sum(self.shapes[name][0] for name in parts), *self.shapes[parts[0]][1:])
        return self.add_node("Concat", *parts, shape=shape, axis=1)

    def add_gather(self, x, index_count):
        channels, *size = self.shapes[x]
        return self.add_node(
            "Gather", x, self.rng.integers(-channels, channels, index_count), shape=(index_count, *size), axis=1
        )

    def add_shuffle(self, x, groups):
        channels, *size = self.shapes[x]
        split = self.add_node("Reshape", x, np.array([0, groups, channels // groups, *size]))
        return self.add_node(
            "Reshape", self.add_node("Transpose", split, perm=(0, 2, 1, 3, 4)), np.array([-1, channels, *size])
        )

    def add_residual_block(self, x):
        inner = self.add_conv(self.add_node("Relu", self.add_batch_norm(x)), kernel=(1, 3))
        return self.add_node("Add", x, self.add_conv(self.add_activation(inner), kernel=(3, 1)))

    def add_branches(self, x):
        """Add a MUNet-style bank: units with one or two branches, of which one unit may be concatenated twice."""
        units, width = [], self.choose(1, 2, 4)
        for _ in range(self.choose(2, 3, 4)):
            stem = self.add_batch_norm(self.add_node("Elu", self.add_conv(x, width)))
            horizontal, vertical = (
                self.add_batch_norm(self.add_node("Elu", self.add_conv(stem, kernel=kernel)))
                for kernel in ((1, 3), (3, 1))
            )
            units.append(
                self.add_node("Add", *self.choose((horizontal, vertical), (stem, horizontal), (stem, vertical)))
            )
        return self.add_concat(*units, *units[: self.choose(0, 1)])

    def add_global_pool(self, x):
        return self.add_node("GlobalAveragePool", x, shape=(self.shapes[x][0], 1, 1))

    def add_classifier(self, x):
        size, is_transposed = int(np.prod(self.shapes[x])), self.choose(0, 1)
        matrix = self.sample_normal(5, size) if is_transposed else self.sample_normal(size, 5)
        return self.add_node(
            "Gemm",
            self.add_node("Flatten", x),
            matrix,
            self.sample_normal(5),
            transB=is_transposed,
            alpha=0.5,
            beta=2.0,
        )

    def add_random_layer(self, x):
        channels, *size = self.shapes[x]
        layers = [
            lambda: self.add_random_conv(x, self.choose(1, 2, 3, 5, 8, 18)),
            lambda: self.add_random_conv(x),
            lambda: self.add_batch_norm(x),
            lambda: self.add_activation(x),
            lambda: self.add_residual_block(x),
            lambda: self.add_branches(x),
            lambda: self.add_gather(x, self.choose(2, 3, 8)),
            lambda: self.add_concat(x, self.add_conv(x, self.choose(1, 4))),
            lambda: self.add_pool(x, self.choose("MaxPool", "AveragePool")) if min(size) > 1 else x,
            lambda: self.add_node(
                "Mul", x, self.add_node("Sigmoid", self.add_conv(self.add_global_pool(x), kernel=(1, 1)))
            ),
            lambda: self.add_node(
                self.choose("Add", "Sub", "Mul"), x, self.sample_normal(*self.choose((channels, 1, 1), (size[1],)))
            ),
            lambda: self.add_node("Abs", x),
            lambda: self.add_shuffle(x, 2) if channels % 2 == 0 else self.add_node("Identity", x),
        ]
        return self.choose(*layers)()

    def build_model(self, *outputs, declared_shape=None):
        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, declared_shape or ("batch", *self.shapes["x"]))
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in dict.fromkeys(outputs)]
        graph = helper.make_graph(self.nodes, "random", [source], results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)


def get_input_shapes(network):
    return {"x": (BATCH, *network.shapes["x"])}


def propose_without_failures(model, shapes, block_size, independent):
    """Return the proposed recipes, and fail if any recipe raised an exception."""
    failures = []
    recipes = propose_recipes(model, shapes, block_size, independent, failures)
    assert failures == []
    return recipes


def assert_close(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(), strict=True)


def run_tuned(rewritten, feeds, tile=0):
    """Run `rewritten` on `feeds` with the deployed Runner, with onnxruntime's optimizations enabled."""
    outputs = {output.name: 0 for output in rewritten.model.graph.output}
    settings = Settings(1, tile=tile, multiple=rewritten.batch_multiple, input_axes={"x": 0}, output_axes=outputs)
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(rewritten.model, Path(directory) / "model.onnx")
        return Runner(Path(directory) / "model.onnx", settings).run(feeds)


def assert_rewrite_preserves_outputs(network, model, recipe, shape=None):
    """Apply `recipe`, and compare outputs at a batch size that is not a multiple of the tile or block size."""
    rewritten = apply_recipe(model, recipe, get_input_shapes(network))
    assert rewritten, "no rewrite applied"
    feeds = {"x": network.sample_normal(BATCH + 3, *(shape or network.shapes["x"]))}
    assert_close(run_tuned(rewritten, feeds, BATCH), graphs.create_session(model).run(None, feeds))
    return rewritten


def count_nodes(rewritten, op_type):
    return sum(node.op_type == op_type for node in rewritten.model.graph.node)
