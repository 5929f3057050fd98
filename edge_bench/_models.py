"""Converts the API's model arguments to MODEL arguments. A live module becomes `file.py:function`."""

import contextlib
import copyreg
import keyword
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from edge_bench.errors import InvalidArgumentError, InvalidModelError

if TYPE_CHECKING:
    import torch

ModelArgument: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | tuple[torch.nn.Module, Any]"

_LOADER_TEMPLATE = """\
def {function_name}():
    import sys
    import torch

    sys.path[:0] = [directory for directory in {search_path!a} if directory not in sys.path]
    return torch.load({pickle_path!a}, map_location="cpu", weights_only=False)
"""


def resolve_sources(models: Sequence[object], example_input: object, directory: Path) -> list[str]:
    """Return a MODEL argument for each of `models`. Live modules are saved in `directory`."""
    sources = []
    function_names: list[str] = []
    for model in models:
        if isinstance(model, str | os.PathLike):
            sources.append(_format_source(model))
            continue
        module, example = model if isinstance(model, tuple) and len(model) == 2 else (model, example_input)
        if "torch" not in sys.modules or not isinstance(module, sys.modules["torch"].nn.Module):
            raise InvalidModelError(
                f"a model cannot be of type {type(model).__name__}; "
                "pass a name, a path, a torch.nn.Module or (module, example_input), or to run() a list or dict of them"
            )
        plain_module: Any = getattr(module, "_orig_mod", module)  # the module that torch.compile wraps
        function_names.append(_create_function_name(type(plain_module).__name__, function_names))
        path = directory / f"live_module_{len(function_names)}.py"
        _save_module(plain_module, example, path.with_suffix(".pt"))
        loader = _LOADER_TEMPLATE.format(
            function_name=function_names[-1],
            search_path=list(map(os.path.abspath, sys.path)),
            pickle_path=str(path.with_suffix(".pt")),
        )
        path.write_text(loader, encoding="utf-8")
        sources.append(f"{path}:{function_names[-1]}")
    if example_input is not None and not function_names:
        raise InvalidArgumentError("example_input applies only to a torch.nn.Module; for a file, use shape= or input=")
    return sources


def _format_source(model: str | os.PathLike[str]) -> str:
    """Prefix ./ to a path that would otherwise be parsed as an option or a zoo name."""
    text = os.fspath(model)
    is_ambiguous = text.startswith("-") or (not isinstance(model, str) and os.path.isdir(text))
    return os.path.join(os.curdir, text) if is_ambiguous else text


def _create_function_name(class_name: str, used_names: Sequence[str]) -> str:
    """Return a unique identifier, which becomes the model's name in the results."""
    base_name = class_name if class_name.isidentifier() and not keyword.iskeyword(class_name) else "module"
    candidates = (base_name, *(f"{base_name}_{number}" for number in range(2, len(used_names) + 2)))
    return next(name for name in candidates if name not in used_names)


def _save_module(module: "torch.nn.Module", example: object, path: Path) -> None:
    """Pickle `module` with the caller's class definitions, whose files may have changed since they were imported."""
    import torch

    payload = module if example is None else (module, example)
    pickle_module = _create_pickle_module()
    try:
        # A user's package may hold an unpicklable global or an extension module. It is then imported by name.
        with contextlib.suppress(Exception), _pickle_user_code_by_value():
            torch.save(payload, path, pickle_module=pickle_module)
            return
        torch.save(payload, path, pickle_module=pickle_module)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise InvalidModelError(
            f"{type(module).__name__} cannot be copied to the export process ({error}); "
            "remove the attribute or hook that cannot be pickled, or build the model in file.py:function"
        ) from error


def _create_pickle_module() -> ModuleType:
    import cloudpickle
    from torch import nn

    class ModulePickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # A parametrized module, such as one with weight_norm, raises in __getstate__.
            if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
                return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
            return super().reducer_override(value)

    pickle_module = ModuleType("module_pickle")
    vars(pickle_module)["Pickler"] = ModulePickler
    return pickle_module


@contextlib.contextmanager
def _pickle_user_code_by_value() -> Iterator[None]:
    import cloudpickle

    library_directories = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    library_prefixes = tuple(os.path.join(directory, "") for directory in library_directories)
    registered_names = cloudpickle.list_registry_pickle_by_value()
    user_modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and module.__name__ == name
        and name not in registered_names
        and (filename := vars(module).get("__file__") or "").endswith(".py")
        and not filename.startswith(library_prefixes)
        and "site-packages" not in filename
        and name.partition(".")[0] != "torch"
    ]
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)
