"""The table of `bench tune`."""

from reports.rendering.tables import Column, Table
from reports.results.tuning import TuningResult

MIN_MEMORY_RATIO = 1.1  # smaller ratios of plain to tuned memory are not reported


def build_tuning_table(result: TuningResult) -> Table:
    variants = {"plain": result.plain} | ({} if result.kept_plain else {result.variant: result.tuned})
    device = result.device + " (emulated)" * result.emulated
    return Table(
        f"{result.model} on {device}: {_format_headline(result)}",
        [Column("Variant"), Column("ms/image", numeric=True), Column("Memory (MB)", numeric=True)],
        [[name, f"{figures.ms_per_image:#.3g}", f"{figures.memory_mb:.1f}"] for name, figures in variants.items()],
        [
            f"onnxruntime {result.runtime_version}, batch {result.batch}, {result.threads} threads; "
            f"{result.tried} candidates tried.",
            *([] if result.kept_plain else _describe_tuning_changes(result)),
            *result.notes,
        ],
    )


def _format_headline(result: TuningResult) -> str:
    if result.kept_plain or result.speedup is None:
        return "no candidate outperformed the plain model, so it is kept"
    low, high = result.speedup_low, result.speedup_high
    memory_ratio = result.plain.memory_mb / max(result.tuned.memory_mb, 0.1)
    memory_suffix = f", in {memory_ratio:.1f}x less memory" if memory_ratio >= MIN_MEMORY_RATIO else ""
    if low is None or high is None or low <= 1 <= high:
        return f"no significant change in speed ({result.speedup:.2f}x as fast){memory_suffix}"
    if result.speedup > 1:
        return f"{result.speedup:.2f}x faster (95% interval {low:.2f}x to {high:.2f}x){memory_suffix}"
    return (
        f"{1 / result.speedup:.2f}x SLOWER than plain (95% interval {1 / high:.2f}x to {1 / low:.2f}x){memory_suffix}"
    )


def _describe_tuning_changes(result: TuningResult) -> list[str]:
    agreement = (
        "" if result.top1_agreement is None else f"; top-1 agrees on {result.top1_agreement:.1f}% of held-out samples"
    )
    if result.output_error is None:
        difference = "an unknown amount (output shapes differ)"
    elif result.variant == "int8":
        difference = f"at most {result.output_error:.1e} of the channel's scale (worst channel of any output)"
    else:
        difference = f"at most {result.output_error:.1e} of their scale"
    return [f"Changes: {', '.join(result.changes)}.", f"Outputs differ from plain by {difference}{agreement}."]
