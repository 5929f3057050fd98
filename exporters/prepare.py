"""Convert model requests to prepared models, without importing torch, onnx or onnxruntime in this process."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporters import child_process, metadata, sources
from exporters.batching.resolution import resolve_batch
from exporters.errors import ExportError, ModelError, UnnamedInputError
from exporters.graph import onnx_file, parameter_record
from exporters.graph.onnx_file import MODEL_FILENAME, OnnxFile
from exporters.graph.signature import InputSignature
from exporters.inputs import sizing
from exporters.inputs.image_files import ImageDecoder, convert_images
from exporters.model import HashedFile, Model, ModelInput, ModelMetadata, ModelRequest
from exporters.native import files as native_files
from exporters.pytorch import zoo_cache
from exporters.pytorch.caching.store import ensure_export
from exporters.spelling import find_closest_match
from exporters.zoo import catalog
from exporters.zoo.catalog import ZooSpec

StatusCallback = Callable[[str], None]

_MAX_PROCESS_COUNT = 4
_FILES_PER_PROCESS = 3  # starting a process takes longer than preparing a small file
_MAX_CONCURRENT_FILE_BYTES = 100_000_000
_ZOO_INPUTS = (InputSignature(catalog.INPUT_NAME, "float32", ("batch", *catalog.IMAGE_SHAPE)),)


@dataclass
class _PendingModel:
    """A request and the intermediate results of its preparation."""

    request: ModelRequest
    source: sources.Source
    name: str
    is_timed: bool
    signatures: Sequence[InputSignature] | None = None  # None until the user's function has run
    file: OnnxFile | None = None
    examples: dict[str, str] = field(default_factory=dict)  # example input files that the user's function returned
    error: ExportError | None = None

    @property
    def untrained_spec(self) -> ZooSpec | None:
        return self.source if isinstance(self.source, ZooSpec) and not self.request.weights else None

    def plan_inputs(self) -> sizing.InputPlan:
        assert self.signatures is not None
        user_values = self.request.values
        examples = {} if "" in user_values and len(self.signatures) == 1 else self.examples
        signatures = (
            self.signatures
            if self.is_timed
            else [replace(signature, controls_timing=False) for signature in self.signatures]
        )
        with _prefix_errors(self.name):
            return sizing.plan_inputs(replace(self.request, values=examples | user_values), signatures)


@child_process.reuse_processes()
def validate_requests(requests: Sequence[ModelRequest]) -> None:
    """Raise ModelError for any invalid request that is detectable without exporting or running a model."""
    _resolve_requests(requests, is_timed=True)


@child_process.reuse_processes()
def prepare_models(
    requests: Sequence[ModelRequest],
    update_status: StatusCallback,
    decode_image: ImageDecoder | None = None,
    is_timed: bool = True,
) -> list[Model | ExportError]:
    """Return a Model or an ExportError for each of `requests`, in order.

    `decode_image` is required if an input is an image file. With `is_timed` false the models are only counted or
    exported, so input values that affect only the time are not required.
    """
    is_native = [native_files.find_native_file(request) is not None for request in requests]
    if any(is_native):
        others = [request for request, flag in zip(requests, is_native, strict=True) if not flag]
        other_models = iter(prepare_models(others, update_status, decode_image, is_timed))
        return [
            native_files.prepare_native_model(request, update_status, decode_image) if flag else next(other_models)
            for request, flag in zip(requests, is_native, strict=True)
        ]
    pending_models = _resolve_requests(requests, is_timed)
    for pending in pending_models:
        if pending.file is None and not pending.untrained_spec:
            _export_source(pending, update_status)
    _check_input_names(pending_models)
    zoo_exports = zoo_cache.get_zoo_exports(
        (pending.untrained_spec for pending in pending_models if pending.untrained_spec), update_status
    )

    def build_model(pending: _PendingModel) -> Model | ExportError:
        if pending.error:
            return pending.error
        plan = pending.plan_inputs()
        with _prefix_errors(pending.name):
            plan = convert_images(plan, decode_image)
        if pending.untrained_spec:
            return _build_zoo_model(pending, plan, zoo_exports)
        return _build_file_model(pending, plan, update_status)

    paths = [file.path for pending in pending_models if pending.file for file in pending.file.files.values()]
    return child_process.map_concurrently(build_model, pending_models, _choose_process_count(paths))


def _choose_process_count(paths: Sequence[Path]) -> int:
    """Return 1 if any of `paths` is large, since each process holds several copies of its model's weights."""
    is_large = any(path.stat().st_size > _MAX_CONCURRENT_FILE_BYTES for path in paths)
    return 1 if is_large else min(_MAX_PROCESS_COUNT, os.cpu_count() or 1, 1 + len(paths) // _FILES_PER_PROCESS)


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any ModelError with the model's `name`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


def _resolve_requests(requests: Sequence[ModelRequest], is_timed: bool) -> list[_PendingModel]:
    model_sources = [sources.locate_source(request.source) for request in requests]
    pending_models = [
        _PendingModel(request, source, request.name or sources.get_default_name(source), is_timed)
        for request, source in zip(requests, model_sources, strict=True)
    ]
    _assign_weights(pending_models)
    for pending in pending_models:
        if pending.request.batch is not None and pending.request.batch < 1:
            raise ModelError(f"{pending.name}: the batch size must be 1 or more, not {pending.request.batch}")
        with _prefix_errors(pending.name):
            sizing.check_batch_limit(pending.request.batch or 1)
            if isinstance(pending.source, sources.ModuleSource | sources.ProgramSource):
                _check_function_shapes(pending.request)
        if isinstance(pending.source, ZooSpec):
            pending.signatures = _ZOO_INPUTS
    paths = [
        (pending, pending.source / MODEL_FILENAME if pending.source.is_dir() else pending.source)
        for pending in pending_models
        if isinstance(pending.source, Path)
    ]
    unique_paths = list(dict.fromkeys(path for _, path in paths))
    files = child_process.map_concurrently(
        lambda path: onnx_file.read_onnx_file(path, str(path)), unique_paths, _choose_process_count(unique_paths)
    )
    for pending, path in paths:
        pending.file = files[unique_paths.index(path)]
        pending.signatures = pending.file.signature.inputs
    _check_input_names(pending_models)
    for pending in pending_models:
        if pending.signatures is not None:
            pending.plan_inputs()
    return pending_models


def _check_function_shapes(request: ModelRequest) -> None:
    """Reject an oversized --shape before the export. The dtype is not known yet, so assume one byte per element."""
    for name, shape in request.shapes.items():
        sizing.check_input_limits([ModelInput(name or "input", "uint8", shape, 0 if len(shape) > 1 else None)])


def _assign_weights(pending_models: Sequence[_PendingModel]) -> None:
    """Apply --weights, which is shared by all models of a command, to the functions if any, else to the zoo models."""
    for path in dict.fromkeys(pending.request.weights for pending in pending_models if pending.request.weights):
        onnx_file.reject_lfs_pointer(sources.require_file(sources.split_weights_path(path)[0]), str(path))
        group = [pending for pending in pending_models if pending.request.weights == path]
        has_module = any(isinstance(pending.source, sources.ModuleSource) for pending in group)
        if not has_module and not any(isinstance(pending.source, ZooSpec) for pending in group):
            kind = "a .pt2 or TorchScript" if isinstance(group[0].source, sources.ProgramSource) else "an ONNX"
            raise ModelError(f"{group[0].name}: {kind} file contains its weights; omit --weights {path}")
        target_type = sources.ModuleSource if has_module else ZooSpec
        for pending in group:
            if not isinstance(pending.source, target_type):
                pending.request = replace(pending.request, weights=None)


def _check_input_names(pending_models: Sequence[_PendingModel]) -> None:
    """Raise ModelError if no model has the input that --shape or --input names. All models share these options."""
    models_by_option: dict[tuple[str, str, object], list[_PendingModel]] = {}
    for pending in pending_models:
        for flag, options in (("--shape", pending.request.shapes), ("--input", pending.request.values)):
            for name, value in options.items():
                models_by_option.setdefault((flag, name, value), []).append(pending)
    for (flag, name, _), group in models_by_option.items():
        if any(pending.signatures is None or (not name and len(pending.signatures) == 1) for pending in group):
            continue
        names = list(dict.fromkeys(signature.name for pending in group for signature in pending.signatures or ()))
        subject = f"{group[0].name} has no" if len(group) == 1 else "no model has an"
        if not name:
            raise UnnamedInputError(
                f"{group[0].name}: {flag} needs an input name; use {flag} INPUT=... with one of {names}"
            )
        if name not in names:
            hint = f"; did you mean {find_closest_match(name, names)!r}?" if names else ""
            raise ModelError(f"{flag}: {subject} input {name!r}{hint}")


def _export_source(pending: _PendingModel, update_status: StatusCallback) -> None:
    """Export a function, a program or a zoo network with weights, and store the file or the error in `pending`."""
    try:
        with _prefix_errors(pending.name):
            entry_directory, examples = ensure_export(
                "exporters.pytorch.user_models:export_source",
                pending.source,
                pending.request,
                lambda: update_status(f"exporting {pending.name}"),
            )
        pending.file = onnx_file.read_onnx_file(entry_directory / MODEL_FILENAME, f"the export of {pending.name}")
    except ExportError as error:
        pending.error = error
        return
    pending.signatures = pending.file.signature.inputs
    pending.examples = {
        name: str(entry_directory / file) for name, file in examples.items() if name not in pending.request.shapes
    }


def _build_zoo_model(
    pending: _PendingModel, plan: sizing.InputPlan, zoo_exports: dict[ZooSpec, zoo_cache.ZooExport | ExportError]
) -> Model | ExportError:
    spec = pending.untrained_spec
    assert spec is not None
    export = zoo_exports[spec]
    if isinstance(export, ExportError):
        return export
    batch = plan.batch or sizing.DEFAULT_BATCH
    files = {
        MODEL_FILENAME: HashedFile(zoo_cache.get_export_directory(spec) / MODEL_FILENAME, export.sha256),
        **plan.files,
    }
    inputs = sizing.resize_batch(plan.inputs, batch)
    return Model(pending.name, export.sha256, MODEL_FILENAME, files, inputs, batch, True, export.counts, spec.metadata)


def _build_file_model(
    pending: _PendingModel, plan: sizing.InputPlan, update_status: StatusCallback
) -> Model | ExportError:
    assert pending.file is not None
    try:
        with _prefix_errors(pending.name):
            file, resolution = resolve_batch(
                pending.file, plan, lambda: update_status(f"checking and counting {pending.name}")
            )
            if pending.is_timed:  # the default batch size is known only now
                sizing.check_input_limits(resolution.inputs)
            model_metadata = _parse_metadata(file.signature.metadata)
    except ExportError as error:
        return error
    record = parameter_record.read_record(pending.file.path)
    counts = replace(resolution.counts, params=record.parameter_count) if record else resolution.counts
    return Model(
        pending.name,
        file.sha256,
        MODEL_FILENAME,
        file.files | plan.files,
        resolution.inputs,
        resolution.batch,
        resolution.resizable,
        counts,
        model_metadata,
        file.signature.inexact,
        file.signature.noise_floors,
    )


def _parse_metadata(properties: dict[str, str]) -> ModelMetadata:
    try:
        model_metadata = catalog.get_zoo_spec(properties.get(metadata.ZOO_KEY, "")).metadata
    except ModelError:
        model_metadata = ModelMetadata()
    dataset = properties.get(metadata.DATASET_KEY, model_metadata.dataset)
    dataset = catalog.DATASETS[dataset][0] if dataset in catalog.DATASETS else dataset
    if dataset != model_metadata.dataset:  # the published figures apply only to the paper's dataset
        model_metadata = replace(model_metadata, dataset=dataset, published=None)
    trained = {"true": True, "false": False}.get(properties.get(metadata.TRAINED_KEY, ""))
    try:
        classes = tuple(map(str, json.loads(properties.get(metadata.CLASSES_KEY, "[]"))))
    except (ValueError, TypeError) as error:
        raise ModelError(f"metadata {metadata.CLASSES_KEY} is not a JSON list; export the model again") from error
    return replace(
        model_metadata, trained=trained, classes=classes or None, trained_on=properties.get(metadata.TRAINED_ON_KEY)
    )
