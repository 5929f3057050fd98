"""The directory that `bench tune` writes.

model.onnx, settings.json and run.py are all that a deployment needs. tuning.json and plain/ let `bench run` create
inputs, check outputs and show the original model's FLOPs. run.py is part of the directory's hash, but
edge-bench never executes it.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

import devices.agent
from exporters.model import HashedFile, Model, ModelRequest
from exporters.sources import expand_user, is_zoo_name
from harness.cases.case import TunedModel
from harness.cases.snapshot import RelativePath, Snapshot, copy_file
from harness.errors import UsageError
from reports.errors import ResultsError
from reports.results.tuning import TuningResult
from reports.results.versioned_file import load_versioned_file

MANIFEST_FILENAME = "tuning.json"
GRAPH_FILENAME = "model.onnx"
SETTINGS_FILENAME = "settings.json"
RUNNER_FILENAME = "run.py"
PLAIN_DIRECTORY_NAME = "plain"
MAX_TILE_SIZE = 65536  # images; the largest --batch


class TuningManifest(BaseModel):
    format: Literal["edge-bench-tuning"] = "edge-bench-tuning"
    version: Literal[1] = 1
    plain: Snapshot
    weights: list[RelativePath] = []  # external weights beside model.onnx
    result: TuningResult


def resolve_request(request: ModelRequest) -> tuple[ModelRequest, TunedModel | None]:
    """Return the plain model's request and the tuning if `request` names a tuned directory, else (request, None)."""
    directory = expand_user(request.source)
    if is_zoo_name(request.source) or not (directory / MANIFEST_FILENAME).is_file():
        return request, None
    manifest = _load_manifest(directory)
    try:
        settings = _read_settings(directory / SETTINGS_FILENAME)
        files = {
            name: HashedFile.from_path(directory / name)
            for name in (GRAPH_FILENAME, RUNNER_FILENAME, SETTINGS_FILENAME, *manifest.weights)
        }
        result = manifest.result
        tuning = TunedModel(files, GRAPH_FILENAME, settings, variant=result.variant, machine_id=result.machine_id)
        if result.variant == "int8":
            tuning = dataclasses.replace(tuning, output_error=result.output_error, top1_agreement=result.top1_agreement)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{directory} is damaged or from a newer edge-bench ({error}); run `bench tune` again"
        ) from error
    plain_request = manifest.plain.to_request(directory, request.name or result.model)
    shapes, values = plain_request.shapes | request.shapes, plain_request.values | request.values
    batch = request.batch or plain_request.batch
    return dataclasses.replace(plain_request, batch=batch, shapes=shapes, values=values), tuning


def list_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that `bench tune` wrote. Raises UsageError if the manifest is invalid."""
    manifest = _load_manifest(directory)
    return {
        MANIFEST_FILENAME,
        GRAPH_FILENAME,
        SETTINGS_FILENAME,
        RUNNER_FILENAME,
        *manifest.weights,
        *manifest.plain.list_files(directory),
    }


def _load_manifest(directory: Path) -> TuningManifest:
    try:
        return load_versioned_file(directory / MANIFEST_FILENAME, TuningManifest, "tuning manifest", "bench tune")
    except ResultsError as error:
        raise UsageError(str(error)) from error


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the runner settings in `path`. Raises ValueError for an unknown key or an invalid value."""
    from devices.agent.runner import Settings  # imports onnxruntime, which is slow

    text = path.read_text(encoding="utf-8-sig")
    try:
        settings = TypeAdapter(Settings).validate_json(text, strict=True)
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(": ".join([path.name, *map(str, detail["loc"]), detail["msg"]])) from error
    values = json.loads(text)
    if unknown_keys := values.keys() - {field.name for field in dataclasses.fields(Settings)}:
        raise ValueError(f"{path.name}: unknown key {min(unknown_keys)!r}")
    if max(settings.tile, settings.multiple) > MAX_TILE_SIZE:
        raise ValueError(f"{path.name}: tile and multiple must be at most {MAX_TILE_SIZE}")
    if any(axis < 0 for axis in (*settings.input_axes.values(), *settings.output_axes.values())):
        raise ValueError(f"{path.name}: input_axes and output_axes must not be negative")
    return {"streams": 1, **values}


def write_deployment_files(directory: Path, tuning: TunedModel) -> TunedModel:
    """Write the deployment files to `directory`, and return `tuning` with its paths in that directory."""
    weights = [name for name in tuning.files if name != tuning.entry]
    for name, file in tuning.files.items():
        copy_file(file, directory / (GRAPH_FILENAME if name == tuning.entry else name))
    shutil.copyfile(Path(devices.agent.__file__).with_name("runner.py"), directory / RUNNER_FILENAME)
    (directory / SETTINGS_FILENAME).write_text(json.dumps(tuning.settings, indent=2) + "\n")
    files = {
        name: HashedFile.from_path(directory / name)
        for name in (GRAPH_FILENAME, RUNNER_FILENAME, SETTINGS_FILENAME, *weights)
    }
    return dataclasses.replace(tuning, files=files, entry=GRAPH_FILENAME)


def write_manifest(directory: Path, plain_model: Model, result: TuningResult) -> None:
    """Add the plain model and tuning.json to a directory that `write_deployment_files` has filled."""
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    weights = [name for name in names if name not in (GRAPH_FILENAME, RUNNER_FILENAME, SETTINGS_FILENAME)]
    manifest = TuningManifest(
        plain=Snapshot.from_model(plain_model, directory, PLAIN_DIRECTORY_NAME), weights=weights, result=result
    )
    (directory / MANIFEST_FILENAME).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
