"""The classifier and the images that indexing and querying share."""

import dataclasses
from pathlib import Path

import numpy as np

from devices.agent import image_index, images
from devices.runtimes.catalog import RuntimeSpec
from exporters.errors import UnnamedInputError
from exporters.graph import parameter_record
from exporters.model import Model, ModelRequest
from harness.cases import evaluation, selection, tuned_directory
from harness.cases.case import Case
from harness.context import Context
from harness.errors import UsageError

ImageFile = tuple[str, str | None, bytes]  # the name, the true class, and the file's content


def build_classifier(request: ModelRequest, context: Context, threads: int | None, runtime: RuntimeSpec) -> Case:
    """The batch size is always 1, so that a file with a fixed batch has the same hash in both commands."""
    # Real images replace these values, so a model whose time depends on its input needs no --input here.
    request = dataclasses.replace(request, values={"": "0..1"})
    try:
        case = selection.build_case(request, context, 1, threads, runtime)
    except UnnamedInputError as error:
        raise _create_input_error(request.name or request.source) from error
    if case.tuning:
        plain_path = Path(request.source, tuned_directory.PLAIN_DIRECTORY_NAME)
        raise UsageError(f"a tuned graph may lack the feature vector; use the plain model, in {plain_path}")
    if record := parameter_record.read_record(case.model.path):  # an index identifies the graph and its weights only
        return dataclasses.replace(case, model=dataclasses.replace(case.model, sha256=record.model_sha256))
    return case


def require_image_size(model: Model) -> tuple[int, int]:
    size = evaluation.get_image_size(model)
    if size is None:
        raise _create_input_error(model.name)
    return size


def _create_input_error(model_name: str) -> UsageError:
    return UsageError(f"{model_name} does not take one Nx3xHxW input; use an image classifier such as gapcnn")


def reduce_image(name: str, content: bytes, size: tuple[int, int]) -> tuple[bytes, np.ndarray]:
    """Return the image's thumbnail, and its pixels at `size`."""
    try:
        return images.create_thumbnail(content), images.decode_image(content, size)
    except ValueError as error:
        raise UsageError(f"cannot read {name}: {error}; remove or replace it") from error


def read_model_source(index_path: Path, model_sha256: str | None = None) -> str:
    """Return the source of the model that built the index. Raises UsageError if its hash is not `model_sha256`."""
    try:
        return image_index.read_model_source(index_path, model_sha256)
    except ValueError as error:
        raise UsageError(str(error)) from error
