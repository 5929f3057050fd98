"""Maps the kernels that onnxruntime ran to the layers of the original graph."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from devices.agent.messages import KernelEvent, ProfiledCall
from exporters.counting.graph_costs import LayerCost
from reports.views.layer_profile import Layer

LAYOUT_OPERATORS = ("ReorderInput", "ReorderOutput", "Transpose")
CONTROL_FLOW_OPERATORS = ("If", "Loop", "Scan")
LAYOUT_OVERHEAD, RUNTIME_OVERHEAD, DISPATCH_OVERHEAD = "layout conversion", "added by the runtime", "between kernels"
# onnxruntime names a fused kernel after a node or a tensor of the original graph, with one of these affixes.
AFFIX_PATTERNS = [
    re.compile(text) for text in (r"_token_\d+$", r"(_bn|_mul)?_nchwc$|_nhwc$|_quant$|^fused ", r"/[^/]+/?$")
]
UNFUSED_SCALE_PATTERN = re.compile(r"_(bn|mul)_nchwc")  # a scale that runs as a separate convolution
PRODUCT_PATTERN = re.compile("Conv|Gemm|MatMul")
MAX_FUSION_DEPTH = 5


class LayerAttribution:
    def __init__(self, layers: Sequence[LayerCost]) -> None:
        self._layers = layers
        self._layer_by_name = {layer.name: layer for layer in layers}
        self._layer_by_output = {output: layer for layer in layers for output in layer.outputs}

    def find_layer(self, kernel: KernelEvent) -> LayerCost | None:
        """Return the layer that `kernel` computes, or None if the runtime added it."""
        names = accumulate(AFFIX_PATTERNS, lambda name, pattern: pattern.sub("", name), initial=kernel.name)
        primary, secondary = self._layer_by_name, self._layer_by_output
        if "_nchwc" in kernel.name:
            primary, secondary = secondary, primary
        layer = next(filter(None, (primary.get(name) or secondary.get(name) for name in names)), None)
        if layer and kernel.operator in LAYOUT_OPERATORS and layer.op_type != kernel.operator:
            return None
        if layer and PRODUCT_PATTERN.search(kernel.operator) and not UNFUSED_SCALE_PATTERN.search(kernel.name):
            return self._find_upstream_product(layer) or layer
        return layer

    def summarize_layers(self, calls: Sequence[ProfiledCall], batch: int) -> list[Layer]:
        """Return each timed layer with those fused into it, in graph order, followed by the overheads."""
        layer_times: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(calls))  # microseconds per call
        overhead_times: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(calls))
        for index, call in enumerate(calls):
            kernels = list(_iter_outermost_kernels(call))
            for kernel in kernels:
                if layer := self.find_layer(kernel):
                    layer_times[layer.name][index] += kernel.length
                else:
                    overhead = LAYOUT_OVERHEAD if kernel.operator in LAYOUT_OPERATORS else RUNTIME_OVERHEAD
                    overhead_times[overhead][index] += kernel.length
            overhead_times[DISPATCH_OVERHEAD][index] = max(0, call.length - sum(kernel.length for kernel in kernels))

        def to_ms_per_image(microseconds: list[int]) -> float:
            return statistics.median(microseconds) / 1000 / batch

        layers = [
            Layer(
                name=head.name,
                operator=head.op_type,
                fused=[layer.op_type for layer in fused],
                ms_per_image=to_ms_per_image(layer_times[head.name]) if head.name in layer_times else None,
                flops=_sum_flops([head, *fused]),
            )
            for head, *fused in self._group_fused_layers(set(layer_times))
        ]
        return layers + [
            Layer(name=name, operator=name, overhead=True, ms_per_image=to_ms_per_image(times), flops=0)
            for name, times in overhead_times.items()
        ]

    def _find_upstream_product(self, layer: LayerCost | None) -> LayerCost | None:
        """A convolution that is fused with its activation has the activation's name, so follow the first inputs."""
        for _ in range(MAX_FUSION_DEPTH):
            if layer is None or PRODUCT_PATTERN.search(layer.op_type):
                return layer
            layer = self._layer_by_output.get(layer.inputs[0]) if layer.inputs else None
        return None

    def _group_fused_layers(self, timed_names: set[str]) -> list[list[LayerCost]]:
        """Group each layer that has no kernel with the last timed layer that feeds it."""
        groups: list[list[LayerCost]] = []
        group_by_tensor: dict[str, int] = {}
        for layer in self._layers:
            index = max((group_by_tensor[name] for name in layer.inputs if name in group_by_tensor), default=None)
            if layer.name in timed_names or layer.macs or (layer.flops and index is None):
                index = len(groups)
                groups.append([])
            if index is not None:
                groups[index].append(layer)
                group_by_tensor |= dict.fromkeys(layer.outputs, index)
        return groups


def _iter_outermost_kernels(call: ProfiledCall) -> Iterator[KernelEvent]:
    """Skip the kernels inside a control-flow operator, whose time already includes theirs."""
    control_flow_end = -1
    for kernel in sorted(call.kernels, key=lambda kernel: (kernel.start, -kernel.length)):
        if kernel.start >= control_flow_end:
            yield kernel
            if kernel.operator in CONTROL_FLOW_OPERATORS:
                control_flow_end = kernel.start + kernel.length


def _sum_flops(layers: Sequence[LayerCost]) -> int | None:
    return None if any(layer.flops is None for layer in layers) else sum(layer.flops or 0 for layer in layers)
