"""Parses SSH destinations: host, user@host, user@host:2222 and ssh://user@[::1]:2222."""

import re
from typing import NamedTuple

# ssh passes host and user names to a shell (ProxyCommand, Match exec), so shell metacharacters are excluded.
HOST_PATTERN = re.compile(r"[\w:][\w.:%+-]*")
USER_PATTERN = re.compile(r"\w(?:[\w.@+-]|\\\w)*")  # allows domain accounts such as me@corp and CORP\me
MAX_PORT = 65535


class SshAddress(NamedTuple):
    user: str | None
    host: str
    port: int | None

    @property
    def destination(self) -> str:
        return f"{self.user}@{self.host}" if self.user else self.host


def parse_port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) <= MAX_PORT):
        raise ValueError(f"must be a port number from 1 to {MAX_PORT}")
    return int(text)


def parse_address(text: str) -> SshAddress:
    """Parse `text` or raise ValueError. The message never quotes `text`, which may contain a password."""
    user, separator, host_and_port = text.removeprefix("ssh://").rpartition("@")
    if ":" in user:
        raise ValueError("must not contain a password: write user@host")
    port_match = re.fullmatch(r"\[(.*)\](?::(.*))?", host_and_port) or re.fullmatch(r"([^:]*):([^:]*)", host_and_port)
    host, port = port_match.groups() if port_match else (host_and_port, None)
    if not HOST_PATTERN.fullmatch(host) or (separator and not USER_PATTERN.fullmatch(user)):
        raise ValueError("must be user@host or an SSH alias, without options, spaces, quotes or shell characters")
    return SshAddress(user or None, host, None if port is None else parse_port(port))
