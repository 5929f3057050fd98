"""Loads the user's keys for a host from key files, certificates and the SSH agent."""

import base64
import contextlib
import copy
import os
import socket
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob, UnknownKeyType

from devices.prompts import PASSPHRASE_VARIABLE, Prompts
from devices.transport.ssh.config import SshHost
from devices.transport.ssh.secrets import iterate_secrets

AGENT_TIMEOUT_SECONDS = 5  # listing keys is fast, but a disconnected forwarded agent never responds
OPENSSH_MAGIC = b"openssh-key-v1\0"
KEY_PARSE_ERRORS = (ValueError, paramiko.SSHException, UnknownKeyType, UnsupportedAlgorithm)

NamedKey = tuple[str, paramiko.PKey]


def iterate_keys(host: SshHost, prompts: Prompts, failure_reasons: list[str]) -> Generator[NamedKey, None, None]:
    """Yield the keys to offer to `host`, with display names, and append load errors to `failure_reasons`.

    Encrypted keys come last, so that a passphrase is requested only if all other keys fail.
    """
    with _open_agent_keys(host, failure_reasons) as agent_keys:
        encrypted_paths = []
        for path in filter(os.path.exists, host.identities):
            public_key = _read_public_key(path)
            matching_agent_keys = [key for key in agent_keys if key.asbytes() == public_key]
            agent_keys = [key for key in agent_keys if key.asbytes() != public_key]
            try:
                for key in matching_agent_keys or _load_unencrypted_key(path, failure_reasons):
                    yield from _iterate_key_variants(path, key, host)
            except TypeError:  # cryptography raises TypeError for an encrypted key
                encrypted_paths.append(path)
        if not host.identities_only:
            yield from (("the agent's keys", key) for key in agent_keys)
        for path in encrypted_paths:
            for key in _load_encrypted_key(path, prompts, failure_reasons):
                yield from _iterate_key_variants(path, key, host)


def _read_private_key(path: Path, passphrase: bytes | None) -> paramiko.PKey:
    try:
        return paramiko.PKey.from_path(path, passphrase)  # type: ignore[arg-type]  # annotated str, needs bytes
    except paramiko.SSHException:
        # paramiko cannot parse PKCS#8, nor half of the ECDSA keys that have an empty comment.
        data = path.read_bytes()
        load_key = serialization.load_ssh_private_key if b"OPENSSH" in data else serialization.load_pem_private_key
        key = load_key(data, passphrase)
        if isinstance(key, rsa.RSAPrivateKey):
            return paramiko.RSAKey(key=key)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return paramiko.ECDSAKey(vals=(key, key.public_key()))
        raise


def _load_unencrypted_key(path: Path, failure_reasons: list[str]) -> list[paramiko.PKey]:
    try:
        return [_read_private_key(path, None)]
    except OSError as error:
        failure_reasons.append(f"cannot read {path}: {error.strerror}")
    except KEY_PARSE_ERRORS:
        failure_reasons.append(f"{path} is not a private key in OpenSSH's format (use the private key or ssh-add)")
    return []


def _load_encrypted_key(path: Path, prompts: Prompts, failure_reasons: list[str]) -> list[paramiko.PKey]:
    failure_reason = f"{path} needs a passphrase (use a terminal or ssh-add, or set {PASSPHRASE_VARIABLE})"
    for passphrase in iterate_secrets(f"Passphrase for {path}", PASSPHRASE_VARIABLE, prompts):
        try:
            return [_read_private_key(path, os.fsencode(passphrase))]
        except ValueError:
            failure_reason = f"wrong passphrase for {path}"
        except KEY_PARSE_ERRORS:
            failure_reason = f"{path} has a key type that requires the SSH agent (use ssh-add)"
            break
    failure_reasons.append(failure_reason)
    return []


def _iterate_key_variants(path: Path, key: paramiko.PKey, host: SshHost) -> Iterator[NamedKey]:
    """Yield `key` with each matching certificate, then without one: a server may accept either form."""
    if isinstance(key, paramiko.AgentKey) and key.public_blob:
        yield str(path), key
        return
    for certificate_path in dict.fromkeys((*host.certificates, Path(f"{path}-cert.pub"))):
        try:
            certificate = PublicBlob.from_file(str(certificate_path))
        except (OSError, *KEY_PARSE_ERRORS):
            continue
        # A certificate contains its key's fields, after its own type and nonce.
        key_fields = paramiko.Message(key.asbytes())
        key_fields.get_binary()
        if key_fields.get_remainder() in certificate.key_blob:
            yield str(certificate_path), _copy_with_certificate(key, certificate)
    yield str(path), _copy_with_certificate(key, None)


def _copy_with_certificate(key: paramiko.PKey, certificate: PublicBlob | None) -> paramiko.PKey:
    # AgentKey delegates unknown attributes, which makes copy.copy recurse infinitely.
    key_copy = paramiko.AgentKey(key.agent, key.blob) if isinstance(key, paramiko.AgentKey) else copy.copy(key)
    key_copy.public_blob = certificate
    return key_copy


def _read_public_key(path: Path) -> bytes | None:
    """Return the public key of `path` without decrypting it. `path` may be a public key that selects an agent key."""
    for key_path in (path, Path(f"{path}.pub")):
        with contextlib.suppress(OSError, ValueError):
            text = key_path.read_text("ascii", errors="replace")
            if "BEGIN OPENSSH PRIVATE KEY" not in text:
                return PublicBlob.from_string(text).key_blob
            header = paramiko.Message(base64.b64decode(text.split("-----")[2]).removeprefix(OPENSSH_MAGIC))
            _cipher, _kdf, _salt, _count = (
                header.get_binary(),
                header.get_binary(),
                header.get_binary(),
                header.get_int(),
            )
            return header.get_binary()
    return None


class _SocketAgent(AgentSSH):
    """An agent client for any socket path. paramiko.Agent supports only SSH_AUTH_SOCK and has no timeout."""

    def __init__(self, connection: socket.socket, path: str) -> None:
        super().__init__()
        connection.settimeout(AGENT_TIMEOUT_SECONDS)
        connection.connect(path)
        self._connect(connection)  # type: ignore[attr-defined]
        connection.settimeout(4 * AGENT_TIMEOUT_SECONDS)  # signing may need user confirmation


@contextlib.contextmanager
def _open_agent_keys(host: SshHost, failure_reasons: list[str]) -> Iterator[list[paramiko.PKey]]:
    with contextlib.ExitStack() as stack:
        keys: tuple[paramiko.AgentKey, ...] = ()
        try:
            if sys.platform == "win32" and host.agent is not None:
                keys = stack.enter_context(contextlib.closing(paramiko.Agent())).get_keys()
            elif host.agent:
                keys = _SocketAgent(stack.enter_context(socket.socket(socket.AF_UNIX)), host.agent).get_keys()
        except (OSError, paramiko.SSHException):
            failure_reasons.append("the SSH agent does not respond (check `ssh-add -l`)")
        for key in keys:
            if inner_key := key.inner_key:  # type: ignore[attr-defined]
                key.public_blob = inner_key.public_blob  # otherwise paramiko drops the certificate
        yield list(keys)
