"""The paths in a baseline's manifest, which must resolve in any checkout that runs `bench check`."""

import os
from pathlib import Path

from exporters import sources
from harness.errors import UsageError


def make_relative(text: str) -> str:
    """Return the path in `text` relative to the working directory. A model's name is returned unchanged."""
    path_text, suffix = sources.split_source_path(text)
    path, working_directory = sources.expand_user(path_text), Path.cwd()
    if path.is_absolute() or ".." in path.parts:
        path = path.absolute()
        # Resolve only the prefix that leads to the working directory: a symlink in the checkout may be retargeted.
        prefix = next((parent for parent in path.parents if working_directory.is_relative_to(parent.resolve())), None)
        if prefix is None:
            raise UsageError(f"{text} has no path relative to {working_directory}; copy it into the checkout")
        relative_path = Path(os.path.relpath(prefix.resolve()), path.relative_to(prefix))
        text = f"./{relative_path.as_posix()}{suffix}"  # ./ distinguishes it from a zoo name
    sources.require_utf8(text)
    return text


def require_in_checkout(stored_path: str | Path | None) -> None:
    """Refuse an absolute `stored_path` outside this checkout, since it may point into another checkout."""
    if stored_path is None or not (path := sources.expand_user(stored_path)).is_absolute():
        return
    working_directory = Path.cwd()
    if path.resolve().is_relative_to(_find_checkout(working_directory) or working_directory):
        return
    raise UsageError(
        f"the baseline contains the absolute path {stored_path}, which may belong to another checkout; "
        "specify the current model or suite file as NEW, or run `bench baseline --force` on the old commit"
    )


def _find_checkout(directory: Path) -> Path | None:
    return next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), None)
