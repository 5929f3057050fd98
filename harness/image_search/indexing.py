"""`bench index`: builds a search index on the controller."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from devices.agent import image_index, images, runner
from exporters.batching import agreement
from exporters.model import Model
from exporters.variants.features import add_feature_output
from harness.context import ProgressReporter
from harness.errors import UsageError
from harness.image_search.classifier import ImageFile, reduce_image, require_image_size

BATCH_SIZE = 128


def build_index(
    model: Model, source: str, image_files: Iterable[ImageFile], output_path: Path, progress: ProgressReporter
) -> int:
    """Index `image_files` and return their number. `source` is stored, so that a search can find the model."""
    size = require_image_size(model)
    session = runner.open_session(add_feature_output(model).path, runner.Settings(threads=os.cpu_count() or 1))
    (tensor,) = model.inputs
    batch_size = BATCH_SIZE if model.resizable and _supports_batching(model, size) else 1

    def run_model(pixels: np.ndarray) -> list[np.ndarray]:
        return list(session.run(None, {tensor.name: images.convert_to_input(pixels).astype(tensor.dtype)}))

    def iter_entries() -> Iterator[image_index.IndexEntry]:
        # Photographs are large, so each is reduced before the next is read.
        reduced = ((name, label, *reduce_image(name, content, size)) for name, label, content in image_files)
        indexed_count = 0
        while batch := list(itertools.islice(reduced, batch_size)):
            progress.update_status("index", f"{indexed_count:,} images")
            outputs = run_model(np.stack([pixels for *_, pixels in batch]))
            for (name, label, thumbnail, _), scores, feature in zip(batch, outputs[0], outputs[-1], strict=False):
                yield image_index.IndexEntry(name, int(scores.argmax()), feature, thumbnail, label)
            indexed_count += len(batch)

    class_count = run_model(np.zeros((1, 3, *size), np.uint8))[0][0].size
    classes = model.metadata.classes or [str(index) for index in range(class_count)]
    output_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return image_index.build_index(
            output_path, iter_entries(), model.sha256, classes, replace=True, model_source=source
        )
    except ValueError as error:
        raise UsageError(str(error)) from error


def _supports_batching(model: Model, size: tuple[int, int]) -> bool:
    """Return True if a batch gives each image the outputs that it gets alone. A declared dynamic batch is no proof."""
    from exporters.graph import graphs

    session, (tensor,) = graphs.create_session(add_feature_output(model).path), model.inputs
    generator = np.random.default_rng(0)
    pixels = np.stack([generator.integers(0, limit, (3, *size), np.uint8) for limit in (256, 128, 64)])
    batch = images.convert_to_input(pixels).astype(tensor.dtype)
    separate_outputs = [
        agreement.convert_to_arrays(session.run(None, {tensor.name: image[np.newaxis]})) for image in batch
    ]
    try:
        batch_outputs = session.run(None, {tensor.name: batch})
    except graphs.RUNTIME_ERRORS:
        return False
    has_row_per_image = len(batch_outputs[0]) == len(batch_outputs[-1]) == len(pixels)
    return has_row_per_image and agreement.is_concatenation_of_parts(
        separate_outputs, agreement.convert_to_arrays(batch_outputs), model.inexact
    )
