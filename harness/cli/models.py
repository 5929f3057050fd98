"""`bench models` and `bench export`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from exporters.errors import ExportError
from harness.cli import options
from harness.cli.output import check_output_path, iterate_input_paths
from harness.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from devices.runtimes.catalog import RuntimeSpec
    from exporters.model import Model, ModelRequest
    from reports.rendering.tables import Table

ExportPath = Annotated[
    Path, typer.Option("--out", metavar="FILE", help="An .onnx file, or a .param or .tflite file for that runtime.")
]

_FIDELITY_DESCRIPTIONS = {
    "matches": "the count agrees with the paper's",
    "close": "within 6% of the paper's count",
    "assumed": "the paper does not fix the layers",
}


def list_models(
    names: options.Models = None,
    suite: options.Suite = None,
    output_format: options.TableOrJson = options.TableFormat.TABLE,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights_path: options.Weights = None,
) -> None:
    """List the MAC, FLOP and parameter counts of the specified models, or of the whole zoo."""
    from harness.cli.console import print_message, print_table

    requests = [
        entry.request
        for entry in options.load_entries(
            names, suite or (None if names else "all"), shapes, input_values, weights_path
        )
    ]
    results = _prepare_models(requests)
    prepared_models = [result for result in results if not isinstance(result, ExportError)]
    if output_format is options.TableFormat.JSON:
        print(json.dumps([_create_json_row(model) for model in prepared_models], indent=2))
    elif prepared_models:
        print_table(_build_model_table(prepared_models))
    for request, result in zip(requests, results, strict=True):
        if isinstance(result, ExportError):
            print_message(f"error: {request.name or request.source}: {result}")
    if len(prepared_models) < len(results):
        raise typer.Exit(ExitCode.FAILED)


def export_model(
    model: options.SingleModel,
    output_path: ExportPath,
    suite: options.Suite = None,
    batch: options.Batch = None,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights_path: options.Weights = None,
    runtime: Annotated[
        str | None, typer.Option("--runtime", metavar="NAME", help="onnxruntime (the default), ncnn or litert.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Export a model to the files that `bench run` measures."""
    from harness.cases.tuned_directory import resolve_request
    from harness.cli.console import print_message
    from reports.results.atomic_file import write_atomically

    runtime_spec = options.parse_single_runtime(runtime)
    description = runtime_spec.description
    if not description.file_suffixes:
        raise UsageError(f"--runtime: {description.name} has no file format to export; use onnxruntime, ncnn or litert")
    if output_path.suffix.lower() != description.file_suffixes[0]:
        raise UsageError(f"--out takes a file name that ends in {description.file_suffixes[0]}, not {output_path}")
    request = options.load_request(model, suite, shapes, input_values, weights_path)
    check_output_path(
        output_path, force, [*iterate_input_paths(request, suite), *iterate_input_paths(resolve_request(request)[0])]
    )
    batch_size = options.parse_count(batch, "--batch") or request.batch
    if description.converter:
        return _export_converted_model(request, runtime_spec, batch_size, output_path, force)
    (prepared_model,) = _prepare_models([dataclasses.replace(request, batch=batch_size)])
    if isinstance(prepared_model, ExportError):
        raise ExportError(f"{request.name or model}: {prepared_model}")
    if prepared_model.native_format:
        raise UsageError(f"{model} is not an ONNX model, so it cannot be exported; export its source instead")
    for path, source in _get_export_files(prepared_model, output_path).items():
        write_atomically(path, source.read_bytes())
    print_message(
        f"wrote {output_path}" + (", with untrained weights" if prepared_model.metadata.trained is False else "")
    )
    if resolve_request(request)[1]:
        print_message(f"this is the model before tuning; to deploy the tuned one, copy the directory {request.source}")


def _export_converted_model(
    request: "ModelRequest", runtime: "RuntimeSpec", batch_size: int | None, output_path: Path, force: bool
) -> None:
    """Write the converted files, after checking their outputs on this machine."""
    from harness.cases import selection
    from harness.cli.console import print_message
    from harness.measurement.reference import verify_on_controller
    from reports.results.atomic_file import write_atomically

    with options.open_context() as context:
        case = selection.build_case(request, context, batch_size, None, runtime)
        runnable = verify_on_controller(case, context).runnable
    paths = {name: output_path.with_suffix(Path(name).suffix) for name in runnable.files} | {
        runnable.entry: output_path
    }
    for path in paths.values():
        check_output_path(path, force, iterate_input_paths(request, None))
    for name, path in paths.items():
        write_atomically(path, runnable.files[name].path.read_bytes())
    layouts = [f"{tensor.name} (channels last)" if tensor.axes else tensor.name for tensor in runnable.interface.inputs]
    batch_text = "one image" if runnable.interface.per_image else f"a batch of {case.model.batch}"
    print_message(f"wrote {' and '.join(map(str, paths.values()))}; it takes {batch_text} as {', '.join(layouts)}")


def _prepare_models(requests: Sequence["ModelRequest"]) -> list["Model | ExportError"]:
    from devices.agent import images
    from exporters.prepare import prepare_models
    from harness.cases.tuned_directory import resolve_request
    from harness.cli.console import ConsoleProgress

    requests = [resolve_request(request)[0] for request in requests]
    with ConsoleProgress() as progress:
        return prepare_models(
            requests, lambda text: progress.update_status("models", text), images.decode_image, is_timed=False
        )


def _get_export_files(model: "Model", output_path: Path) -> dict[Path, Path]:
    """Return source paths by destination: the external weights missing beside `output_path`, then the graph."""
    from exporters.cache import hash_file
    from exporters.graph import onnx_file

    non_weight_keys = {model.entry, *(model_input.file for model_input in model.inputs)}
    files = {}
    for key, file in model.files.items():
        path = output_path.parent / key
        if key not in non_weight_keys and not (path.is_file() and hash_file(path) == file.sha256):
            # --force covers only the weights of the model that it replaces.
            if path.exists() and not (
                output_path.exists() and key in onnx_file.read_onnx_file(output_path, str(output_path)).files
            ):
                raise UsageError(
                    f"the external weights would overwrite {path}; set --out to a file in another directory"
                )
            files[path] = file.path
    return files | {output_path: model.path}


def _create_json_row(model: "Model") -> dict[str, object]:
    return {"model": model.name, **dataclasses.asdict(model.counts), **dataclasses.asdict(model.metadata)}


def _build_model_table(prepared_models: Sequence["Model"]) -> "Table":
    from reports.rendering.tables import Column, Table

    columns = [
        Column("Model"),
        Column("Data set"),
        *(Column(title, numeric=True) for title in ("MACs", "FLOPs", "Parameters")),
    ]
    rows = [
        [
            model.name,
            model.metadata.dataset or "-",
            *("unknown" if count is None else f"{count:,}" for count in dataclasses.astuple(model.counts)),
            model.metadata.fidelity or "-",
        ]
        for model in prepared_models
    ]
    fidelities = {model.metadata.fidelity for model in prepared_models}
    notes = [
        "FLOPs: MACs + 2 per BatchNormalization element + 1 per activation element + 1 per input of a windowed pool."
    ]
    notes += [
        f"{fidelity}: {description}."
        for fidelity, description in _FIDELITY_DESCRIPTIONS.items()
        if fidelity in fidelities
    ]
    if any(model.name == "iotnet-3-4-k0.7" for model in prepared_models):
        notes.append("iotnet-3-4-k0.7 keeps K as printed; the paper's 9.9M FLOPs would need K = 0.72.")
    return Table("Counts per image, from each model's graph", [*columns, Column("Fidelity")], rows, notes)
