"""Loads and validates an inventory file."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from devices.errors import InventoryError
from devices.inventory.address import parse_address
from devices.inventory.schema import DEVICE_KEYS, INVENTORY_FILE_NAMES, LOCAL_DEVICE_NAME, Device
from devices.inventory.yaml_file import (
    InventoryLineError,
    get_mapping_items,
    is_empty,
    normalize_key,
    parse_devices_node,
    read_text,
)

# Key names of ssh_config and other tools, for which string similarity would suggest a wrong key or none.
KEY_SYNONYMS = {
    **dict.fromkeys(("host", "hostname", "address", "ip", "user", "username"), "ssh"),
    "key": "identity_file",
}


@dataclass(frozen=True)
class Inventory:
    devices: dict[str, Device]  # by name, in file order
    path: Path | None = None

    def select_devices(self, names: Sequence[str]) -> list[Device]:
        """Return the devices in the order of `names`, without duplicates."""
        for name in names:
            if name in self.devices:
                continue
            if self.path is None:
                raise InventoryError(
                    f"no device {name!r}: the current directory has no {INVENTORY_FILE_NAMES[0]}, "
                    f"so only {LOCAL_DEVICE_NAME!r} "
                    "is defined. Run `bench devices add`, or pass --inventory"
                )
            raise InventoryError(f"{self.path}: no device {name!r}. {_suggest_name(name, self.devices)}")
        return [self.devices[name] for name in dict.fromkeys(names)]


def load_inventory(path: Path | None = None) -> Inventory:
    """Load `path`, or by default the inventory in the current directory. The local device is always defined."""
    path = path or find_default_path()
    devices = parse_devices(read_text(path), path) if path else {}
    if LOCAL_DEVICE_NAME not in devices:
        devices = {LOCAL_DEVICE_NAME: Device(LOCAL_DEVICE_NAME), **devices}
    return Inventory(devices, path)


def find_default_path() -> Path | None:
    """Return the inventory file in the current directory, or None if there is none."""
    paths = [Path(name) for name in INVENTORY_FILE_NAMES if Path(name).exists()]
    if len(paths) > 1:
        raise InventoryError(
            f"both {' and '.join(INVENTORY_FILE_NAMES)} exist. Remove one, or select one with --inventory"
        )
    return paths[0] if paths else None


def parse_devices(text: str, path: Path) -> dict[str, Device]:
    """Return the devices in `text` by name. `path` locates errors and is the base of relative paths."""
    try:
        devices_node = parse_devices_node(text, path)
        items = get_mapping_items(devices_node, path, "`devices`", "name") if devices_node else []
        return {name_node.value: _parse_device(name_node, entry_node, path) for name_node, entry_node in items}
    except RecursionError:
        raise InventoryError(f"{path}: the YAML is nested too deeply. Check its brackets and `<<` keys") from None


def _parse_device(name_node: yaml.Node, entry_node: yaml.Node, path: Path) -> Device:
    _validate_entry(name_node, entry_node, path)
    name = name_node.value
    values: dict[str, Any] = {}
    line_indices: dict[str, int] = {}
    for key_node, value_node in get_mapping_items(entry_node, path, f"device {name!r}", "key"):
        key = _resolve_key(key_node, path)
        line_indices[key] = key_node.start_mark.line
        if is_empty(value_node) and key != "ssh":
            continue
        try:
            values[key] = _parse_value(key, value_node, path)
        except ValueError as error:
            raise InventoryLineError(path, line_indices[key], f"`{key}` {error}") from None
    if "ssh" in values:
        address = parse_address(values["ssh"])
        values["ssh"] = address.destination
        if address.port and values.setdefault("port", address.port) != address.port:
            reason = f"`port` differs from port {address.port} in `ssh`. Remove one of them"
            raise InventoryLineError(path, line_indices["port"], reason)
    elif ssh_keys := [key for key in values if DEVICE_KEYS[key]["needs_ssh"]]:
        reason = f"device {name!r} has `{ssh_keys[0]}` but no `ssh`. Add `ssh: user@host`"
        raise InventoryLineError(path, line_indices[ssh_keys[0]], reason)
    return Device(name, **values)


def _validate_entry(name_node: yaml.Node, entry_node: yaml.Node, path: Path) -> None:
    """Reject a name that --device cannot select, a wrongly indented key and an empty entry."""
    name = name_node.value
    if not name or name != name.strip() or "," in name or not name.isprintable():
        reason = f"rename device {name!r}: --device needs a name without commas and leading or trailing spaces"
    elif name in DEVICE_KEYS and not isinstance(entry_node, yaml.MappingNode):
        reason = f"`{name}` is a device key. Indent it under the device name"
    elif is_empty(entry_node) and name != LOCAL_DEVICE_NAME:
        # The entry is probably incomplete. Accepting it would report local measurements under another device's name.
        reason = f"device {name!r} is empty. Indent `ssh: user@host` under it, or write {{}} for the local machine"
    else:
        return
    raise InventoryLineError(path, name_node.start_mark.line, reason)


def _parse_value(key: str, node: yaml.Node, path: Path) -> object:
    value = DEVICE_KEYS[key]["parser"](node)
    if key == "ssh":
        if is_empty(node):
            raise ValueError("is empty. Write user@host, or remove the line to select the local machine")
        parse_address(value)
    return path.absolute().parent / value if isinstance(value, Path) else value


def _resolve_key(key_node: yaml.Node, path: Path) -> str:
    """Return the canonical spelling of the key in `key_node`. Raise InventoryLineError if it is unknown."""
    for key in DEVICE_KEYS:
        if normalize_key(key) == normalize_key(key_node.value):
            return key
    unknown_key = re.split("[:=]", key_node.value)[0]  # without a space after the colon, the key includes the value
    hint = _suggest_name(KEY_SYNONYMS.get(normalize_key(unknown_key), unknown_key), DEVICE_KEYS)
    raise InventoryLineError(path, key_node.start_mark.line, f"unknown key {unknown_key!r}. {hint}")


def _suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    names = {name.casefold(): name for name in valid_names}
    matches = difflib.get_close_matches(unknown_name.casefold(), names, n=1)
    return f"Did you mean {names[matches[0]]!r}?" if matches else f"Choose from: {', '.join(names.values())}"
