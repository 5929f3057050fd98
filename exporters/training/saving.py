"""Save and restore the checkpoint, and write the final weights and ONNX model."""

import io
import json
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper

from exporters import cache, metadata
from exporters.datasets import Dataset, compute_fingerprints
from exporters.errors import ExportError, ModelError
from exporters.graph import graphs
from exporters.pytorch import export
from exporters.training import schema
from exporters.training.directory import CHECKPOINT_FILE, MODEL_FILE, WEIGHTS_FILE, TrainingDirectory
from exporters.training.engine import NormalizedNetwork, TrainingEngine
from exporters.training.records import EpochResult
from exporters.zoo.catalog import INPUT_NAME

FINGERPRINT_COUNT = 128  # enough to detect a data set that contains a few percent of the training images


def save_checkpoint(engine: TrainingEngine, history: tuple[EpochResult, ...], directory: TrainingDirectory) -> None:
    state = schema.StoredCheckpoint(
        version=schema.VERSION,
        model=engine.model.state_dict(),
        optimiser=engine.optimiser.state_dict(),
        history=schema.serialize_history(history),
    )
    _save_state(state, directory, CHECKPOINT_FILE)


def restore_checkpoint(engine: TrainingEngine, directory: TrainingDirectory) -> tuple[EpochResult, ...]:
    """Load the checkpoint into `engine` if it exists, and return the completed epochs."""
    file = directory.path / CHECKPOINT_FILE
    if not file.exists():
        return ()
    try:
        state: schema.StoredCheckpoint = torch.load(file, map_location="cpu", weights_only=True)
        if state["version"] != schema.VERSION:
            raise ValueError(f"unsupported checkpoint version {state['version']}")
        engine.model.load_state_dict(state["model"])
        engine.optimiser.load_state_dict(state["optimiser"])
        return schema.parse_history(state["history"])
    except Exception as error:  # PyTorch raises nearly any type on a damaged file
        raise ModelError(
            f"{file} is corrupt or has an unsupported version; delete it to restart the training"
        ) from error


def save_trained_model(
    model: NormalizedNetwork,
    shape: tuple[int, ...],
    zoo_name: str | None,
    dataset: Dataset,
    seed: int,
    directory: TrainingDirectory,
) -> None:
    model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    _save_state(model.network.state_dict(), directory, WEIGHTS_FILE)
    fingerprints = compute_fingerprints(dataset.train, FINGERPRINT_COUNT) if dataset.train else set()
    properties = {
        metadata.TRAINED_KEY: "true",
        metadata.CLASSES_KEY: json.dumps(dataset.classes),
        metadata.TRAINED_ON_KEY: f"{dataset.key}:{seed}:{','.join(sorted(fingerprints))}",
        metadata.DATASET_KEY: dataset.kind or dataset.path.resolve().name,
    }
    with directory.write_atomically(MODEL_FILE) as temp_path:
        _export_onnx(model, shape, temp_path, properties | ({metadata.ZOO_KEY: zoo_name} if zoo_name else {}))


def check_export(model: NormalizedNetwork, shape: tuple[int, ...]) -> None:
    """Raise ExportError if `model` cannot be exported, so that the failure occurs before the first epoch."""
    with cache.create_temp_directory() as temp_directory:
        try:
            _export_onnx(model, shape, temp_directory / MODEL_FILE, {})
        except Exception as error:  # the user's code, and PyTorch's exporter, may raise anything
            from exporters.pytorch import user_models

            raise ExportError(
                f"the model cannot be exported, so it was not trained: {user_models.describe_exception(error)}"
            ) from error


def _export_onnx(model: NormalizedNetwork, shape: tuple[int, ...], path: Path, properties: dict[str, str]) -> None:
    """Export the network with its standard layer names, and prepend two nodes that normalize the input."""
    export.export_module(model.network, {INPUT_NAME: (1, *shape)}, path, {})
    exported = onnx.load_from_string(path.read_bytes())
    graph = exported.graph
    for node in graphs.walk_nodes(graph.node):
        node.input[:] = ["normalise.scale.out" if name == INPUT_NAME else name for name in node.input]
    graph.initializer.extend(
        numpy_helper.from_array(tensor.numpy(), f"normalise.{name}_values")
        for name, tensor in (("mean", model.mean), ("scale", model.scale))
    )
    for index, (name, operator, source) in enumerate(
        (("mean", "Sub", INPUT_NAME), ("scale", "Mul", "normalise.mean.out"))
    ):
        name = f"normalise.{name}"
        graph.node.insert(index, helper.make_node(operator, [source, f"{name}_values"], [f"{name}.out"], name))
    inputs = export.create_varied_inputs({INPUT_NAME: torch.zeros(1, *shape)}, export.CHECKED_BATCH)
    export.save_verified_model(exported, model.eval(), inputs, path, properties)


def _save_state(state: object, directory: TrainingDirectory, name: str) -> None:
    # Given a path, PyTorch would report a full disk as a RuntimeError. Writing the bytes here gives the OSError.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    with directory.write_atomically(name) as temp_path:
        temp_path.write_bytes(buffer.getbuffer())
