"""`bench sweep`."""

import re
from decimal import Decimal
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli import options, output
from harness.errors import UsageError

if TYPE_CHECKING:
    from exporters.datasets import Dataset
    from harness.sweep.grid import SizeRanges

NUMBER_PATTERN = r"([0-9]{1,15}\.?[0-9]{0,9}|\.[0-9]{1,9})"
UNIT_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


class NetworkFamily(StrEnum):
    IOTNET = "iotnet"
    SQUARE = "iotnet3x3"
    BOTH = "both"


def run_sweep(
    flops: Annotated[
        str | None, typer.Option("--flops", metavar="11.1M", help="Budget in FLOPs per image, as in Table 14.")
    ] = None,
    latency: Annotated[
        str | None, typer.Option("--latency", metavar="0.5ms", help="Budget in latency per image on --device.")
    ] = None,
    data_path: options.Data = None,
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Output directory.")] = Path("sweep"),
    list_only: Annotated[bool, typer.Option("--list", help="Stop after listing the candidates.")] = False,
    family: Annotated[
        NetworkFamily, typer.Option("--family", case_sensitive=False, help="1x3 and 3x1 pairs, 3x3, or both.")
    ] = NetworkFamily.IOTNET,
    dataset_name: Annotated[
        str | None,
        typer.Option("--dataset", metavar="NAME", help="cifar10, svhn, gtsrb or cifar100, for --list without --data."),
    ] = None,
    groups: Annotated[str, typer.Option("--groups", metavar="N,...", help="Numbers of block groups.")] = "1,2,3",
    blocks: Annotated[str, typer.Option("--blocks", metavar="N,...", help="Blocks per group.")] = "1,2,3,4,5",
    width: Annotated[
        str, typer.Option("--width", metavar="LOW..HIGH", help="Widening factors, in steps of 0.01.")
    ] = "0.1..2",
    short_epochs: Annotated[int, typer.Option("--short-epochs", min=1, metavar="N", help="Epochs per candidate.")] = 25,
    epochs: Annotated[int, typer.Option("--epochs", min=1, metavar="N", help="Epochs per finalist.")] = 200,
    finalist_count: Annotated[
        int, typer.Option("--keep", min=1, metavar="N", help="Number of finalists per family.")
    ] = 3,
    device_name: options.SingleDevice = None,
    batch: options.Batch = None,
    threads: options.Threads = None,
    max_seconds: options.MaxTime = None,
    inventory_path: options.InventoryFile = None,
    output_format: options.TableOrJson = options.TableFormat.TABLE,
    _resume: Annotated[
        bool, typer.Option("--resume", expose_value=False, help="No effect: an interrupted sweep always resumes.")
    ] = False,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Find the most accurate IoTNet within a budget of FLOPs or of measured latency."""
    from harness.cases import evaluation
    from harness.cli import train
    from harness.cli.console import print_message, print_table
    from harness.sweep import grid, stages, steps
    from reports.views import sweep_candidates
    from reports.views.table14 import build_table14

    budget = steps.SweepBudget(_parse_budget(flops, latency), is_latency=latency is not None)
    ranges, schedule = (
        _parse_ranges(family, groups, blocks, width),
        steps.TrainingSchedule(short_epochs, epochs, finalist_count),
    )
    device = options.select_single_device(device_name, inventory_path)
    batch_size, thread_count = options.parse_count(batch, "--batch"), options.parse_count(threads, "--threads")
    if data_path is None and not list_only:
        raise UsageError("training needs --data; add --list to see only the candidates")
    with options.open_context(max_seconds, lock_timeout_seconds) as context:
        dataset = evaluation.load_dataset(data_path, context.progress) if data_path else None
        sizes_by_depth = list(grid.enumerate_sizes(ranges, *_resolve_dataset(dataset_name, dataset)).values())
        sweep = steps.plan_sweep(
            sizes_by_depth, budget, stages.LatencyMeasurer(device, batch_size, thread_count, context), output_directory
        )
        if output_format is options.TableFormat.TABLE:
            budget_description = f"{flops} FLOPs" if flops else f"{budget.amount:g} ms per image on {device.name}"
            print_table(
                sweep_candidates.build_candidate_table(f"Candidates for {budget_description}", sweep.list_candidates())
            )
        elif list_only:
            output.write_stdout(sweep_candidates.to_json(sweep.list_candidates()))
        if dataset:
            short_duration, full_duration = map(
                train.format_duration, sweep.estimate_training_seconds(dataset, schedule)
            )
            print_message(
                f"training will take about {short_duration} for all candidates, then {full_duration} for the finalists"
            )
        if list_only or dataset is None:
            return
        result = sweep.train_candidates(dataset, schedule, partial(train.report_training_event, context.progress))
    if output_format is options.TableFormat.TABLE:
        title = f"Accuracy on {result.validation_image_count:,} validation images, best first"
        print()
        output.print_tables([sweep_candidates.build_candidate_table(title, result.ranking), build_table14(result.rows)])
    else:
        output.write_stdout(sweep_candidates.to_json(result.ranking))
    print_message(f"the most accurate model is {result.ranking[0].model}, in {result.best_directory}")


def _parse_budget(flops: str | None, latency: str | None) -> float:
    if (flops is None) == (latency is None):
        raise UsageError("specify exactly one budget: --flops 11.1M, or --latency 0.5ms with --device")
    match = re.fullmatch(
        NUMBER_PATTERN + (r" *([kmg]?)" if flops else r" *()(?:ms)?"), (flops or latency or "").strip().lower()
    )
    if not match or not float(match[1]):
        raise UsageError(f"{flops or latency!r} is not a budget; write it as in --flops 11.1M or --latency 0.5ms")
    return float(Decimal(match[1]) * Decimal(UNIT_MULTIPLIERS[match[2]]))


def _parse_ranges(family: NetworkFamily, groups: str, blocks: str, width: str) -> "SizeRanges":
    from exporters.zoo.catalog import MAX_K
    from harness.sweep.grid import SizeRanges

    match = re.fullmatch(rf"{NUMBER_PATTERN}\.\.{NUMBER_PATTERN}", width.strip())
    if not match or not Decimal(1) / 16 <= Decimal(match[1]) <= Decimal(match[2]) <= MAX_K:
        raise UsageError(f"--width takes LOW..HIGH between 0.07 and {MAX_K}, not {width!r}")
    families = (
        [NetworkFamily.IOTNET.value, NetworkFamily.SQUARE.value] if family is NetworkFamily.BOTH else [family.value]
    )
    group_counts = [number for number in options.parse_counts(groups, "--groups") if number]
    block_counts = [number for number in options.parse_counts(blocks, "--blocks") if number]
    return SizeRanges(families, group_counts, block_counts, Decimal(match[1]), Decimal(match[2]))


def _resolve_dataset(name: str | None, dataset: "Dataset | None") -> tuple[str, int]:
    """Return the zoo's name and the class count of `dataset`, or else of the data set `name`."""
    from exporters.spelling import find_closest_match
    from exporters.zoo.catalog import DATASETS, DEFAULT_DATASET

    if dataset:
        matching_keys = (key for key, (kind, _) in DATASETS.items() if kind == dataset.kind)
        return next(matching_keys, DEFAULT_DATASET), len(dataset.classes)
    key = (name or DEFAULT_DATASET).lower().replace("-", "")
    if key not in DATASETS:
        raise UsageError(f"--dataset: unknown data set {name!r}; did you mean {find_closest_match(key, DATASETS)}?")
    return key, DATASETS[key][1]
