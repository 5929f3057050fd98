"""Resolution of a MODEL argument to a zoo network, a model file, a Python function or a PyTorch program."""

import ast
import importlib.util
import os
import re
import symtable
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exporters.errors import ModelError
from exporters.graph.onnx_file import MODEL_FILENAME, reject_lfs_pointer
from exporters.spelling import find_closest_match
from exporters.zoo import catalog

NATIVE_SUFFIXES = (".tflite", ".param", ".ort")
# Directory listings select these suffixes, so a file that has one is never loaded as a program.
DATA_SUFFIXES = (".onnx", *NATIVE_SUFFIXES)
_FUNCTION_PATTERN = re.compile(r"(.+?\.py):([^/\\(]*)(\(.*)?", re.IGNORECASE | re.DOTALL)
_PACKAGE_PATTERN = re.compile(r"(timm|torchvision):([^(]*)(\(.*)?", re.DOTALL)
_PATH_PATTERN = re.compile(r"[/\\]|\.[a-z]+$", re.IGNORECASE)


@dataclass(frozen=True)
class FunctionSource:
    """A user-defined function that returns a PyTorch module."""

    path: Path
    function_name: str
    arguments: str = ""  # literals in parentheses, as in a Python call

    @property
    def name(self) -> str:
        return self.function_name + self.arguments


@dataclass(frozen=True)
class PackageSource:
    """A model that timm or torchvision builds by name."""

    package: str
    model_name: str
    arguments: str = ""

    @property
    def name(self) -> str:
        return self.model_name + self.arguments


@dataclass(frozen=True)
class ProgramSource:
    """A file from torch.export.save or torch.jit.save. Loading it can execute code."""

    path: Path
    is_torchscript: bool

    @property
    def name(self) -> str:
        return self.path.stem


ModuleSource = FunctionSource | PackageSource
Source = catalog.ZooSpec | Path | ModuleSource | ProgramSource


def locate_source(text: str, base_directory: Path = Path()) -> Source:
    """Resolve `text`, with paths relative to `base_directory`. A zoo name shadows a file; ./NAME selects the file."""
    if match := _PACKAGE_PATTERN.fullmatch(text):
        if importlib.util.find_spec(match[1]) is None:
            raise ModelError(f"{text} needs the package {match[1]}; install it in the environment of edge-bench")
        return PackageSource(match[1], match[2].strip(), _validate_arguments(match[3] or ""))
    try:
        return catalog.get_zoo_spec(text)
    except ModelError:
        if not (
            _FUNCTION_PATTERN.fullmatch(text)
            or _PATH_PATTERN.search(text)
            or (text and (base_directory / text).exists())
        ):
            raise
    require_utf8(text)
    if match := _FUNCTION_PATTERN.fullmatch(text):
        function = _locate_function(require_file(base_directory / expand_user(match[1])), match[2].strip())
        return replace(function, arguments=_validate_arguments(match[3] or ""))
    path = base_directory / expand_user(text)
    if path.suffix.lower() == ".py":
        return _locate_function(require_file(path), "")
    if path.is_dir() and not (path / MODEL_FILENAME).is_file() and not find_native_file(path):
        raise ModelError(
            f"directory {path} has no {MODEL_FILENAME}; "
            "pass an .onnx file, or a directory from bench tune or bench train"
        )
    return path if path.is_dir() else identify_program(require_file(path)) or path


def identify_program(path: Path) -> ProgramSource | None:
    """Return the program at `path`, or None for another file. Only the archive's member names are read."""
    if path.suffix.lower() in DATA_SUFFIXES:
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = {name.split("/", 1)[-1] for name in archive.namelist()}  # without the root directory
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        if path.suffix.lower() != ".pt2":
            return None
        reject_lfs_pointer(path, str(path))
        raise ModelError(f"{path} is truncated or not from torch.export.save; copy or save it again") from None
    if member_names & {"archive_format", "serialized_exported_program.json"}:  # the latter up to torch 2.7
        return ProgramSource(path, is_torchscript=False)
    return ProgramSource(path, is_torchscript=True) if "constants.pkl" in member_names else None


def find_native_file(path: Path) -> Path | None:
    """Return `path` if it is in a runtime's own format, or the .param file of a directory that holds one ncnn model."""
    if not path.is_dir():
        return path if path.suffix.lower() in NATIVE_SUFFIXES else None
    param_paths = [child for child in path.iterdir() if child.suffix.lower() == ".param"]
    return param_paths[0] if len(param_paths) == 1 and not any(path.glob("*.onnx")) else None


def format_source(source: Source) -> str:
    """Return the MODEL argument that selects `source` from any working directory."""
    if isinstance(source, FunctionSource):
        return f"{source.path.absolute()}:{source.name}"
    if isinstance(source, ProgramSource):
        return str(source.path.absolute())
    if isinstance(source, PackageSource):
        return f"{source.package}:{source.name}"
    return source.name if isinstance(source, catalog.ZooSpec) else str(source.absolute())


def split_source_path(text: str) -> tuple[str, str]:
    """Split the MODEL argument `text` into its path, which is empty for a package's model, and the remainder."""
    if _PACKAGE_PATTERN.fullmatch(text):
        return "", text
    match = _FUNCTION_PATTERN.fullmatch(text)
    return (match[1], text[match.end(1) :]) if match else (text, "")


def parse_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments in `text`, such as `(2, mode="fast")`. No code is evaluated."""
    try:
        call = ast.parse(f"function{text or '()'}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
            if len(kwargs) == len(call.keywords):
                return [ast.literal_eval(argument) for argument in call.args], kwargs
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise ModelError(f"the arguments {text} are not Python literals; write them as in (2, width=0.5, mode='fast')")


def _validate_arguments(text: str) -> str:
    parse_arguments(text)
    return text


def split_weights_path(weights: Path) -> tuple[Path, str | None]:
    """Split FILE:KEY, where KEY selects one state dict of a checkpoint. The key is None if there is none."""
    filename, _, key = weights.name.rpartition(":")
    return (weights.with_name(filename), key) if filename and not weights.exists() else (weights, None)


def require_weights(weights: Path) -> Path:
    """Return `weights`, which is FILE or FILE:KEY. Raise ModelError if the file does not exist."""
    require_file(split_weights_path(weights)[0])
    return weights


def list_directory_models(text: str) -> list[str]:
    """Return the models in the directory `text`: model files and model directories. Return [text] for other sources."""
    directory = expand_user(text)
    if not text or is_zoo_name(text) or not directory.is_dir():
        return [text]
    with suppress(ModelError):
        locate_source(text)
        return [text]
    return [
        os.path.join(text, path.name)
        for path in sorted(directory.iterdir())
        if not path.name.startswith(".") and (path.suffix.lower() in DATA_SUFFIXES or (path / MODEL_FILENAME).is_file())
    ] or [text]


def expand_user(path: str | Path) -> Path:
    """Expand `~` and `~user`. Unlike Path.expanduser, treat `~name` as a file name if there is no such user."""
    return Path(os.path.expanduser(path))


def require_utf8(path: str) -> None:
    """Raise ModelError if `path` has undecodable bytes, which the JSON of results and baselines cannot store."""
    try:
        path.encode()
    except UnicodeEncodeError as error:
        raise ModelError(f"the path {path!a} is not valid UTF-8; rename the file or directory") from error


def is_zoo_name(text: str) -> bool:
    try:
        catalog.get_zoo_spec(text)
    except ModelError:
        return False
    return True


def get_default_name(source: Source) -> str:
    if isinstance(source, Path):
        return source.resolve().name if source.is_dir() else source.stem
    return source.name


def require_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise ModelError(f"{path} is not a regular file")
    sibling_names = [sibling.name for sibling in path.parent.glob("*") if sibling.suffix.lower() == path.suffix.lower()]
    hint = (
        f"; did you mean {path.with_name(find_closest_match(path.name, sibling_names))}?"
        if sibling_names
        else "; check the path"
    )
    raise ModelError(f"{path} does not exist{hint}")


def _locate_function(path: Path, name: str) -> FunctionSource:
    """Check that the file at `path` binds `name`, without executing the file."""
    code = path.read_bytes()
    try:
        symbols = symtable.symtable(code, str(path), "exec").get_symbols()  # type: ignore[arg-type]
    except (SyntaxError, ValueError) as error:
        raise ModelError(f"{path} is not valid Python: {error}") from error
    bound_names = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    if name in bound_names or (name.isidentifier() and (b"import *" in code or "__getattr__" in bound_names)):
        return FunctionSource(path, name)
    defined_names = [symbol.get_name() for symbol in symbols if symbol.is_namespace()]
    problem = f"{path} has no function {name!r}" if name else f"{path} needs the function that builds the model"
    raise ModelError(
        f"{problem}; did you mean {path}:{find_closest_match(name, defined_names)}?"
        if defined_names
        else f"{problem}; it defines none"
    )
