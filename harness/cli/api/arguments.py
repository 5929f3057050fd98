"""Converts the API's keyword arguments to a command line, according to the command's own option declarations."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from exporters.spelling import find_closest_match
from harness.cli import app
from harness.errors import UsageError


def format_options(command: str, options: Mapping[str, Any]) -> list[str]:
    """Return the flags of `bench command` for `options`. A value of None selects the default."""
    group: Any = typer.main.get_command(app)
    parameters = {
        flag.removeprefix("--").replace("-", "_"): (flag, parameter)
        for parameter in group.commands[command].params
        for flag in parameter.opts
        if flag.startswith("--")
    }
    flags = []
    for keyword, value in options.items():
        if keyword not in parameters:
            suggestion = find_closest_match(keyword, parameters)
            raise UsageError(f"bench {command} has no option {keyword!r}; did you mean {suggestion!r}?")
        flag, parameter = parameters[keyword]
        if value is None or value is False:
            continue
        if parameter.is_flag:
            if value is not True:
                raise UsageError(f"{keyword} takes True or False, not {value!r}")
            flags += [flag]
        elif value in ([], {}):
            raise UsageError(f"{keyword} is empty; pass at least one value, or omit it")
        else:
            items = list(_format_values(keyword, value))
            flags += [f"{flag}={item}" for item in (items if parameter.multiple else [",".join(items)])]
    return flags


def _format_values(keyword: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{name}={text}" for name, item in value.items() for text in _format_values(keyword, item))
    elif not isinstance(value, list):
        yield str(value)
    elif keyword == "shape" and all(isinstance(size, int) for size in value):
        yield "x".join(map(str, value))
    else:
        yield from (text for item in value for text in _format_values(keyword, item))


def write_suite(names: Sequence[str], model_sources: Sequence[str], path: Path) -> None:
    """Write a suite file that gives `names` to `model_sources`, whose paths are relative to the working directory."""
    from exporters import sources

    models = {}
    for name, text in zip(names, model_sources, strict=True):
        source = sources.locate_source(text)
        is_path = isinstance(source, Path | sources.ProgramSource) or ".py:" in text.lower()
        models[name] = str(sources.expand_user(text).absolute()) if is_path else text
    path.write_text(json.dumps({"models": models}, ensure_ascii=False), encoding="utf-8")  # JSON is valid YAML
