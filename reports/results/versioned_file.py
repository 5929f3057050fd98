"""Loading of JSON files that have top-level `format` and `version` keys."""

import codecs
import gc
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from reports.errors import ResultsError
from reports.results.records import Record

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class _FileHeader(Record):
    format: object = None
    version: object = None


def load_versioned_file(path: Path, schema: type[SchemaT], description: str, command: str) -> SchemaT:
    """Parse `path` as `schema`, whose `format` and `version` defaults identify the supported format.

    Raises ResultsError if the file is unreadable, invalid, of another format or of a newer version. The message
    uses `description` ("results file") and the `command` that writes such files ("bench run").
    """
    remedy = f"Specify a file that `{command}` wrote."
    content = _read_content(path, remedy)
    gc.disable()  # parsing allocates many objects and no garbage; collection would double the time
    try:
        document = schema.model_validate_json(content)
    except ValidationError as error:
        _validate_header(path, content, schema, description, remedy)
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"]))
        raise ResultsError(
            f"{path} is damaged at {location}: {detail['msg']}. Restore it or run `{command}` again."
        ) from error
    finally:
        gc.enable()
    header = document.model_dump(include={"format", "version"}, exclude_unset=True)
    if header != {key: schema.model_fields[key].default for key in ("format", "version")}:
        _validate_header(path, content, schema, description, remedy)
    return document


def has_format(path: Path, schema: type[BaseModel]) -> bool:
    """Return True if `path` is a file with the `format` of `schema`, in any version."""
    if not path.is_file():
        return False
    try:
        header = _FileHeader.model_validate_json(_read_content(path, "Check the file's permissions."))
    except ValidationError:
        return False
    return bool(header.format == schema.model_fields["format"].default)


def _read_content(path: Path, remedy: str) -> bytes:
    try:
        with path.open("rb") as file:
            prefix = file.read(4096).removeprefix(codecs.BOM_UTF8)
            # A model or archive passed by mistake can be very large, so read the rest only if it can be JSON.
            return prefix + file.read() if prefix.lstrip()[:1] in (b"{", b"[", b"") else prefix
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}. {remedy}") from error


def _validate_header(path: Path, content: bytes, schema: type[BaseModel], description: str, remedy: str) -> None:
    """Raise ResultsError unless `content` is JSON with the format of `schema` and a supported version."""
    try:
        header = _FileHeader.model_validate_json(content)
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["type"] == "json_invalid":
            cause = detail["msg"].removeprefix("Invalid JSON: ")
            raise ResultsError(f"{path} is not JSON in UTF-8, or is truncated ({cause}). {remedy}") from error
        header = _FileHeader()
    expected_format, max_version = (schema.model_fields[key].default for key in ("format", "version"))
    if header.format != expected_format or not isinstance(header.version, int) or header.version < 1:
        raise ResultsError(f"{path} is not an edge-bench {description}. {remedy}")
    if header.version > max_version:
        raise ResultsError(
            f"{path} has the newer format version {header.version}; this edge-bench reads version {max_version}. "
            "Upgrade edge-bench."
        )
