"""The keys of an inventory entry, and a parser for each key's value.

A parser takes the value's YAML node. It raises ValueError with a message to which the loader prepends the key.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path

import yaml

from devices.inventory.address import parse_port

LOCAL_DEVICE_NAME = "pc"
INVENTORY_FILE_NAMES = ("inventory.yaml", "inventory.yml")


def _parse_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("must be a single value; quote it if it starts with [ or {")
    text = " ".join(node.value.split("\t")).strip()
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("must be one line of text; write a path with backslashes in single quotes")
    return str(text)


def _parse_port_node(node: yaml.Node) -> int:
    return parse_port(_parse_text(node))


def _parse_count(node: yaml.Node) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,3}", _parse_text(node)):
        raise ValueError("must be an integer from 1 to 9999")
    return int(_parse_text(node))


def _parse_local_path(node: yaml.Node) -> Path:
    return Path(os.path.expanduser(_parse_text(node)))


def _parse_names(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return tuple(name for item in items for name in _parse_text(item).replace(",", " ").split())


def _parse_command_host(node: yaml.Node) -> str:
    if _parse_text(node).lower() not in ("controller", "device"):
        raise ValueError("must be `controller` or `device`")
    return _parse_text(node).lower()


def _define_key(parser: Callable[[yaml.Node], object], *, needs_ssh: bool = False) -> dict[str, object]:
    return {"parser": parser, "needs_ssh": needs_ssh}


@dataclass(frozen=True)
class Device:
    """An inventory entry. Every field except `name` is an inventory key."""

    name: str
    ssh: str | None = field(default=None, metadata=_define_key(_parse_text))  # None selects the local machine
    port: int | None = field(default=None, metadata=_define_key(_parse_port_node, needs_ssh=True))
    identity_file: Path | None = field(default=None, metadata=_define_key(_parse_local_path, needs_ssh=True))
    known_hosts: Path | None = field(default=None, metadata=_define_key(_parse_local_path, needs_ssh=True))
    ssh_config: Path | None = field(default=None, metadata=_define_key(_parse_local_path, needs_ssh=True))
    python: str | None = field(default=None, metadata=_define_key(_parse_text))  # a path on the device
    workdir: str | None = field(default=None, metadata=_define_key(_parse_text))  # a path on the device
    threads: int | None = field(default=None, metadata=_define_key(_parse_count))
    providers: tuple[str, ...] = field(default=(), metadata=_define_key(_parse_names))
    label: str | None = field(default=None, metadata=_define_key(_parse_text))
    power_command: str | None = field(default=None, metadata=_define_key(_parse_text))  # a shell command
    power_command_on: str | None = field(default=None, metadata=_define_key(_parse_command_host))  # None: controller
    power_covers: str | None = field(default=None, metadata=_define_key(_parse_text))


DEVICE_KEYS = {key.name: key.metadata for key in fields(Device) if key.metadata}
