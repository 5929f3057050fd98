"""A copy of a model in an output directory, with the shapes and values that reproduce its inputs."""

import contextlib
import shutil
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from exporters.errors import ModelError
from exporters.graph import onnx_file
from exporters.model import HashedFile, Model, ModelInput, ModelRequest
from exporters.sources import DATA_SUFFIXES


def _validate_relative_path(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name:
        raise ValueError(f"{name} is outside the directory")
    return name


def _validate_model_suffix(name: str) -> str:
    """Reject a path that would be loaded as a program, since the user did not name it."""
    if PurePosixPath(name).suffix.lower() not in DATA_SUFFIXES:
        raise ValueError(f"{name} must end in one of {', '.join(DATA_SUFFIXES)}")
    return name


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


class Snapshot(BaseModel):
    path: Annotated[RelativePath, AfterValidator(_validate_model_suffix)]  # of the ONNX file
    sha256: str
    batch: int
    shapes: dict[str, tuple[int, ...]]
    ranges: dict[str, str]  # in the syntax of --input
    arrays: dict[str, RelativePath]  # .npy files

    @classmethod
    def from_model(cls, model: Model, directory: Path, relative_path: str) -> "Snapshot":
        for name, file in model.files.items():
            copy_file(file, directory / relative_path / name)
        return cls(
            path=f"{relative_path}/{model.entry}",
            sha256=model.sha256,
            batch=model.batch,
            shapes={model_input.name: model_input.shape for model_input in model.inputs if model_input.shape},
            ranges={
                model_input.name: _format_range(model_input) for model_input in model.inputs if not model_input.file
            },
            arrays={
                model_input.name: f"{relative_path}/{model_input.file}"
                for model_input in model.inputs
                if model_input.file
            },
        )

    def list_files(self, directory: Path) -> set[str]:
        """Return the paths of the snapshot's files, relative to `directory`. The graph names its external weights."""
        names = {self.path, *self.arrays.values()}
        if self.path.endswith(".param"):
            return names | {self.path.removesuffix(".param") + ".bin"}
        with contextlib.suppress(ModelError, OSError):
            model = onnx_file.read_onnx_file(directory / self.path, self.path)
            names |= {(PurePosixPath(self.path).parent / name).as_posix() for name in model.files}
        return names

    def to_request(self, directory: Path, name: str) -> ModelRequest:
        arrays = {key: str(directory / path) for key, path in self.arrays.items()}
        return ModelRequest(str(directory / self.path), name, self.batch, self.shapes, self.ranges | arrays)


def _format_range(model_input: ModelInput) -> str:
    bounds = (repr(int(bound)) if bound == int(bound) else repr(bound) for bound in (model_input.low, model_input.high))
    return "..".join(dict.fromkeys(bounds))


def copy_file(file: HashedFile, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file.path, destination)
