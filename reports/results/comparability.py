"""The one definition of when two rows measure the same case, and of when their times may be compared."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from reports.results.records import Row

_INPUT = re.compile(r" (?P<dtype>\S+) (?P<shape>\S+) = (?P<values>[^;]*)")


class Difference(NamedTuple):
    key: str
    first: object
    second: object


def format_settings(row: Row) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in sorted(row.settings.items())) or None


def get_machine_key(row: Row) -> tuple[str, bool] | None:
    return (row.machine.id, row.machine.emulated) if row.machine else None


def _get_input_shapes(row: Row) -> str | None:
    return (
        ", ".join(sorted(match["shape"].replace("N", str(row.batch)) for match in _INPUT.finditer(row.inputs))) or None
    )


def _get_input_values(row: Row) -> str | None:
    return ", ".join(sorted(map(_describe_values, _INPUT.finditer(row.inputs)))) or None


def _describe_values(match: re.Match[str]) -> str:
    """Stored token ids count as one value: a function that draws them at random gets others when its layers change."""
    is_token_file = (
        match["dtype"] in ("int32", "int64") and "N" in match["shape"] and match["values"].startswith("file")
    )
    return "stored integers" if is_token_file else match["values"]


def _get_input_types(row: Row) -> str | None:
    return ", ".join(sorted(match["dtype"] for match in _INPUT.finditer(row.inputs))) or None


# A reader returns None where the row does not know the value, as a failed row may not.
_READERS: dict[str, Callable[[Row], object]] = {
    "model": lambda row: row.model,
    "model hash": lambda row: row.model_hash,
    "variant": lambda row: row.variant,
    "settings": format_settings,
    "inputs": lambda row: row.inputs or None,
    "input shape": _get_input_shapes,
    "input values": _get_input_values,
    "input type": _get_input_types,
    "batch": lambda row: row.batch,
    "threads": lambda row: row.threads,
    "runtime": lambda row: row.runtime,
    "runtime version": lambda row: row.runtime_version,
    "provider": lambda row: row.provider,
    "sustained load": lambda row: row.stopped == "sustained",
    "device": lambda row: row.device,
    "machine": get_machine_key,
    "board": lambda row: row.machine and (row.machine.board or "unnamed"),
    "cpu": lambda row: row.machine and (row.machine.cpu or "unnamed"),
    "core count": lambda row: row.machine and row.machine.cores,
    "emulation": lambda row: row.machine and row.machine.emulated,
}
# A key means nothing across rows that differ in another: each runtime names its providers, each type has its range.
_APPLIES_WITHIN = {"provider": "runtime", "input values": "input type"}

# The keys that identify a request. A user may change the other keys to resolve a failure.
REQUEST_KEYS = ("model", "variant", "runtime", "batch", "threads")
# The same file with the same inputs, wherever and however it runs.
WORKLOAD_KEYS = ("model", "model hash", "variant", "inputs", "batch")
# What runs. Two cases that agree in these differ at most in name.
EXECUTION_KEYS = ("model hash", "settings", "inputs", "batch", "threads", "runtime", "runtime version", "provider")
# The same measurement. The inventory name is not among these keys, so a renamed device keeps its cases.
CASE_KEYS = ("model", "variant", *EXECUTION_KEYS, "machine", "sustained load")
# A case over time, during which its file, settings, runtime version and machine may change.
HISTORY_KEYS = (*REQUEST_KEYS, "inputs", "provider", "sustained load")
# A slowdown is meaningless if these differ. Threads and the runtime may be the very change that is being checked.
COMPARABLE_KEYS = ("batch", "input shape", "input values", "provider", "sustained load")
# Rows from separate runs must also agree in these.
ENVIRONMENT_KEYS = ("device", "threads", "board", "cpu", "core count", "emulation")

CaseKey = tuple[object, ...]


def get_case_key(row: Row, keys: Iterable[str] = CASE_KEYS) -> CaseKey:
    """Return a hashable value that is equal for rows with equal values for `keys`."""
    return tuple(_READERS[key](row) for key in keys)


def find_differences(first: Row, second: Row, keys: Iterable[str]) -> list[Difference]:
    """Return the keys for which both rows know a value and the values differ."""
    differences = []
    for key in keys:
        values = _READERS[key](first), _READERS[key](second)
        is_applicable = key not in _APPLIES_WITHIN or is_same_case(first, second, [_APPLIES_WITHIN[key]])
        if key == "cpu" and get_machine_key(first) == get_machine_key(second) and " + " in f"{values}":
            continue  # older results name only the last core of a mixed processor
        if is_applicable and None not in values and values[0] != values[1]:
            differences.append(Difference(key, *values))
    return differences


def is_same_case(first: Row, second: Row, keys: Iterable[str] = CASE_KEYS) -> bool:
    return not find_differences(first, second, keys)


def describe_differences(model: str, differences: Sequence[Difference], first_name: object, second_name: object) -> str:
    """Return the error message for two rows that cannot be compared. It names each key and both of its values."""
    details = (f"{key} is {first} in {first_name} but {second} in {second_name}" for key, first, second in differences)
    return f"cannot compare {model}: {'; '.join(details)}. Use the same settings for both."
