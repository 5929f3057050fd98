"""`bench train`."""

from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from exporters.training import TrainingEvent
    from harness.context import ProgressReporter


def train_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A zoo name or file.py:function.")],
    data_path: Annotated[
        Path,
        typer.Option(
            "--data", metavar="PATH", help="Class directories, CIFAR, SVHN or GTSRB, as a directory or an archive."
        ),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory for the weights and model.onnx.")
    ],
    epochs: Annotated[
        int | None, typer.Option("--epochs", help="Scale the recipe's schedule to this many epochs.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the training in DIR with its original options.")
    ] = False,
    weights_path: Annotated[
        Path | None,
        typer.Option("--weights", metavar="FILE|DIR", help="Fine-tune these weights with a new classifier head."),
    ] = None,
    seed: Annotated[int | None, typer.Option("--seed", help="Random seed.  [default: 0]")] = None,
    batch_size: Annotated[int | None, typer.Option("--batch", help="Images per step.  [default: 128]")] = None,
    learning_rate: Annotated[
        float | None, typer.Option("--rate", help="Peak learning rate.  [default: the recipe's]")
    ] = None,
    flip: Annotated[
        bool | None, typer.Option("--flip/--no-flip", help="Random horizontal flips.  [default: CIFAR only]")
    ] = None,
    float32: Annotated[bool, typer.Option("--float32", help="Never train in bfloat16.")] = False,
) -> None:
    """Train a model with its paper's recipe. Repeat the command to resume after an interruption."""
    from exporters import training
    from harness.cases.evaluation import load_dataset
    from harness.cli.console import ConsoleProgress

    request = training.TrainingRequest(
        model,
        output_directory,
        training.TrainingOptions(epochs, seed, weights_path, batch_size, learning_rate, flip, float32 or None),
        resume=resume,
    )
    training.validate_request(request)
    with ConsoleProgress() as progress:
        try:
            result = training.train_model(
                request, load_dataset(data_path, progress), partial(report_training_event, progress)
            )
        except KeyboardInterrupt:
            progress.log_message("interrupted; repeat the command to resume from the last completed epoch")
            raise
    print(
        f"{result.plan.model}: {result.accuracy:.2f}% top-1 on {result.image_count:,} {result.split} images, "
        f"after {len(result.history)} epoch(s) in {format_duration(result.seconds)}; saved in {output_directory}"
    )


def report_training_event(progress: "ProgressReporter", event: "TrainingEvent") -> None:
    from exporters.training import EpochResult, TrainingProgress

    if isinstance(event, TrainingProgress):
        position = f"epoch {event.epoch} of {event.epoch_count}, step {event.step} of {event.step_count}"
        progress.update_status("progress", f"{position}, about {format_duration(event.remaining_seconds)} left")
    elif isinstance(event, EpochResult):
        progress.log_message(
            f"epoch {event.number}: loss {event.loss:.3f}, accuracy {event.accuracy:.2f}%, {event.seconds:.1f} s"
        )
    else:
        progress.log_message(event.message)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
