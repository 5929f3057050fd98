"""Declarations and parsers of the options that several commands share."""

import dataclasses
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.errors import UsageError

if TYPE_CHECKING:
    from devices.inventory import Device
    from devices.runtimes.catalog import RuntimeSpec
    from exporters.model import ModelRequest
    from harness.cases.suites import SuiteEntry
    from harness.context import Context
    from reports.charts.canvas import ChartSize

MIN_CHART_WIDTH_INCHES, MIN_CHART_HEIGHT_INCHES, MAX_CHART_INCHES = 3, 1, 30
MAX_COUNTS = {"--batch": 65536, "--threads": 1024, "--groups": 3, "--blocks": 20}
MODEL_HELP = "A zoo name, an .onnx file, file.py:function, timm:NAME, torchvision:NAME, or a directory."


class TableFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


def declare_format_option(default_description: str | None = None, metavar: str | None = None) -> Any:
    """Return the --format option. The type of the annotated parameter determines the accepted values."""
    help_text = "Output format." + (f"  [default: {default_description}]" if default_description else "")
    return typer.Option("--format", case_sensitive=False, metavar=metavar, help=help_text)


TableOrJson = Annotated[TableFormat, declare_format_option()]
OutputFile = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Output file.  [default: stdout]")]
Published = Annotated[bool, typer.Option("--published", help="Add the figures published in the papers.")]
Reference = Annotated[
    str | None,
    typer.Option("--reference", metavar="MODEL", help="Model that Relative divides by.  [default: the fastest]"),
]
SingleModel = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Models = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=MODEL_HELP, show_default=False)]
Suite = Annotated[
    str | None,
    typer.Option("--suite", metavar="NAME", help="table14, cifar10, svhn, gtsrb, munet, all, or a suite file."),
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="NAME,...", help="Inventory devices.  [default: pc, this machine]"),
]
SingleDevice = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="Inventory device.  [default: pc, this machine]")
]
InventoryFile = Annotated[Path | None, typer.Option("--inventory", metavar="FILE", help="[default: ./inventory.yaml]")]
Batch = Annotated[
    str | None,
    typer.Option("--batch", metavar="N", help="Images per call.  [default: 128, or the model's static batch size]"),
]
Threads = Annotated[str | None, typer.Option("--threads", metavar="N", help="[default: the usable physical cores]")]
Runtime = Annotated[
    str | None,
    typer.Option(
        "--runtime",
        metavar="NAME[==VERSION]",
        help="onnxruntime (the default), ncnn, litert, openvino, torch, halide or all.",
    ),
]
Shape = Annotated[
    list[str] | None, typer.Option("--shape", metavar="INPUT=1x3x160x160", help="Input shape, with the batch axis.")
]
InputValue = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="INPUT=VALUE", help="Input values: a number, LOW..HIGH, FILE.npy or an image."),
]
Weights = Annotated[Path | None, typer.Option("--weights", metavar="FILE", help="A state dict for a PyTorch model.")]
MaxTime = Annotated[
    float | None,
    typer.Option("--max-time", metavar="SECONDS", help="Time limit per device.  [default: scales with its speed]"),
]
MaxMemory = Annotated[float | None, typer.Option("--max-memory", metavar="MB", help="Memory limit per model.")]
LockTimeout = Annotated[
    float, typer.Option("--wait", metavar="SECONDS", help="Timeout for a device locked by another run.")
]
Data = Annotated[
    Path | None, typer.Option("--data", metavar="PATH", help="Labelled images: a directory or an archive.")
]
Size = Annotated[
    str | None,
    typer.Option("--size", metavar="WIDTHxHEIGHT", help="Size of each panel in inches, such as 3.3x2.5."),
]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the existing output at --out.")]
DEFAULT_LOCK_TIMEOUT_SECONDS = 600.0


def _split_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def parse_counts(text: str | None, option: str) -> list[int | None]:
    """Parse `text` as comma-separated counts for `option`. Return [None], the default, if `text` is None."""
    if text is None:
        return [None]
    items, max_count = _split_list(text), MAX_COUNTS[option]
    if not items or not all(item.isdecimal() and len(item) < 10 and 1 <= int(item) <= max_count for item in items):
        raise UsageError(f"{option} takes whole numbers from 1 to {max_count}, not {text!r}")
    return list(dict.fromkeys(map(int, items)))


def parse_count(text: str | None, option: str) -> int | None:
    counts = parse_counts(text, option)
    if len(counts) > 1:
        raise UsageError(f"{option} takes one number in this command; only `bench run` takes a list")
    return counts[0]


def parse_chart_size(text: str | None, output_path: Path | None) -> "ChartSize | None":
    """Parse `text`, the value of --size for the chart at `output_path`. Return None if `text` is None."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*[xX\u00d7]\s*(\d*\.?\d+)\s*", text)
    if not match:
        raise UsageError(f"--size takes WIDTHxHEIGHT in inches, such as 3.3x2.5, not {text!r}")
    width, height = map(float, match.groups())
    if not (
        MIN_CHART_WIDTH_INCHES <= width <= MAX_CHART_INCHES and MIN_CHART_HEIGHT_INCHES <= height <= MAX_CHART_INCHES
    ):
        raise UsageError(
            f"--size is in inches, from {MIN_CHART_WIDTH_INCHES}x{MIN_CHART_HEIGHT_INCHES} "
            f"to {MAX_CHART_INCHES}x{MAX_CHART_INCHES}, not {text!r}"
        )
    if output_path is None:
        raise UsageError("--size sets the size of the chart at --out. Add --out chart.png (or .svg, .pdf).")

    from reports.charts.canvas import ChartSize

    return ChartSize(width, height)


def require_positive(value: float | None, option: str) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise UsageError(f"{option} takes a number above 0, not {value:g}")
    return value


def parse_runtimes(text: str | None) -> list["RuntimeSpec"]:
    from devices.runtimes.catalog import RUNTIMES, RuntimeSpec
    from harness.cases.selection import parse_runtime

    items = _split_list((text or "").lower())
    specs = list(dict.fromkeys(parse_runtime(item) for item in items if item != "all"))
    if "all" in items:
        specs += [RuntimeSpec(name, origin="all") for name in RUNTIMES if RuntimeSpec(name) not in specs]
    return specs or [RuntimeSpec(origin="default")]


def parse_single_runtime(text: str | None) -> "RuntimeSpec":
    runtimes = parse_runtimes(text)
    if len(runtimes) > 1:
        raise UsageError("--runtime takes one runtime in this command; only `bench run` takes a list")
    return dataclasses.replace(runtimes[0], origin="explicit")


def select_devices(names: list[str] | None, inventory_path: Path | None) -> list["Device"]:
    from devices import inventory

    return inventory.load_inventory(inventory_path).select_devices(
        _split_list(",".join(names or [])) or [inventory.LOCAL_DEVICE_NAME]
    )


def select_single_device(name: str | None, inventory_path: Path | None) -> "Device":
    devices = select_devices([name] if name else None, inventory_path)
    if len(devices) > 1:
        raise UsageError("--device takes one device in this command; run the command once per device")
    return devices[0]


def load_entries(
    models: list[str] | None,
    suite: str | None,
    shapes: list[str] | None = None,
    input_values: list[str] | None = None,
    weights_path: Path | None = None,
) -> list["SuiteEntry"]:
    """Return the entries of `suite` followed by `models`. If both are empty, return the Table 14 suite."""
    from harness.cases import suites
    from harness.cases.selection import select_entries

    return select_entries(
        models or [], suite, suites.parse_shapes(shapes or []), suites.parse_values(input_values or []), weights_path
    )


def load_request(
    model: str, suite: str | None, shapes: list[str] | None, input_values: list[str] | None, weights_path: Path | None
) -> "ModelRequest":
    """Return the request for `model`, which is a model source or the name of an entry in `suite`."""
    from exporters.sources import list_directory_models

    request = load_entries([model], suite, shapes, input_values, weights_path)[-1].request
    if request.name is None and len(directory_models := list_directory_models(model)) > 1:
        raise UsageError(f"{model} contains {len(directory_models)} models; specify one, such as {directory_models[0]}")
    return request


@contextmanager
def open_context(
    max_seconds: float | None = None, lock_timeout_seconds: float = DEFAULT_LOCK_TIMEOUT_SECONDS
) -> Iterator["Context"]:
    """Yield a Context that reports progress on stderr."""
    from devices.prompts import Prompts
    from exporters import cache
    from harness.cli.console import ConsoleProgress
    from harness.context import Context

    require_positive(max_seconds, "--max-time")
    with ConsoleProgress() as progress:
        prompts = Prompts(secret=progress.ask_secret if sys.stdin and sys.stdin.isatty() else None)
        yield Context(progress, cache.get_cache_root(), prompts, max_seconds, lock_timeout_seconds)
