"""The encoding of messages between the controller, the supervisor and the workers.

A message is one line of JSON. In a request, the raw contents of its `bytes` values follow the line. A reply starts
with a random prefix, because login scripts and libraries write to the same stream.
"""

from __future__ import annotations

import json
from typing import IO, Any, Callable, ClassVar

HEARTBEAT_SECONDS = 2.0
# The device times out first, so that its lock is released before the controller reports the lost connection.
DEVICE_TIMEOUT_SECONDS = 12.0
CONTROLLER_TIMEOUT_SECONDS = 20.0

_TYPE_KEY, _SIZE_KEY = "$type", "$size"


class Message:
    """The base class of the dataclasses that can be encoded. Decoding instantiates no other class."""

    types: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Message.types[cls.__name__] = cls


def encode_request(request: Message) -> bytes:
    payloads: list[bytes] = []
    line = _encode_value(request, payloads).encode() + b"\n"
    return b"".join([line, *payloads])


def read_request(stream: IO[bytes]) -> object:
    """Return the next request. Raises EOFError at the end of the stream, even inside a request."""

    def read_payload(size: int) -> bytes:
        payload = stream.read(size)
        if len(payload) < size:
            raise EOFError
        return payload

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return _decode_value(line, read_payload)


def write_reply(stream: IO[bytes], prefix: str, reply: object) -> None:
    stream.write(f"\n{prefix}{_encode_value(reply, None)}\n".encode())
    stream.flush()


def is_reply(line: bytes, prefix: str) -> bool:
    """Return True if `line` is a complete reply, and not the output of another program."""
    return line.startswith(prefix.encode()) and line.endswith(b"\n")


def decode_reply(line: bytes, prefix: str) -> object:
    return _decode_value(line[len(prefix) :], None)


def _encode_value(value: object, payloads: list[bytes] | None) -> str:
    def to_json(item: object) -> object:
        if isinstance(item, Message):
            return {_TYPE_KEY: type(item).__name__, **vars(item)}
        if isinstance(item, bytes) and payloads is not None:
            payloads.append(item)
            return {_SIZE_KEY: len(item)}
        raise TypeError(f"cannot encode a value of type {type(item).__name__}")

    return json.dumps(value, default=to_json)


def _decode_value(text: bytes, read_payload: Callable[[int], bytes] | None) -> object:
    def from_json(fields: dict[str, Any]) -> object:
        if _TYPE_KEY in fields:
            message_type = Message.types[fields.pop(_TYPE_KEY)]
            return message_type(**{name: tuple(item) if type(item) is list else item for name, item in fields.items()})
        return read_payload(fields[_SIZE_KEY]) if read_payload and _SIZE_KEY in fields else fields

    return json.loads(text, object_hook=from_json)


def summarize_exception(error: BaseException) -> str:
    """Return the exception's message as one line of at most about 500 characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 500 else f"{text[:200]} ... {text[-300:]}"
