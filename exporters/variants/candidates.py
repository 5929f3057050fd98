"""Write rewritten variants of a model for the tuner. Call `write_rewritten_variants` through `child_process`."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from exporters import rewrites
from exporters.graph import graphs
from exporters.inputs import trial_inputs
from exporters.model import Model

MAX_REWRITE_BYTES = 200_000_000  # each variant is a full copy that is held in memory and uploaded


@dataclass(frozen=True)
class GraphVariant:
    path: Path
    changes: tuple[str, ...]
    multiple: int = 1  # the batch size must be a multiple of this


@dataclass(frozen=True)
class GraphVariants:
    graphs: list[GraphVariant]
    output_axes: dict[str, int] | None  # the batch axis of each output; None if the batch may not be split
    failures: list[str] = field(default_factory=list)  # one message per rewrite that failed


def get_input_axes(model: Model) -> dict[str, int]:
    return {spec.name: spec.batch_axis for spec in model.inputs if spec.batch_axis is not None}


def write_rewritten_variants(
    model: Model, block_size: int, output_directory: Path, recipe_indices: list[int] | None = None
) -> GraphVariants:
    """Write equivalent graphs to `output_directory`, for kernels that process `block_size` channels at once.

    `recipe_indices` is as in `rewrites.propose_recipes`.
    """
    is_within_limit = sum(file.path.stat().st_size for file in model.files.values()) <= MAX_REWRITE_BYTES
    proto = onnx.load(model.path, load_external_data=is_within_limit)
    shapes = {spec.name: spec.shape for spec in model.inputs}
    variants = GraphVariants([], find_output_axes(model, proto))
    if not is_within_limit or recipe_indices == []:
        return variants
    has_independent_samples = variants.output_axes is not None and model.resizable
    for recipe in rewrites.propose_recipes(
        proto, shapes, block_size, has_independent_samples, variants.failures, recipe_indices
    ):
        with rewrites.record_failure(recipe, variants.failures):
            if rewritten := rewrites.apply_recipe(proto, recipe, shapes):
                path = output_directory / f"{len(variants.graphs)}.onnx"
                onnx.save(rewritten.model, path)
                variants.graphs.append(GraphVariant(path, rewritten.applied_rewrites, rewritten.batch_multiple))
    return variants


def find_output_axes(model: Model, proto: onnx.ModelProto) -> dict[str, int] | None:
    """Return the batch axis of each output, or None if the batch must not be split."""
    axes = get_input_axes(model)
    if model.resizable:
        return rewrites.find_independent_batch_axes(proto, {spec.name: spec.shape for spec in model.inputs}, axes)
    if model.batch != 1 or not axes or set(axes.values()) != {0}:
        return None
    # A graph with a static batch size of 1 cannot mix samples, so a batch's outputs are the stacked outputs.
    outputs = graphs.create_session(model.path).run(None, create_feeds(model))
    is_stackable = all(isinstance(output, np.ndarray) and output.shape[:1] == (1,) for output in outputs)
    return {output.name: 0 for output in proto.graph.output} if is_stackable else None


def create_feeds(model: Model, batch: int | None = None) -> dict[str, np.ndarray]:
    return trial_inputs.create_feeds(
        model.inputs, {name: file.path for name, file in model.files.items()}, batch or model.batch
    )
