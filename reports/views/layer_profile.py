"""Per-layer timing as tables, as JSON and as a Perfetto trace."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from reports.rendering.tables import Column, Table
from reports.results.records import Record


class Layer(Record):
    name: str
    operator: str
    fused: list[str] = []  # operators fused into this layer; their FLOPs are included
    overhead: bool = False  # True for runtime overhead that belongs to no model layer
    ms_per_image: float | None  # None if no kernel was attributed to this layer
    flops: int | None


class Span(Record):
    name: str
    operator: str
    start: int  # microseconds
    length: int


class Profile(Record):
    model: str
    device: str
    emulated: bool
    runtime_version: str
    batch: int
    threads: int
    calls: int
    unprofiled_ms_per_image: float
    layers: list[Layer]
    warnings: list[str]
    spans: list[Span]


def build_profile_tables(profile: Profile, top: int) -> list[Table]:
    """Return a per-layer and a per-operator table. If `top` is positive, list only the `top` slowest layers."""
    layers = [layer for layer in profile.layers if not layer.overhead]
    sorted_layers = sorted(layers, key=lambda layer: -(layer.ms_per_image or 0))
    listed_layers, omitted_layers = (
        (sorted_layers[:top], sorted_layers[top:]) if 0 < top < len(layers) else (layers, [])
    )
    layer_rows = [[layer.name, _format_operators(layer), *_format_metrics([layer], profile)] for layer in listed_layers]
    layer_rows += (
        [[f"{len(omitted_layers)} more (--top 0 lists all)", "", *_format_metrics(omitted_layers, profile)]]
        if omitted_layers
        else []
    )
    layer_rows += [
        [f"({layer.name})", "", *_format_metrics([layer], profile)] for layer in profile.layers if layer.overhead
    ]
    layers_by_operator = defaultdict(list)
    for layer in profile.layers:
        layers_by_operator[f"({layer.name})" if layer.overhead else layer.operator].append(layer)
    operator_rows = [
        [
            operator,
            "" if operator_layers[0].overhead else str(len(operator_layers)),
            *_format_metrics(operator_layers, profile),
        ]
        for operator, operator_layers in sorted(layers_by_operator.items(), key=lambda item: -_sum_ms(item[1]))
    ]
    metric_columns = [Column(header, numeric=True) for header in ("µs/image", "Time", "FLOPs")]
    title_prefix = f"{profile.model} on {profile.device}{' (emulated)' * profile.emulated}"
    notes = [
        f"onnxruntime {profile.runtime_version}, batch {profile.batch}, {profile.threads} threads; "
        f"medians of {profile.calls} calls. A layer's FLOPs include the operators fused into it.",
        f"{_sum_ms(profile.layers):.3g} ms per image under the profiler, and {profile.unprofiled_ms_per_image:.3g} ms "
        "without. Profiler overhead occurs mostly between kernels.",
        *profile.warnings,
    ]
    return [
        Table(f"{title_prefix}, by layer", [Column("Layer"), Column("Operator"), *metric_columns], layer_rows),
        Table(
            f"{title_prefix}, by operator",
            [Column("Operator"), Column("Layers", numeric=True), *metric_columns],
            operator_rows,
            notes,
        ),
    ]


def _format_operators(layer: Layer) -> str:
    names = [name for name in Counter(layer.fused) if "QuantizeLinear" not in name.replace("Deq", "Q")]
    return "+".join([layer.operator, *names[:3]]).replace("BatchNormalization", "BN")


def _sum_ms(layers: Sequence[Layer]) -> float:
    return sum(layer.ms_per_image or 0 for layer in layers)


def _format_metrics(layers: Sequence[Layer], profile: Profile) -> list[str]:
    has_all_flops = all(layer.flops is not None for layer in profile.layers)
    flops, total_flops = (sum(layer.flops or 0 for layer in group) for group in (layers, profile.layers))
    flops_share = "unknown" if not has_all_flops else f"{flops / total_flops:.1%}" if total_flops else "-"
    if all(layer.ms_per_image is None for layer in layers):
        return ["unknown", "unknown", flops_share]
    return [f"{_sum_ms(layers) * 1000:,.2f}", f"{_sum_ms(layers) / (_sum_ms(profile.layers) or 1):.1%}", flops_share]


def to_json(profile: Profile) -> str:
    return profile.model_dump_json(indent=2, exclude={"spans"}) + "\n"


def to_trace(profile: Profile) -> str:
    """Return `profile` in the Chrome trace event format, which ui.perfetto.dev opens."""
    metadata_event = {
        "ph": "M",
        "name": "process_name",
        "pid": 1,
        "args": {"name": f"{profile.model} on {profile.device}"},
    }
    events = [
        {"ph": "X", "name": span.name, "cat": span.operator, "ts": span.start, "dur": span.length, "pid": 1, "tid": 1}
        for span in profile.spans
    ]
    return json.dumps({"traceEvents": [metadata_event, *events]})
