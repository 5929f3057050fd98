"""Suites of models, built in or from a YAML file, and the options that describe a model."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import yaml

from exporters import sources
from exporters.errors import ModelError
from exporters.inputs import values
from exporters.model import ModelRequest
from exporters.spelling import find_closest_match
from exporters.zoo.catalog import SUITES
from harness.cases import classifier
from harness.cases.classifier import ClassifierSpec

T = TypeVar("T")

ANY_DEVICE = "*"
MAX_FILE_BYTES = 1_000_000  # about ten thousand models
MAX_EXPANDED_SIZE = 2 * MAX_FILE_BYTES  # nodes plus characters, with every alias expanded
_ENTRY_KEYS = ("source", "batch", "shape", "input", "weights", "threshold", "budgets", "classifier")
_CLASSIFIER_KEYS = tuple(key.name for key in fields(ClassifierSpec))
_SIZE_PATTERN = re.compile(r"0*[1-9][0-9]{0,11}")


@dataclass(frozen=True)
class Budget:
    """The limits of a model on a device. Each field is named after the key of a row that it limits."""

    ms_per_image: float | None = None
    memory_mb: float | None = None
    call_ms_p99: float | None = None
    load_ms: float | None = None
    file_mb: float | None = None


BUDGET_KEYS = tuple(key.name for key in fields(Budget))


@dataclass(frozen=True)
class SuiteEntry:
    request: ModelRequest
    threshold: float | None = None  # the slowdown that counts as a regression, as a fraction
    budgets: dict[str, Budget] = field(default_factory=dict)  # by device name or ANY_DEVICE
    classifier: ClassifierSpec | None = None


def parse_shapes(options: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Parse `options` of the form `INPUT=1x3x160x160`. Without `INPUT=`, the key is "", meaning the only input."""
    return {name: _parse_shape(text) for name, text in _split_by_input("--shape", options).items()}


def parse_values(options: Iterable[str]) -> dict[str, str]:
    """Parse `options` of the form `INPUT=VALUE`, `INPUT=LOW..HIGH` or `INPUT=FILE.npy`."""
    return {name: _parse_value(text, Path()) for name, text in _split_by_input("--input", options).items()}


def parse_threshold(text: str) -> float:
    """Parse `3%` as 0.03. The percent sign is required, because 0.5 could mean 0.5% or 50%."""
    match = re.fullmatch(r"([0-9]{0,9}\.?[0-9]+) *%", text.strip())
    if not match or not float(match[1]):
        raise ModelError(f"threshold {text!r} is not a percentage above zero; write it as in 3%")
    return float(match[1]) / 100


def load_suite(name_or_path: str | Path) -> list[SuiteEntry]:
    text = str(name_or_path)
    if text.lower() in SUITES:
        return [SuiteEntry(ModelRequest(name)) for name in SUITES[text.lower()]]
    path = sources.expand_user(text)
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise ModelError(
            f"unknown suite {text!r}; did you mean {find_closest_match(text, SUITES)!r}? A YAML file is also accepted"
        )
    return _SuiteParser(sources.require_file(path)).parse_entries()


def _split_by_input(option_name: str, options: Iterable[str]) -> dict[str, str]:
    values_by_name: dict[str, str] = {}
    for option in options:
        # A file path may contain "=", and in rare cases so may an input name.
        name, _, text = option.partition("=") if values.is_file(option) and "=" in option else option.rpartition("=")
        if values_by_name.setdefault(name.strip(), text.strip()) != text.strip():
            raise ModelError(f"{option_name} is specified twice for {name or 'the input'!r}; keep one")
    return values_by_name


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", text.strip("[]() "))
    if not all(size == "0" or _SIZE_PATTERN.fullmatch(size) for size in sizes):
        raise ModelError(f"shape {text!r} is not whole numbers joined by x; write it as in 1x3x160x160")
    return tuple(map(int, sizes))


def _parse_value(text: str, directory: Path) -> str:
    if values.is_file(text):
        return str(sources.require_file(directory / sources.expand_user(text)))
    values.parse_range(text)
    return text


def _parse_batch(text: str) -> int:
    if not _SIZE_PATTERN.fullmatch(text):
        raise ModelError(f"batch {text!r} is not a whole number above zero")
    return int(text)


def _parse_budget_limit(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ModelError(f"budget {text!r} is not a number above zero; write it with no unit, as in 2.5")
    return number


class _SuiteParser:
    """Parses the YAML node tree, which preserves line numbers, duplicate keys and literals such as `no` or `0x10`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._directory = path.parent

    def parse_entries(self) -> list[SuiteEntry]:
        root = self._load_root_node()
        models = (
            self._parse_mapping(root, ("models",), allow_empty=True).get("models")
            if isinstance(root, yaml.MappingNode)
            else root
        )
        if not isinstance(models, yaml.CollectionNode) or not models.value:
            raise ModelError(f"{self._path} names no models; list them under `models:`")
        if isinstance(models, yaml.MappingNode):
            return [
                self._parse_entry(name, node) for name, node in self._parse_mapping(models, allow_empty=True).items()
            ]
        entries: dict[str | None, SuiteEntry] = {}
        for node in models.value:
            entry = self._parse_entry(None, node)
            if entries.setdefault(entry.request.name, entry) is not entry:
                raise self._create_error(
                    node, f"two models are named {entry.request.name!r}; write each as `NAME: SOURCE`"
                )
        return list(entries.values())

    def _load_root_node(self) -> yaml.Node | None:
        if self._path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"{self._path} is over {MAX_FILE_BYTES:,} bytes, so it is not a suite file")
        try:
            text = self._path.read_text(encoding="utf-8-sig")
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            if (index := text.find("\N{NO-BREAK SPACE}")) >= 0:  # invisible in an editor, and not whitespace in YAML
                line = text.count("\n", 0, index) + 1
                hint = f"; replace the no-break space (U+00A0) in line {line} with a space"
            else:
                hint = ""
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ModelError(f"{self._path}, line {line}: not valid YAML: {error.problem}{hint}") from error
        except (UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
            raise ModelError(f"{self._path} is not YAML text in UTF-8; save it as UTF-8") from error
        if root is not None:
            self._check_expanded_size(root)
        return root

    def _check_expanded_size(self, root: yaml.Node) -> None:
        """Stop at the limit, so that nested and recursive aliases take bounded time."""
        size, pending_nodes = 0, [root]
        while pending_nodes:
            node = pending_nodes.pop()
            size += len(node.value)
            if size > MAX_EXPANDED_SIZE:
                raise ModelError(
                    f"{self._path} exceeds {MAX_EXPANDED_SIZE:,} values and characters with its aliases expanded; "
                    "remove nested or recursive aliases"
                )
            if isinstance(node, yaml.MappingNode):
                pending_nodes.extend(child for pair in node.value for child in pair)
            elif isinstance(node, yaml.SequenceNode):
                pending_nodes.extend(node.value)

    def _parse_entry(self, name: str | None, node: yaml.Node) -> SuiteEntry:
        is_source_only = isinstance(node, yaml.ScalarNode) and not _is_empty(node)
        nodes_by_key = {"source": node} if is_source_only else self._parse_mapping(node, _ENTRY_KEYS)
        if name is None and "source" not in nodes_by_key:
            raise self._create_error(node, "this model has no `source`")
        text = (self._parse_scalar(nodes_by_key, "source", str) or name) or ""
        with self._locate_errors(
            nodes_by_key.get("source", node), "" if text != name else f"{name!r} has no other `source`: "
        ):
            source = sources.locate_source(text, self._directory)
        request = ModelRequest(
            sources.format_source(source),
            name or sources.get_default_name(source),
            self._parse_scalar(nodes_by_key, "batch", _parse_batch),
            self._parse_input_options(nodes_by_key.get("shape"), _parse_shape),
            self._parse_input_options(nodes_by_key.get("input"), lambda text: _parse_value(text, self._directory)),
            self._parse_scalar(
                nodes_by_key,
                "weights",
                lambda text: sources.require_weights(self._directory / sources.expand_user(text)),
            ),
        )
        return SuiteEntry(
            request,
            self._parse_scalar(nodes_by_key, "threshold", parse_threshold),
            self._parse_budgets(nodes_by_key.get("budgets")),
            self._parse_classifier(nodes_by_key["classifier"]) if "classifier" in nodes_by_key else None,
        )

    def _parse_classifier(self, node: yaml.Node) -> ClassifierSpec:
        nodes_by_key = self._parse_mapping(node, _CLASSIFIER_KEYS)
        if missing_keys := [key for key in _CLASSIFIER_KEYS if key not in nodes_by_key]:
            raise self._create_error(
                node, f"`classifier` lacks {', '.join(missing_keys)}; set each as the model was trained"
            )
        options: dict[str, Any] = {}
        for key, value in nodes_by_key.items():
            with self._locate_errors(value):
                is_list = isinstance(value, yaml.SequenceNode)
                texts = [_get_text(item) for item in (value.value if is_list else [value])]
                if key in classifier.SCALAR_PARSERS:
                    options[key] = classifier.SCALAR_PARSERS[key](_get_text(value))
                elif key != "labels":
                    options[key] = classifier.parse_channel_values(key, texts)
                elif is_list:
                    options[key] = classifier.validate_labels(texts)
                else:
                    options[key] = classifier.load_labels(texts[0], self._directory)
        return ClassifierSpec(**options)

    def _parse_input_options(self, node: yaml.Node | None, parse: Callable[[str], T]) -> dict[str, T]:
        """Parse `node` as a mapping by input name, or as one or several values in the command-line syntax."""
        if node is None:
            return {}
        if isinstance(node, yaml.MappingNode):
            values_by_name = {}
            for name, value in self._parse_mapping(node).items():
                with self._locate_errors(value):
                    values_by_name[name] = parse(_get_text(value, is_shape=parse is _parse_shape))
            return values_by_name
        with self._locate_errors(node):
            items = [_get_text(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else []
            options = items if any("=" in item for item in items) else [_get_text(node, is_shape=parse is _parse_shape)]
            return {name: parse(text) for name, text in _split_by_input("a value", options).items()}

    def _parse_budgets(self, node: yaml.Node | None) -> dict[str, Budget]:
        """Return the budgets by device name. Limits without a device name are stored under ANY_DEVICE."""
        if node is None:
            return {}
        nodes_by_key = self._parse_mapping(node)
        devices = {name: value for name, value in nodes_by_key.items() if isinstance(value, yaml.MappingNode)}
        budgets = {name: self._parse_budget(value) for name, value in devices.items()}
        default_limits = [(key, value) for key, value in node.value if key.value not in devices] if nodes_by_key else []
        if default_limits and ANY_DEVICE in budgets:
            raise self._create_error(
                node, f"limits for every device are specified twice; move them all under '{ANY_DEVICE}'"
            )
        if default_limits:
            budgets[ANY_DEVICE] = self._parse_budget(yaml.MappingNode(node.tag, default_limits, node.start_mark))
        return budgets

    def _parse_budget(self, node: yaml.Node) -> Budget:
        nodes_by_key = self._parse_mapping(node, BUDGET_KEYS)
        return Budget(*(self._parse_scalar(nodes_by_key, key, _parse_budget_limit) for key in BUDGET_KEYS))

    def _parse_mapping(
        self, node: yaml.Node, allowed_keys: Collection[str] = (), allow_empty: bool = False
    ) -> dict[str, yaml.Node]:
        if _is_empty(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._create_error(node, "expected lines of the form `key: value`")
        values_by_name = {}
        for key, value in node.value:
            with self._locate_errors(key):
                name = _get_text(key).lower() if allowed_keys else _get_text(key)
            if name == "<<":
                raise self._create_error(
                    key, "merge keys are not supported; list the keys explicitly, or use an alias as a value"
                )
            if allowed_keys and name not in allowed_keys:
                raise self._create_error(
                    key, f"unknown key {key.value!r}; did you mean {find_closest_match(name, allowed_keys)!r}?"
                )
            if name in values_by_name:
                raise self._create_error(key, f"{name!r} is specified twice; rename or remove one")
            if not allow_empty and (_is_empty(value) or not value.value):
                raise self._create_error(key, f"{name!r} has no value; set one, or remove the key")
            values_by_name[name] = value
        return values_by_name

    def _parse_scalar(self, nodes_by_key: dict[str, yaml.Node], key: str, parse: Callable[[str], T]) -> T | None:
        if key not in nodes_by_key:
            return None
        with self._locate_errors(nodes_by_key[key]):
            return parse(_get_text(nodes_by_key[key]))

    @contextmanager
    def _locate_errors(self, node: yaml.Node, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise self._create_error(node, f"{prefix}{error}") from error

    def _create_error(self, node: yaml.Node, message: str) -> ModelError:
        return ModelError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _get_text(node: yaml.Node, is_shape: bool = False) -> str:
    """Return the text of a scalar `node`. If `is_shape`, also accept a list such as [1, 3, 160, 160]."""
    if is_shape and isinstance(node, yaml.SequenceNode):
        return "x".join(_get_text(item) for item in node.value)
    if not isinstance(node, yaml.ScalarNode):
        raise ModelError("expected a single value, not a list or a mapping")
    return str(node.value).strip()
