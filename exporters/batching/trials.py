"""Determine the batch size of a user's file by trial runs, and count its costs. Runs in a child process.

Latency is divided by the batch size, so an axis is a batch axis only if the outputs show independent samples on it.
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from exporters.batching import agreement, dynamic_quantization, rebatching
from exporters.batching.resolution import BatchResolution
from exporters.child_process import to_single_line
from exporters.counting import graph_costs
from exporters.errors import ExportError, ModelError, describe_missing_kernel
from exporters.graph import graphs, shapes
from exporters.graph.onnx_file import MODEL_FILENAME, OnnxFile
from exporters.inputs import trial_inputs, values
from exporters.inputs.sizing import DEFAULT_BATCH, InputPlan, format_shape, resize_batch
from exporters.model import ModelInput

PART_COUNT = 3  # with two parts, a rotation and a reversal of the samples are indistinguishable
MAX_INLINE_BYTES = 200_000_000  # saving inline holds three copies of the weights, so larger ones are external
_WEIGHTS_FILENAME = "rebatched.weights"
_FAILED_NODE_PATTERN = re.compile(r"running (\w+) node\. Name:'(.*?)' Status|Node \((.*?)\) Op \((\w+)\)")


class _TrialRunError(Exception):
    """onnxruntime raised an error during a trial run."""


@dataclass(frozen=True)
class _Trial:
    """An ONNX file with one candidate assignment of batch axes."""

    file: OnnxFile
    plan: InputPlan
    inputs: tuple[ModelInput, ...]
    base_batch: int  # a batch size at which the file is known to run

    @property
    def inexact(self) -> str | None:
        return self.file.signature.inexact

    def create_feed(self, batch: int, first_sample: int = 0) -> shapes.Feed:
        return trial_inputs.create_feeds(
            self.inputs, {key: file.path for key, file in self.plan.files.items()}, batch, first_sample
        )

    def create_part_feeds(self) -> list[shapes.Feed]:
        return [self.create_feed(self.base_batch, part_index * self.base_batch) for part_index in range(PART_COUNT)]

    def create_batch_feed(self) -> shapes.Feed:
        return self.create_feed(PART_COUNT * self.base_batch)

    def run_model(self, feeds: Sequence[shapes.Feed], path: Path | None = None) -> list[agreement.Outputs]:
        """Return the outputs for each of `feeds`, from the original file or from its rebatched copy at `path`."""
        path = path or self.file.path
        try:
            ranges = (
                dynamic_quantization.observe_ranges(self.file.path, self.create_feed(self.base_batch))
                if self.inexact == "quantised"
                else {}
            )
            session = (
                graphs.create_session(dynamic_quantization.load_with_fixed_ranges(path, ranges), path.parent)
                if ranges
                else graphs.create_session(path)
            )
            return [agreement.convert_to_arrays(session.run(None, feed)) for feed in feeds]
        except graphs.RUNTIME_ERRORS as error:
            if message := describe_missing_kernel(error):
                raise ExportError(message) from None
            raise _TrialRunError(error) from None

    def drop_batch_axes(self) -> "_Trial":
        return replace(self, inputs=tuple(replace(spec, batch_axis=None) for spec in self.inputs), base_batch=1)

    def create_resolution(self, batch: int, resizable: bool, rebatched_files: tuple[str, ...] = ()) -> BatchResolution:
        counts = graph_costs.count_graph(
            self.file.path,
            self.create_feed(self.base_batch),
            self.base_batch,
            trial_inputs.get_fixed_inputs(self.inputs),
        )
        return BatchResolution(resize_batch(self.inputs, batch), batch, resizable, rebatched_files, counts)


def resolve_by_trials(file: OnnxFile, plan: InputPlan, output_directory: Path) -> BatchResolution:
    """Return the BatchResolution of `file`. A rebatched graph and its weights are written to `output_directory`."""
    trial = _Trial(file, plan, plan.inputs, plan.static_batch or 1)
    try:
        return (
            _resolve_static_batch(trial, output_directory)
            if plan.static_batch
            else _resolve_dynamic_batch(trial, output_directory)
        )
    except _TrialRunError as error:
        input_shapes = ", ".join(f"{spec.name}={format_shape(spec.shape)}" for spec in plan.inputs)
        raise ExportError(
            f"the model fails with input shapes {input_shapes}; check --shape and --input: {to_single_line(error)}"
        ) from error


def _resolve_static_batch(trial: _Trial, output_directory: Path) -> BatchResolution:
    if trial.base_batch > 1:
        original_outputs, shifted_outputs = trial.run_model(
            [trial.create_feed(trial.base_batch), trial.create_feed(trial.base_batch, 1)]
        )
        if not agreement.is_shifted_by_one(
            original_outputs, shifted_outputs, trial.base_batch, trial.inexact, trial.file.signature.noise_floors
        ):
            trial = trial.drop_batch_axes()
    if trial.plan.batch in (None, trial.base_batch):
        return trial.create_resolution(trial.base_batch, resizable=False)
    return _rebatch_graph(trial, output_directory)


def _resolve_dynamic_batch(trial: _Trial, output_directory: Path) -> BatchResolution:
    plan = trial.plan
    if plan.batch == 1:
        return trial.create_resolution(1, resizable=True)
    try:
        *part_outputs, batch_outputs = trial.run_model([*trial.create_part_feeds(), trial.create_batch_feed()])
    except _TrialRunError:
        if plan.batch is None and not plan.has_explicit_size:  # declared dynamic, but runs only at batch size 1
            trial.run_model([trial.create_feed(1)])
            return trial.create_resolution(1, resizable=False)
    else:
        if agreement.is_concatenation_of_parts(
            part_outputs, batch_outputs, trial.inexact, trial.file.signature.noise_floors
        ):
            return trial.create_resolution(plan.batch or DEFAULT_BATCH, resizable=True)
    if plan.has_batch_option:
        return _rebatch_graph(trial, output_directory)
    if not plan.has_explicit_size:
        spec = next(spec for spec in trial.inputs if spec.batch_axis is not None)
        shape = format_shape(["" if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape)])
        raise ModelError(
            f"axis {spec.batch_axis} of input {spec.name!r} is not a batch axis, so its size is required; "
            f"add {values.format_option('--shape', spec.name, shape)} (replace the placeholders)"
        )
    return _resolve_explicit_shape(trial, output_directory)


def _resolve_explicit_shape(trial: _Trial, output_directory: Path) -> BatchResolution:
    """Resolve a user-sized axis that failed the batch test: it is a length, or a batch that a Reshape makes static."""
    unbatched_trial = trial.drop_batch_axes()
    try:
        unbatched_trial.run_model([unbatched_trial.create_feed(1)])
    except _TrialRunError:
        return (
            _rebatch_graph(trial, output_directory) if trial.plan.batch else trial.create_resolution(1, resizable=False)
        )
    return unbatched_trial.create_resolution(1, resizable=False)


def _rebatch_graph(trial: _Trial, output_directory: Path) -> BatchResolution:
    batch = trial.plan.batch
    assert batch is not None
    for key, weights in trial.file.files.items():
        if key != MODEL_FILENAME:
            (output_directory / key).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(weights.path, output_directory / key)
    inputs = resize_batch(trial.inputs, trial.base_batch)
    failure_reasons = []
    for axes in rebatching.list_batch_layouts(inputs, trial.base_batch, is_dynamic=trial.plan.static_batch is None):
        candidate = replace(
            trial, inputs=tuple(replace(spec, batch_axis=axis) for spec, axis in zip(inputs, axes, strict=True))
        )
        failure_reason = _verify_layout(candidate, output_directory / MODEL_FILENAME)
        if failure_reason is None:
            written_files = tuple(
                key
                for key in dict.fromkeys([*trial.file.files, _WEIGHTS_FILENAME])
                if (output_directory / key).exists()
            )
            return candidate.create_resolution(batch, resizable=True, rebatched_files=written_files)
        failure_reasons.append(failure_reason)
    reason = failure_reasons[0] if failure_reasons else "no input axis indexes independent samples"
    raise ExportError(
        f"cannot change the batch size to {batch}: {reason}. "
        "Use the model's own batch size, or export it with a dynamic batch axis"
    )


def _verify_layout(trial: _Trial, path: Path) -> str | None:
    """Write the graph with a dynamic batch to `path`. Return None if its outputs are correct, else the reason."""
    expected_outputs = trial.run_model(trial.create_part_feeds())
    reshape_outputs = [node.output[0] for node in rebatching.find_constant_reshapes(graphs.load_graph(trial.file.path))]
    failure = None
    for edit_reshapes in (False, True) if reshape_outputs else (False,):
        _write_dynamic_graph(trial, path, _observe_shapes(trial, reshape_outputs) if edit_reshapes else None)
        try:
            batch_outputs, _ = trial.run_model([trial.create_batch_feed(), trial.create_feed(1)], path)
        except _TrialRunError as error:
            failure = error
            continue
        if agreement.is_concatenation_of_parts(
            expected_outputs, batch_outputs, trial.inexact, trial.file.signature.noise_floors
        ):
            return None
        failure = None
    if failure:
        match = _FAILED_NODE_PATTERN.search(str(failure))
        return (
            f"{match[1] or match[4]} node {match[2] or match[3]!r} fails at run time"
            if match
            else to_single_line(failure)
        )
    node = rebatching.find_first_mixing_node(path, trial.create_part_feeds(), trial.create_batch_feed(), trial.inexact)
    return f"{node} mixes the samples of a batch" if node else "the outputs mix the samples of a batch"


def _observe_shapes(trial: _Trial, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    model = graphs.normalize_model(graphs.load_graph(trial.file.path))
    fixed_inputs = trial_inputs.get_fixed_inputs(trial.inputs)
    return shapes.observe_shapes(
        model, trial.file.path.parent, trial.create_feed(trial.base_batch), names, fixed_inputs
    )


def _write_dynamic_graph(trial: _Trial, path: Path, reshape_shapes: dict[str, tuple[int, ...]] | None) -> None:
    model = graphs.load_graph(trial.file.path)
    rebatching.make_batch_dynamic(model, trial.inputs)
    if reshape_shapes:
        rebatching.make_reshapes_dynamic(model, reshape_shapes, trial.base_batch)
    (path.parent / _WEIGHTS_FILENAME).unlink(missing_ok=True)  # onnx would append to it
    use_external_data = trial.file.path.stat().st_size > MAX_INLINE_BYTES
    onnx.save(
        model,
        path,
        save_as_external_data=use_external_data,
        location=_WEIGHTS_FILENAME,
        size_threshold=8 * graphs.MAX_SHAPE_TENSOR_SIZE,
    )
