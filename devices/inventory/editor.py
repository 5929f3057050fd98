"""Appends a device to an inventory file, preserving comments, indentation and line endings."""

import os
from pathlib import Path

import yaml

from devices.errors import InventoryError
from devices.files import write_atomically
from devices.inventory.loader import find_default_path, parse_devices
from devices.inventory.schema import DEVICE_KEYS, INVENTORY_FILE_NAMES, Device
from devices.inventory.yaml_file import MAX_FILE_BYTES, InventoryLineError, parse_devices_node, read_text


def add_device(path: Path | None, device: Device) -> Path:
    """Append `device` to `path` or the default inventory, and return the file's path. A missing file is created."""
    path = path or find_default_path() or Path(INVENTORY_FILE_NAMES[0])
    old_text = read_text(path) if path.exists() else ""
    old_devices = parse_devices(old_text, path)
    if device.name.casefold() in map(str.casefold, old_devices):
        raise InventoryError(f"{path} already has a device {device.name!r}. Choose another name, or edit that entry")
    entry = {device.name: _serialize_device(device, path.absolute().parent)}
    try:
        added_devices = parse_devices(yaml.safe_dump({"devices": entry}), path)
    except InventoryLineError as error:
        raise InventoryError(f"cannot add {device.name!r}: {error.reason}") from None
    new_text = _append_entry(old_text, entry, path)
    try:
        is_valid = parse_devices(new_text, path) == old_devices | added_devices
    except InventoryLineError:
        is_valid = False
    if not is_valid:
        raise InventoryError(f"{path}: cannot append to this YAML layout. Add {_format_flow_entry(entry)} manually")
    try:
        write_atomically(path, new_text.encode())
    except OSError as error:
        raise InventoryError(f"{path}: cannot write the inventory: {error.strerror}. The file is unchanged") from None
    return path


def _serialize_device(device: Device, inventory_directory: Path) -> dict[str, object]:
    values = {key: getattr(device, key) for key in DEVICE_KEYS}
    return {
        key: _format_portable_path(value, inventory_directory) if isinstance(value, Path) else value
        for key, value in values.items()
        if value not in (None, ())
    }


def _format_portable_path(path: Path, inventory_directory: Path) -> str:
    """Return `path` relative to `inventory_directory` or ~ if possible, because users share inventories."""
    path = Path(os.path.expanduser(path)).absolute()
    for base_directory, prefix in ((inventory_directory, "./"), (Path.home(), "~/")):
        if path.is_relative_to(base_directory):
            return prefix + path.relative_to(base_directory).as_posix()
    return str(path)


def _format_flow_entry(entry: object) -> str:
    return yaml.safe_dump(entry, default_flow_style=True, sort_keys=False, width=MAX_FILE_BYTES).strip()[1:-1]


def _append_entry(text: str, entry: object, path: Path) -> str:
    """Return `text` with `entry` appended to the `devices` mapping, in that mapping's style."""
    newline = "\r\n" if "\r\n" in text else "\n"
    devices_node = parse_devices_node(text, path)
    indent = 2
    if isinstance(devices_node, yaml.MappingNode) and devices_node.value:
        if devices_node.flow_style:
            head = text[: devices_node.end_mark.index - 1].rstrip()
            return f"{head}{'' if head.endswith(',') else ','} {_format_flow_entry(entry)}{text[len(head) :]}"
        indent = devices_node.value[0][0].start_mark.column
    elif devices_node:  # the first entry replaces `{}` or `null`
        text = text[: devices_node.start_mark.index].rstrip(" ") + text[devices_node.end_mark.index :]
    if text.lstrip("\ufeff") and not text.endswith("\n"):
        text += newline
    block = yaml.safe_dump(entry, indent=indent, sort_keys=False, allow_unicode=True, width=MAX_FILE_BYTES)
    lines = ([] if devices_node else ["devices:"]) + [" " * indent + line for line in block.splitlines()]
    return text + newline.join(lines) + newline
