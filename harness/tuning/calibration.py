"""Splits the user's samples into a set that calibrates int8 and a set that measures its error."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from devices.agent import images
from devices.agent.messages import OutputDeviation
from devices.errors import WorkerError
from exporters import datasets
from exporters.model import HashedFile, Model
from harness.cases import evaluation
from harness.context import ProgressReporter
from harness.errors import UsageError
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import JobFactory, ProbedJob

MAX_CALIBRATION_COUNT, MAX_HOLDOUT_COUNT = 512, 1024
MAX_SET_BYTES = 200_000_000
MAX_COMPARISON_BATCH = 8  # both models are in memory during the comparison


@dataclass(frozen=True)
class CalibrationSamples:
    calibration_path: Path  # .npy files
    holdout_path: Path
    holdout_count: int


def draw_samples(data: Path, model: Model, output_directory: Path, progress: ProgressReporter) -> CalibrationSamples:
    """Write two disjoint, seeded random subsets of `data`, which is a .npy file or a set of images."""
    is_array = data.suffix.lower() == ".npy"
    samples = _load_array(data, model) if is_array else _sample_images(data, model, progress)
    if len(samples) < 2:
        raise UsageError(
            f"{data} has {len(samples)} sample(s); --int8 needs at least 2, and preferably several hundred"
        )
    indices = np.random.default_rng(0).permutation(len(samples))
    max_count = max(1, MAX_SET_BYTES // (4 * samples[0].size))
    calibration_count = min(MAX_CALIBRATION_COUNT, max_count, len(samples) // 2)
    subsets = indices[:calibration_count], indices[calibration_count:][: min(MAX_HOLDOUT_COUNT, max_count)]
    paths = output_directory / "calibration.npy", output_directory / "holdout.npy"
    for path, subset in zip(paths, subsets, strict=True):
        selected = samples[np.sort(subset)]
        if not np.isfinite(selected).all():
            raise UsageError(f"{data} contains NaN or infinite values; remove those samples")
        np.save(path, selected if is_array else images.convert_to_input(selected))
    return CalibrationSamples(*paths, len(subsets[1]))


def measure_deviation(
    lease: DeviceLease, factory: JobFactory, plain_job: ProbedJob, int8_job: ProbedJob, samples: CalibrationSamples
) -> OutputDeviation:
    """Compare the outputs of `int8_job` with those of `plain_job` on the held-out samples, on the device."""
    model = int8_job.case.model
    samples_path = factory.upload_file("samples", "samples.npy", HashedFile.from_path(samples.holdout_path))
    batch_size = min(model.batch, MAX_COMPARISON_BATCH) if model.resizable else model.batch
    timeout_seconds = sum(job.get_timeout(samples.holdout_count / batch_size + 1) for job in (plain_job, int8_job))
    with lease.session.start_worker(int8_job.runtime.location) as worker:
        worker.load_model(int8_job.resize_batch(batch_size), 0, int8_job.base_timeout_seconds)
        deviation = worker.compare_outputs(samples_path, plain_job.model_spec, timeout_seconds)
    if not math.isfinite(deviation.output_error or 0.0):
        raise WorkerError("the int8 model's outputs are not finite; check that --data holds what the model expects")
    return deviation


def _load_array(path: Path, model: Model) -> np.ndarray:
    tensor = model.inputs[0]
    try:
        array: np.ndarray = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is not a plain NumPy array; write it with numpy.save") from error
    if tensor.batch_axis != 0 or array.shape[1:] != tensor.shape[1:] or array.dtype.kind != np.dtype(tensor.dtype).kind:
        expected_shape = "x".join(map(str, ("N", *tensor.shape[1:])))
        raise UsageError(
            f"{path} is {array.dtype} {array.shape}, but {tensor.name} takes {tensor.dtype} {expected_shape}"
        )
    return array


def _sample_images(data: Path, model: Model, progress: ProgressReporter) -> np.ndarray:
    """Reservoir-sample the training images, so that a large data set is read once and few images are decoded."""
    size = evaluation.get_image_size(model)
    if size is None:
        raise UsageError(f"{model.name} does not take Nx3xHxW images; set --data to a .npy file of its first input")
    if model.metadata.trained is None:
        progress.log_message(
            f"images are fed as RGB from 0 to 1; if {model.name} expects otherwise, set --data to a .npy file"
        )
    generator, capacity, reservoir = np.random.default_rng(0), MAX_CALIBRATION_COUNT + MAX_HOLDOUT_COUNT, {}
    for image_index, (name, _, content) in enumerate(datasets.walk_images(data, "training")):
        index = image_index if image_index < capacity else int(generator.integers(image_index + 1))
        if index < capacity:
            try:
                reservoir[index] = images.decode_image(content, size)
            except ValueError as error:
                raise UsageError(f"cannot read {name} in {data}: {error}; remove or replace it") from error
    return np.array(list(reservoir.values()))
