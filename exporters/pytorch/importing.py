"""Import a user's Python file with the module search path of a user's script. Runs in a child process."""

import importlib
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType

import exporters

_PROJECT_PACKAGES = ("devices", "exporters", "harness", "reports")
_PROJECT_ROOT = Path(exporters.__file__).resolve().parent.parent
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_library(filename: str) -> bool:
    path = Path(filename)
    return (
        filename.startswith("<")
        or "site-packages" in path.parts  # of another environment, added by PYTHONPATH or a .pth file
        or any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
    )


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Loads user code without __pycache__, which adds files to the user's directory and misses same-second edits."""

    def get_code(self, fullname: str) -> CodeType | None:
        if is_library(self.path):
            return super().get_code(fullname)
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@contextmanager
def import_user_module(path: Path) -> Iterator[ModuleType]:
    """Yield the module at `path`. In this context, a user's `reports` or `exporters` shadows edge-bench's package."""
    path = path.resolve()
    package_root = path.parent
    while (package_root / "__init__.py").exists() and package_root != package_root.parent:
        package_root = package_root.parent
    search_directories = list(dict.fromkeys(map(str, (path.parent, package_root, Path.cwd()))))
    _install_source_loader()
    sys.path[:0] = search_directories
    sys.argv = [str(path)]
    project_modules = {
        name: module for name, module in sys.modules.items() if name.partition(".")[0] in _PROJECT_PACKAGES
    }
    try:
        _unload_shadowed_packages(
            [directory for directory in search_directories if Path(directory) != _PROJECT_ROOT], project_modules
        )
        yield _import_file(path, package_root)
    finally:
        sys.modules.update(project_modules)


def _install_source_loader() -> None:
    machinery = importlib.machinery
    hook = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def _unload_shadowed_packages(search_directories: list[str], project_modules: dict[str, ModuleType]) -> None:
    for package in _PROJECT_PACKAGES:
        spec = importlib.machinery.PathFinder.find_spec(package, search_directories)
        if spec is None or (
            spec.origin is None
            and not any(any(Path(directory, package).rglob("*.py")) for directory in search_directories)
        ):
            continue
        for name in project_modules:
            if name.partition(".")[0] == package:
                del sys.modules[name]
        if spec.origin is None:  # a namespace package, over which any installed package takes precedence
            module = sys.modules[package] = ModuleType(package)
            module.__path__ = [str(Path(directory, package)) for directory in search_directories]


def _import_file(path: Path, package_root: Path) -> ModuleType:
    name = ".".join(path.relative_to(package_root).with_suffix("").parts).removesuffix(".__init__")
    if package_root != path.parent:  # import it as a package member, so that relative imports work
        return importlib.import_module(name)
    name = f"_users_{name}" if name in sys.modules or "." in name else name
    loader = _SourceLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
