"""The intermediate representation for rewrites: a few kinds of image operation, and opaque nodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exporters.graph import graphs
from exporters.graph.shapes import Shape
from exporters.rewrites.filters import Array, Filter


class NodeKind(Enum):
    """The operation of a node. Every kind except OPAQUE has float32 NCHW inputs and outputs."""

    CONV = auto()  # applies `filter`
    SELECT = auto()  # selects the channels in `index`
    CONCAT = auto()  # along channels
    UNARY = auto()  # elementwise function that is finite for finite input
    BINARY = auto()  # elementwise function of two tensors with equal channel counts
    MAX_POOL = auto()
    MEAN = auto()  # over rows and columns
    OPAQUE = auto()


@dataclass(frozen=True, eq=False)
class Node:
    kind: NodeKind
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    proto: onnx.NodeProto = field(default_factory=onnx.NodeProto)  # the operator and its attributes
    parameters: tuple[str, ...] = ()  # constant inputs that follow `inputs`, such as the limits of Clip
    captures: tuple[str, ...] = ()  # tensors that its subgraphs read
    filter: Filter = field(default_factory=lambda: Filter.from_affine(np.ones(0), np.zeros(0)))
    index: tuple[int, ...] = ()

    @property
    def op(self) -> str:
        """The operator type, or an empty string outside the default ONNX domain."""
        return self.proto.op_type if self.proto.domain in ("", "ai.onnx") else ""

    @property
    def input(self) -> str:
        return self.inputs[0]

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def dependencies(self) -> list[str]:
        return [name for name in self.inputs + self.parameters + self.captures if name]

    @property
    def is_per_channel(self) -> bool:
        """True if every output channel depends only on the same channel of the inputs."""
        if self.kind is NodeKind.CONV:
            return self.filter.depthwise
        return self.kind in (NodeKind.UNARY, NodeKind.BINARY, NodeKind.MAX_POOL, NodeKind.MEAN)

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return graphs.get_attribute(self.proto, name, default)


def create_node(kind: NodeKind, op: str, *inputs: str, **attributes: Any) -> Node:
    return Node(kind, inputs, proto=helper.make_node(op, [], [], **attributes))


def create_conv(source: str, conv_filter: Filter) -> Node:
    return Node(NodeKind.CONV, (source,), filter=conv_filter)


def create_selection(source: str, index: Sequence[int] | Array) -> Node:
    return Node(NodeKind.SELECT, (source,), index=tuple(map(int, index)))


@dataclass
class Graph:
    """A mutable graph. Rewrites redefine tensors; nodes that the outputs no longer depend on are dropped."""

    outputs: tuple[str, ...]
    shapes: dict[str, Shape]  # at the target batch size, where known
    constants: dict[str, onnx.TensorProto]
    opset: int
    has_static_shape: bool  # only the batch size can change, so a rewrite may rely on height and width
    prefix: str  # for generated names; no name in the model starts with it
    producers: dict[str, Node] = field(default_factory=dict)
    # Tensors whose leading dimension a rewrite changed.
    rebatched_shapes: dict[str, Shape] = field(default_factory=dict)
    name_counter: Iterator[int] = field(default_factory=count)

    def copy(self) -> "Graph":
        tables: dict[str, Any] = {name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)}
        return replace(self, **tables)

    def create_name(self) -> str:
        return f"{self.prefix}{next(self.name_counter)}"

    def define(self, node: Node, name: str | None = None, shape: Shape | None = None) -> str:
        """Make `node` the producer of `name`, or of a new tensor, and return the name.

        The shape of an opaque node is not inferred: pass `shape` unless it is already recorded.
        """
        name = name or self.create_name()
        self.producers[name] = replace(node, outputs=(name,))
        if shape or node.kind is not NodeKind.OPAQUE:
            self.shapes[name] = shape or self._infer_shape(node, name)
        return name

    def _infer_shape(self, node: Node, name: str) -> Shape:
        image_count, channels, *size = self.shapes[node.input]
        match node.kind:
            case NodeKind.CONV:
                return (image_count, node.filter.outputs, *node.filter.compute_output_size(tuple(size)))
            case NodeKind.SELECT:
                return (image_count, len(node.index), *size)
            case NodeKind.CONCAT:
                return (image_count, sum(self.shapes[input_name][1] for input_name in node.inputs), *size)
            case NodeKind.MEAN:
                return (image_count, channels, 1, 1)
            case NodeKind.MAX_POOL:
                return (image_count, channels, *self.shapes[name][2:])
        return np.broadcast_shapes(*(self.shapes[input_name] for input_name in node.inputs))

    def define_with_size_of(self, node: Node, reference_name: str) -> str:
        """Define a new tensor with the height and width of `reference_name`, which pools do not infer."""
        name = self.create_name()
        self.shapes[name] = self.shapes[reference_name]
        return self.define(node, name)

    def define_reshape(self, source: str, shape: Shape, name: str | None = None) -> str:
        """Define a Reshape of `source` to `shape`. The first axis stays dynamic, as it depends on the batch size."""
        sizes = self.add_constant(np.array([-1, *shape[1:]], np.int64))
        name = self.define(create_node(NodeKind.OPAQUE, "Reshape", source, sizes), name, shape)
        self.rebatched_shapes[name] = shape
        return name

    def add_constant(self, array: Array) -> str:
        name = self.create_name()
        rounded = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants[name] = numpy_helper.from_array(rounded, name)
        return name

    def get_constant(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def get_producer(self, name: str, kind: NodeKind) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.kind is kind else None

    def list_nodes(self, *kinds: NodeKind) -> list[Node]:
        """Return the nodes that the outputs depend on, in topological order, filtered by `kinds` if it is not empty."""
        sorted_nodes: dict[Node, None] = {}
        visited = set()
        stack = [self.producers[name] for name in reversed(self.outputs) if name in self.producers]
        while stack:
            node = stack[-1]
            if node in visited:
                sorted_nodes[stack.pop()] = None
            else:
                visited.add(node)
                sources = (self.producers.get(name) for name in reversed(node.dependencies))
                stack.extend(source for source in sources if source and source not in visited)
        return [node for node in sorted_nodes if not kinds or node.kind in kinds]

    def count_uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.list_nodes() for name in node.dependencies)])
