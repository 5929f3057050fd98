"""Reads an inventory file as YAML nodes.

Unlike constructed values, nodes have line numbers and preserve the source text of `no`, `3` and `022`.
"""

import re
from pathlib import Path

import yaml

from devices.errors import InventoryError
from devices.prompts import PASSPHRASE_VARIABLE, PASSWORD_VARIABLE

MAX_FILE_BYTES = 1_000_000  # enough for thousands of devices; a larger file is not an inventory
MAX_EXPANDED_NODES = 200_000  # after alias expansion; a few lines of nested aliases can expand to billions
# Text pasted from a web page has no-break spaces, which YAML does not treat as separators. Those between two word
# characters are part of a value and are preserved.
NO_BREAK_SEPARATOR_PATTERN = re.compile(r"(?<!\w)\xa0|\xa0(?!\w)")
SECRET_KEY_PATTERN = re.compile(r"\b(?:\w*pass(?:word|wd|phrase)|(?:ssh_)?pass|pwd)[\"']?\s*(?:[:=]|$)", re.IGNORECASE)
SECRET_KEY_MESSAGE = (
    "the inventory must not contain passwords. Remove this line, and enter the password at the prompt or set "
    f"{PASSWORD_VARIABLE} ({PASSPHRASE_VARIABLE} for a key)"
)


class InventoryLineError(InventoryError):
    """An error at the zero-based `line_index` of an inventory file."""

    def __init__(self, path: Path, line_index: int, reason: str) -> None:
        super().__init__(f"{path}:{line_index + 1}: {reason}")
        self.reason = reason


def read_text(path: Path) -> str:
    """Return the text of `path` with its BOM and line endings, which YAML ignores and `add_device` preserves."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InventoryError(f"{path}: cannot read the inventory: {error.strerror}. Check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise InventoryError(f"{path}: over {MAX_FILE_BYTES:,} bytes, too large for an inventory. Check the path")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InventoryLineError(
            path, data.count(b"\n", 0, error.start), "not UTF-8 text. Save the file as UTF-8"
        ) from None


def _compose_document(text: str, path: Path) -> yaml.Node | None:
    """Return the root node of `text`.

    Errors include only the cause from PyYAML's message, because the full message quotes the file and could disclose a
    password.
    """
    try:
        root: yaml.Node | None = yaml.compose(NO_BREAK_SEPARATOR_PATTERN.sub(" ", text), yaml.SafeLoader)
        return root
    except yaml.reader.ReaderError as error:
        line_index = text.count("\n", 0, error.position)
        reason = "control character in the text. Save the file as plain UTF-8"
    except yaml.MarkedYAMLError as error:
        construct_start = error.context_mark if re.search("scanning|flow", error.context or "") else None
        mark = construct_start or error.problem_mark
        line_index, cause = mark.line if mark else 0, error.problem or ""
        if r"'\t'" in cause:
            reason = "YAML does not allow a tab here. Use spaces"
        else:
            cause = re.sub(r",? (but )?(found|got) '.*| '[^']{2,}'", "", cause)
            reason = f"not valid YAML ({cause}). Check the indentation, the quotes and the space after each colon"
    for secret_line_index, line in enumerate(text.splitlines()):
        if SECRET_KEY_PATTERN.search(line.partition("#")[0]):
            raise InventoryLineError(path, secret_line_index, SECRET_KEY_MESSAGE)
    raise InventoryLineError(path, line_index, reason)


def _check_expanded_size(root: yaml.Node, path: Path) -> None:
    pending_nodes, node_count = [root], 1
    while pending_nodes:
        node = pending_nodes.pop()
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        pending_nodes += [value for _, value in children] if isinstance(node, yaml.MappingNode) else children
        node_count += len(children)
        if node_count > MAX_EXPANDED_NODES:
            reason = f"aliases expand to over {MAX_EXPANDED_NODES:,} values. Remove nested or circular `<<` keys"
            raise InventoryLineError(path, node.start_mark.line, reason)


def parse_devices_node(text: str, path: Path) -> yaml.Node | None:
    """Return the value node of `devices`, the only top-level key, or None if `text` has no keys."""
    root = _compose_document(text, path)
    if root:
        _check_expanded_size(root, path)
    items = get_mapping_items(root, path, "the inventory", "key") if root else []
    for key, _ in items:
        if normalize_key(key.value) != "devices":
            reason = f"unknown key {key.value!r}. The file starts with `devices:`, with each device indented under it"
            raise InventoryLineError(path, key.start_mark.line, reason)
    return items[0][1] if items else None


def get_mapping_items(
    node: yaml.Node, path: Path, mapping_name: str, key_kind: str
) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the key and value nodes of the mapping `node`, with `<<` keys merged.

    A duplicate key is an error, whereas PyYAML would keep its last value. `mapping_name` and `key_kind` ("key" or
    "name") appear in error messages.
    """
    if is_empty(node):
        return []
    if not isinstance(node, yaml.MappingNode):
        reason = (
            f"{mapping_name} needs indented `{key_kind}: ...` lines under it, with a space after the colon and no dash"
        )
        raise InventoryLineError(path, node.start_mark.line, reason)
    explicit_items: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    merged_items: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    normalize = normalize_key if key_kind == "key" else str.casefold
    for key, value in node.value:
        line_index = key.start_mark.line
        if not isinstance(key, yaml.ScalarNode):
            raise InventoryLineError(path, line_index, f"a {key_kind} must be a string; quote it")
        if SECRET_KEY_PATTERN.match(key.value):
            raise InventoryLineError(path, line_index, SECRET_KEY_MESSAGE)
        if key.value == "<<":
            for base_node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged_items = {
                    normalize(item[0].value): item for item in get_mapping_items(base_node, path, "`<<`", key_kind)
                } | merged_items
        elif normalize(key.value) in explicit_items:
            first_line_number = explicit_items[normalize(key.value)][0].start_mark.line + 1
            raise InventoryLineError(
                path, line_index, f"{key.value!r} is already on line {first_line_number}. Remove or rename one of them"
            )
        else:
            explicit_items[normalize(key.value)] = key, value
    return list((merged_items | explicit_items).values())


def normalize_key(key: str) -> str:
    """Return `key` without case and separators, so that IdentityFile, identity-file and identity_file are equal."""
    return re.sub(r"[-_ ]", "", key).casefold()


def is_empty(node: yaml.Node) -> bool:
    """Return True if `node` is null or an empty string. `~` is YAML null too, but here means the home directory."""
    return isinstance(node, yaml.ScalarNode) and node.value != "~" and (node.tag.endswith(":null") or not node.value)
