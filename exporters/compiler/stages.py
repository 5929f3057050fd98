"""Groups the nodes of a network into stages. A stage is one loop nest, and only its outputs are stored."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from exporters.compiler.layout import Axis
from exporters.compiler.network import Network
from exporters.compiler.operators import ELEMENTWISE_PRIMITIVES, REARRANGE, create_primitive, get_primitive_name
from exporters.graph.shapes import Shape
from exporters.rewrites.filters import Array
from exporters.rewrites.graph import Graph, Node, NodeKind

MAX_FUSED_POOL_SIZE = 4  # each element of the window takes an accumulator register


@dataclass(eq=False)
class Stage:
    shape: Shape  # channels, rows and columns of every output
    core: Node | None  # the operation that reads other positions than it writes
    pool: Shape = (1, 1)  # the window of a max-pool that is applied to the sums of a convolution
    epilogue: list[Node] = field(default_factory=list)  # elementwise operations, in topological order
    outputs: list[str] = field(default_factory=list)
    source_shape: Shape = ()  # of the core's first input
    # A Winograd transform along `transform_axis` computes `phase_count` results along `phase_axis` from the same loads.
    transform_axis: Axis | None = None
    phase_axis: Axis = Axis.CHANNELS
    phase_count: int = 1

    @property
    def loop_shape(self) -> Shape:
        """The channels, rows and columns that the loops cover, for one group and one phase."""
        extents = [self.group_size, *self.shape[1:]]
        extents[self.phase_axis - Axis.CHANNELS] //= self.phase_count
        return tuple(extents)

    @property
    def nodes(self) -> list[Node]:
        return [self.core, *self.epilogue] if self.core else self.epilogue

    @cached_property
    def operands(self) -> list[str]:
        """The stored tensors and constants that the epilogue reads."""
        own_names = {node.output for node in self.nodes}
        return [name for node in self.epilogue for name in node.inputs if name not in own_names]

    @property
    def inputs(self) -> list[str]:
        return [*(self.core.inputs if self.core else ()), *self.operands]

    @property
    def is_conv(self) -> bool:
        return self.core is not None and self.core.kind is NodeKind.CONV

    @cached_property
    def weight(self) -> Array:
        """The convolution's weights without the zeros between groups: (groups, outputs, inputs, rows, columns)."""
        assert self.core
        conv_filter = self.core.filter
        if conv_filter.depthwise:
            return conv_filter.weight[:, None]
        group_count = conv_filter.count_groups(1)
        blocks = conv_filter.weight.reshape(
            group_count, self.shape[0] // group_count, group_count, -1, *conv_filter.kernel
        )
        return np.stack([blocks[group, :, group] for group in range(group_count)])

    @property
    def is_depthwise(self) -> bool:
        """True if there are several groups and each reads one channel."""
        return bool(self.weight.shape[0] > 1 and self.weight.shape[2] == 1)

    @property
    def group_size(self) -> int:
        """The length of the channel ranges that a register block must stay within."""
        return int(self.weight.shape[1]) if self.is_conv and not self.is_depthwise else self.shape[0]


def build_stages(network: Network) -> list[Stage]:
    """Return the stages in execution order. The first copies the input if a convolution needs it padded."""
    graph = network.graph.copy()
    pools = _fuse_max_pools(graph)
    _copy_padded_input(graph, network.input_name)
    stages: list[Stage] = []
    stage_indices: dict[str, int] = {}
    for node in graph.list_nodes():
        shape = graph.shapes[node.output][1:]
        index = max(stage_indices.get(name, -1) for name in node.inputs)
        if not _is_elementwise(node):
            stages.append(Stage(shape, node, pools.get(node.output, (1, 1)), source_shape=graph.shapes[node.input][1:]))
        elif index >= 0 and stages[index].shape == shape:
            stages[index].epilogue.append(node)
            stage_indices[node.output] = index
            continue
        else:
            stages.append(Stage(shape, None, epilogue=[node]))
        stage_indices[node.output] = len(stages) - 1
    stored_names = {*graph.outputs, *(name for stage in stages for name in stage.inputs)}
    for stage in stages:
        stage.outputs = [node.output for node in stage.nodes if node.output in stored_names]
    return stages


def _is_elementwise(node: Node) -> bool:
    if node.kind is NodeKind.CONV:
        return node.filter.is_affine
    return node.kind in (NodeKind.UNARY, NodeKind.BINARY) or get_primitive_name(node) in ELEMENTWISE_PRIMITIVES


def _fuse_max_pools(graph: Graph) -> dict[str, Shape]:
    """Merge each small, non-overlapping max-pool into its convolution. Return the windows by output name."""
    windows: dict[str, Shape] = {}
    use_counts = graph.count_uses()
    for pool in graph.list_nodes(NodeKind.MAX_POOL):
        window, strides, pads = (tuple(pool.get_attribute(name)) for name in ("kernel_shape", "strides", "pads"))
        activation = graph.get_producer(pool.input, NodeKind.UNARY)
        conv = graph.get_producer(activation.input if activation else pool.input, NodeKind.CONV)
        if not conv or _is_elementwise(conv) or conv.output in windows:
            continue
        if use_counts[conv.output] != 1 or use_counts[pool.input] != 1:
            continue
        if activation and activation.op not in ("Relu", "Clip"):  # these commute with a maximum
            continue
        shape = graph.shapes[pool.output]
        whole_windows = tuple(size // step for size, step in zip(graph.shapes[pool.input][2:], window, strict=True))
        if window != strides or any(pads) or prod(window) > MAX_FUSED_POOL_SIZE or shape[2:] != whole_windows:
            continue
        name = graph.define(conv, None if activation else pool.output, shape)
        windows[name] = window
        if activation:
            graph.define(replace(activation, inputs=(name,)), pool.output, shape)
    return windows


def _copy_padded_input(graph: Graph, input_name: str) -> None:
    shape = graph.shapes[input_name]
    copy_name = graph.define(create_primitive(REARRANGE, input_name, index=np.arange(prod(shape[1:]))), shape=shape)
    for node in graph.list_nodes(NodeKind.CONV):
        if node.input == input_name and any(node.filter.pads):
            graph.producers[node.output] = replace(node, inputs=(copy_name,))
