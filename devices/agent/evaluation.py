"""Runs a loaded model on the user's samples, to measure its accuracy or its deviation from another model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import images
from .backends import Feeds, LoadedModel, RunFunction
from .messages import OutputDeviation, Preprocessing
from .output_error import ErrorAccumulator

if TYPE_CHECKING:  # the NumPy of 32-bit bullseye lacks numpy.typing
    from numpy.typing import NDArray


def count_correct(
    model: LoadedModel, samples_path: str, start: int, labels: Sequence[int], preprocessing: Preprocessing | None
) -> int:
    """Classify `len(labels)` samples of a .npy file from index `start`, and return how many match their label."""
    samples = np.load(samples_path, mmap_mode="r")[start : start + len(labels)]
    predictions = []
    for feeds, count in _iter_batches(model.feeds, samples, preprocessing):
        scores = model.run(feeds)[0][:count]
        if preprocessing and np.size(scores) != count * preprocessing.class_count:
            raise ValueError(
                f"the classifier has {preprocessing.class_count} `labels`, but the model's first output has "
                f"{np.size(scores) // count} values per image; list every class, including a background class, "
                "and no header"
            )
        predictions.append(_predict_classes(scores))
    return int(np.count_nonzero(np.concatenate(predictions) == np.array(labels)))


def preprocess_images(batch: NDArray[np.uint8], spec: Preprocessing, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `batch` as model input. For an integer `dtype`, the values are rounded and saturated."""
    pixels = (batch[:, ::-1] if spec.is_bgr else batch).transpose(0, 2, 3, 1).astype(np.float32)
    pixels *= spec.pixel_range / 255
    pixels -= np.array(spec.mean, np.float32)
    pixels /= np.array(spec.std, np.float32)
    if dtype.kind in "iu":
        pixels = np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return pixels if spec.is_channels_last else pixels.transpose(0, 3, 1, 2)


def compare_outputs(model: LoadedModel, run_reference: RunFunction, samples_path: str) -> OutputDeviation:
    """Compare `model` with the reference on all samples of a .npy file."""
    samples = np.load(samples_path, mmap_mode="r")
    batch_size = len(next(iter(model.feeds.values())))
    accumulator = ErrorAccumulator()
    matches: list[bool] = []
    for feeds, count in _iter_batches(model.feeds, samples):
        actual, expected = model.run(feeds), run_reference(feeds)
        accumulator.add_batch(actual, expected)
        if _is_score_batch(actual[0], batch_size) and _is_score_batch(expected[0], batch_size):
            matches.extend((_predict_classes(actual[0]) == _predict_classes(expected[0]))[:count])
    top1_agreement = 100 * float(np.mean(matches)) if len(matches) == len(samples) else None
    return OutputDeviation(accumulator.compute_error(), top1_agreement)


def _iter_batches(
    feeds: Feeds, samples: NDArray[Any], preprocessing: Preprocessing | None = None
) -> Iterator[tuple[Feeds, int]]:
    """Yield feeds with `samples` as the first input, and their sample count. The last batch repeats its last sample."""
    name, template = next(iter(feeds.items()))
    for start in range(0, len(samples), len(template)):
        chunk = samples[start : start + len(template)]
        batch = chunk.take(np.arange(len(template)), axis=0, mode="clip")
        if preprocessing:
            batch = preprocess_images(batch, preprocessing, template.dtype)
        elif batch.dtype == np.uint8 and template.dtype.kind == "f":
            batch = images.convert_to_input(batch)
        yield {**feeds, name: np.ascontiguousarray(batch, template.dtype)}, len(chunk)


def _predict_classes(scores: NDArray[Any]) -> NDArray[np.intp]:
    return np.asarray(scores.reshape(len(scores), -1).argmax(axis=1))


def _is_score_batch(output: Any, batch_size: int) -> bool:
    """Return True if `output` holds one vector of class scores per sample."""
    if not isinstance(output, np.ndarray) or output.shape[:1] != (batch_size,):
        return False
    return bool(output[0].size == max(output[0].shape, default=1) > 1)
