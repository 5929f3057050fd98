"""Seeded random graphs of the operators that the compiler supports."""

import numpy as np

from tests.exporters.rewrites.networks import RandomGraphBuilder


class MobileGraphBuilder(RandomGraphBuilder):
    """Adds the mobile operators that the rewrites leave opaque."""

    def add_grouped_conv(self, x):
        groups = self.choose(2, 3, 12)
        widened = self.add_conv(x, groups * self.choose(1, 3), kernel=(1, 1))
        return self.add_conv(widened, groups * self.choose(1, 2, 5), kernel=self.choose((1, 1), (3, 3)), group=groups)

    def add_padded_pool(self, x, op_type, **attributes):
        channels, *size = self.shapes[x]
        stride, ceil_mode = self.choose(1, 2), self.choose(0, 1)
        size = [(extent - 1 + ceil_mode * (stride - 1)) // stride + 1 for extent in size]
        window = {"kernel_shape": (3, 3), "strides": (stride, stride), "pads": (1, 1, 1, 1), "ceil_mode": ceil_mode}
        return self.add_node(op_type, x, shape=(channels, *size), **window, **attributes)

    def add_conv_pool(self, x):
        features = self.add_batch_norm(self.add_node("Relu", self.add_conv(x, self.choose(3, 9, 20))))
        return self.add_pool(features, "MaxPool") if min(self.shapes[x][1:]) > 1 else features

    def add_split(self, x):
        size = self.shapes[x][1:]
        first = self.add_node("Split", self.add_conv(x, 7), np.array([3, 4]), shape=(3, *size), axis=1)
        second = f"{first}_rest"
        self.nodes[-1].output.append(second)
        self.shapes[second] = (4, *size)
        return self.add_concat(self.add_conv(second), first)

    def add_decomposed_hard_swish(self, x):
        gate = self.add_node("Clip", self.add_node("Add", x, np.float32(3)), np.float32(0), np.float32(6))
        return self.add_node("Div", self.add_node("Mul", x, gate), np.float32(6))

    def add_zero_padding(self, x):
        channels, rows, columns = self.shapes[x]
        return self.add_node("Pad", x, np.array([0, 0, 0, 2, 0, 0, 1, 1]), shape=(channels, rows + 1, columns + 3))

    def add_transpose(self, x):
        order = self.choose((0, 1, 3, 2), (0, 2, 3, 1), (0, 3, 1, 2))
        return self.add_node("Transpose", x, shape=tuple(self.shapes[x][axis - 1] for axis in order[1:]), perm=order)

    def list_mobile_layers(self):
        return [
            self.add_grouped_conv,
            self.add_conv_pool,
            self.add_split,
            self.add_decomposed_hard_swish,
            self.add_zero_padding,
            self.add_transpose,
            lambda x: self.add_padded_pool(x, "MaxPool"),
            lambda x: self.add_padded_pool(x, "AveragePool", count_include_pad=self.choose(0, 1)),
            lambda x: self.add_node("PRelu", x, self.sample_normal(self.shapes[x][0], 1, 1)),
            lambda x: self.add_node("Softmax", x, axis=self.choose(1, 2, -1)),
        ]


def build_random_network(seed):
    """Return a builder and its model, which has an odd size and two outputs. Ten seeds cover every mobile layer."""
    rng = np.random.default_rng(seed)
    builder = MobileGraphBuilder(seed, size=tuple(map(int, rng.integers(5, 20, 2))), opset=19)
    mobile_layers = builder.list_mobile_layers()
    x = builder.add_random_layer("x")
    for layer in (seed % len(mobile_layers), rng.integers(len(mobile_layers))):
        x = builder.add_random_layer(mobile_layers[layer](x))
    scores = builder.add_classifier(x)
    return builder, builder.build_model(builder.choose(scores, builder.add_node("Softmax", scores)), x)
