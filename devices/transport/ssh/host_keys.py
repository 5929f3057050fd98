"""Verifies host keys against known_hosts files. paramiko's parser fails at the first line with an @ marker."""

import base64
import hashlib
import hmac
import os
import re
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from devices.errors import DeviceError
from devices.prompts import Prompts
from devices.transport.ssh.config import SSH_PORT, SshHost
from devices.transport.ssh.secrets import TERMINAL_LOCK

AUTHORITY_MARKER, REVOKED_MARKER = "@cert-authority", "@revoked"
# The algorithms that paramiko supports, in order of preference, with their key types in known_hosts.
KEY_TYPE_BY_ALGORITHM = {
    **{name: name for name in ("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521")},
    "rsa-sha2-512": "ssh-rsa",
    "rsa-sha2-256": "ssh-rsa",
}


class KnownHostsEntry(NamedTuple):
    marker: str
    hosts_field: str
    key_type: str
    key: str  # base64
    path: Path
    line_number: int


class KnownHosts:
    """The known_hosts entries that apply to one host."""

    def __init__(self, host: SshHost) -> None:
        self._host = host
        self._hostname = (host.key_alias or host.hostname).lower()
        self._lookup_name = (
            self._hostname if host.key_alias or host.port == SSH_PORT else f"[{self._hostname}]:{host.port}"
        )
        self._load_entries()

    def get_key_algorithms(self) -> list[str]:
        """Return the host key algorithms to request, known types first: the server presents only one of its keys."""
        known_key_types = {entry.key_type for entry in self._key_entries}
        key_algorithms = sorted(
            KEY_TYPE_BY_ALGORITHM, key=lambda name: KEY_TYPE_BY_ALGORITHM[name] not in known_key_types
        )
        return [f"{name}-cert-v01@openssh.com" for name in key_algorithms if self._authority_keys] + key_algorithms

    def verify_key(self, key: paramiko.PKey, device_name: str, prompts: Prompts) -> None:
        """Raise DeviceError unless `key` is known, has a valid certificate, or is accepted by the user."""
        if self._is_trusted(key):
            return
        if prompts.trust is None:
            raise DeviceError(
                f"the host key of {self._host} is unknown ({key.get_name()} {key.fingerprint}). "
                f"Run `bench devices trust {shlex.quote(device_name)}` to check and accept it"
            )
        with TERMINAL_LOCK:
            self._load_entries()  # another thread may have just saved this host's key
            if self._is_trusted(key):
                return
            if not prompts.trust(self._lookup_name, key.fingerprint):
                raise DeviceError(f"the host key of {self._host} was not accepted, so no credentials were sent")
            self._save_key(key)

    def _load_entries(self) -> None:
        entries = [
            entry for path in self._host.known_hosts + self._host.system_known_hosts for entry in _read_entries(path)
        ]
        self._revoked_entries = [entry for entry in entries if entry.marker == REVOKED_MARKER]
        self._exact_entries = [
            entry
            for entry in entries
            if not entry.marker and _matches_hosts_field(entry.hosts_field, self._lookup_name)
        ]
        # As in ssh, fall back to the host name without the port.
        self._key_entries = self._exact_entries or [
            entry for entry in entries if not entry.marker and _matches_hosts_field(entry.hosts_field, self._hostname)
        ]
        self._authority_keys = {
            entry.key
            for entry in entries
            if entry.marker == AUTHORITY_MARKER
            and any(_matches_hosts_field(entry.hosts_field, name) for name in (self._lookup_name, self._hostname))
        }

    def _is_trusted(self, key: paramiko.PKey) -> bool:
        """Return True if `key` is trusted and False if it is unknown. Raise DeviceError if it is invalid or changed."""
        certificate = key.public_blob
        self._reject_revoked_key(key.get_name(), key.get_base64())
        certificate_error = (
            self._find_certificate_error(certificate.key_type, base64.b64encode(certificate.key_blob).decode())
            if certificate
            else None
        )
        if (certificate and not certificate_error) or any(entry.key == key.get_base64() for entry in self._key_entries):
            return True
        if self._exact_entries:
            old_entry = self._exact_entries[0]
            raise DeviceError(
                f"the host key of {self._host} has changed: {key.fingerprint} does not match "
                f"{old_entry.path}:{old_entry.line_number}. "
                "This may be another machine. If you reinstalled it, run "
                f"`{shlex.join(['ssh-keygen', '-R', self._lookup_name, '-f', str(old_entry.path)])}` and trust it again"
            )
        if certificate_error:
            raise DeviceError(
                f"the host certificate of {self._host} {certificate_error}. Ask its administrator for a new one"
            )
        return False

    def _find_certificate_error(self, key_type: str, blob: str) -> str | None:
        try:
            certificate = serialization.load_ssh_public_identity(f"{key_type} {blob}".encode())
            if not isinstance(certificate, serialization.SSHCertificate):
                return "is not a certificate"
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return "has no valid signature"
        signer = certificate.signature_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        signer_key_type, signer_key = signer.decode().split()
        self._reject_revoked_key(signer_key_type, signer_key)
        self._reject_revoked_key(key_type, blob)
        principals = [name.decode(errors="replace") for name in certificate.valid_principals]
        if signer_key not in self._authority_keys:
            return "is signed by an authority that known_hosts does not list for this host"
        if certificate.type != serialization.SSHCertificateType.HOST or certificate.critical_options:
            return "is not a plain host certificate"
        if principals and not any(_matches_pattern(name, self._hostname) for name in principals):
            return f"does not list the principal {self._hostname}"
        if not certificate.valid_after <= time.time() < certificate.valid_before:
            return "has expired or is not valid yet"
        return None

    def _reject_revoked_key(self, key_type: str, key: str) -> None:
        locations = [f"{entry.path}:{entry.line_number}" for entry in self._revoked_entries if entry.key == key]
        if self._host.revoked_keys and _is_in_revocation_file(self._host.revoked_keys, key_type, key):
            locations.append(str(self._host.revoked_keys))
        if locations:
            raise DeviceError(
                f"the host key of {self._host}, or its authority, is revoked in {locations[0]}. Generate a new host key"
            )

    def _save_key(self, key: paramiko.PKey) -> None:
        if not self._host.known_hosts or str(self._host.known_hosts[0]) == os.devnull:
            raise DeviceError("the SSH configuration has no known_hosts file. Set `known_hosts` in the inventory")
        path = self._host.known_hosts[0]
        is_hashed = any(entry.hosts_field.startswith("|") for entry in _read_entries(path))
        name = paramiko.HostKeys.hash_host(self._lookup_name) if is_hashed else self._lookup_name
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            separator = "\n" if path.exists() and path.read_bytes()[-1:] not in (b"", b"\n") else ""
            with path.open("ab") as file:
                file.write(f"{separator}{name} {key.get_name()} {key.get_base64()}\n".encode())
        except OSError as error:
            raise DeviceError(
                f"cannot save the host key in {path}: {error.strerror}. Check the file permissions"
            ) from None


def _read_entries(path: Path) -> list[KnownHostsEntry]:
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:  # the file may contain a revocation, so it cannot be skipped
        raise DeviceError(f"cannot read {path}: {error.strerror}. Check the file permissions") from None
    matches = (re.match(r"\s*(?:(@\S+)\s+)?([^#@\s]\S*)\s+(\S+)\s+(\S+)", line) for line in text.split("\n"))
    return [
        KnownHostsEntry(match[1] or "", match[2], match[3], match[4], path, line_number)
        for line_number, match in enumerate(matches, 1)
        if match
    ]


def _matches_hosts_field(hosts_field: str, name: str) -> bool:
    """Return True if `hosts_field`, a salted hash or a list of patterns, matches `name`."""
    if hosts_field.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts_field[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), hashlib.sha1) == digest
    matching_patterns = [
        pattern for pattern in hosts_field.split(",") if _matches_pattern(pattern.removeprefix("!"), name)
    ]
    return bool(matching_patterns) and not any(pattern.startswith("!") for pattern in matching_patterns)


def _matches_pattern(pattern: str, name: str) -> bool:
    """Return True if `name` matches `pattern`. Only * and ? are wildcards; fnmatch would misparse [host]:port."""
    if "*" not in pattern and "?" not in pattern:
        return pattern.lower() == name
    return bool(re.fullmatch(re.escape(pattern.lower()).replace(r"\*", ".*").replace(r"\?", "."), name))


def _is_in_revocation_file(path: Path, key_type: str, key: str) -> bool:
    """Return True if `key` is in the RevokedHostKeys file `path`: public keys, or a binary KRL for ssh-keygen."""
    try:
        content = path.read_bytes()
        if not content.startswith(b"SSHKRL"):
            return key.encode() in content.split()
        with tempfile.TemporaryDirectory() as temp_directory:
            public_key_path = Path(temp_directory, "key.pub")
            public_key_path.write_text(f"{key_type} {key}\n")
            return (
                subprocess.run(["ssh-keygen", "-Q", "-f", path, public_key_path], capture_output=True).returncode != 0
            )
    except OSError as error:
        raise DeviceError(
            f"cannot check RevokedHostKeys {path}: {error.strerror}. Correct the SSH configuration"
        ) from None
