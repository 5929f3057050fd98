"""Resolves a device to its SSH hosts. `ssh -G` reads the configuration, because paramiko parses it incorrectly."""

import getpass
import os
import re
import shutil
import socket
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from devices.errors import DeviceError
from devices.inventory import Device
from devices.inventory.address import HOST_PATTERN, USER_PATTERN, SshAddress, parse_address
from devices.prompts import PASSPHRASE_VARIABLE, PASSWORD_VARIABLE

SSH_PORT = 22
MAX_JUMP_HOSTS = 8  # a longer ProxyJump chain is treated as a loop
RESOLVE_TIMEOUT_SECONDS = 15  # Match exec and CanonicalizeHostname can block
METHOD_OPTIONS = {
    "publickey": "pubkeyauthentication",
    "password": "passwordauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
}

SshOptions = defaultdict[str, list[str]]


@dataclass(frozen=True)
class SshHost:
    """An SSH server and its login settings."""

    hostname: str
    port: int
    user: str
    key_alias: str | None
    known_hosts: tuple[Path, ...]  # a newly trusted key is appended to the first file
    system_known_hosts: tuple[Path, ...]
    revoked_keys: Path | None
    identities: tuple[Path, ...]
    identities_only: bool
    certificates: tuple[Path, ...]
    agent: str | None  # socket path; empty for the system default agent, None for no agent
    methods: frozenset[str]
    proxy_command: str | None
    jumps: tuple[str, ...]
    is_jump: bool = False

    def __str__(self) -> str:
        location = self.hostname if self.port == SSH_PORT else f"{self.hostname} port {self.port}"
        return f"the jump host {location}" if self.is_jump else location


def resolve_route(device: Device) -> list[SshHost]:
    """Return the jump hosts of `device` in connection order, followed by its own host."""
    for setting_name, path in (("ssh_config", device.ssh_config), ("identity_file", device.identity_file)):
        if path and not os.path.isfile(path):
            raise DeviceError(f"the {setting_name} {path} is missing. Correct it in the inventory")
    address = _parse_destination(device.ssh or "", "`ssh`")
    target = _resolve_host(address._replace(port=device.port or address.port), device.ssh_config)
    if device.identity_file:
        target = replace(target, identities=(device.identity_file,), identities_only=True)
    inventory_known_hosts = (device.known_hosts,) if device.known_hosts else ()
    hosts = [replace(target, known_hosts=inventory_known_hosts or target.known_hosts)]
    while hosts[0].jumps:  # as in ssh, only the first host of a chain uses its own ProxyJump
        jumps = [_resolve_host(_parse_destination(jump, "ProxyJump"), device.ssh_config) for jump in hosts[0].jumps]
        hosts[:0] = [
            replace(jump, is_jump=True, known_hosts=inventory_known_hosts + jump.known_hosts) for jump in jumps
        ]
        if len(hosts) > MAX_JUMP_HOSTS + 1:
            raise DeviceError(f"ProxyJump forms a loop at {hosts[0]}. Set `ProxyJump none` for that host")
    return hosts


def get_environment_without_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in (PASSWORD_VARIABLE, PASSPHRASE_VARIABLE)}


def _parse_destination(text: str, setting_name: str) -> SshAddress:
    try:
        return parse_address(text)
    except ValueError as error:
        raise DeviceError(f"{setting_name} {error}") from None


def _resolve_host(address: SshAddress, config_path: Path | None) -> SshHost:
    options = (
        _query_ssh_options(address, config_path) if shutil.which("ssh") else _get_default_options(address, config_path)
    )
    first_values = {name: values[0] for name, values in options.items() if values[0] != "none"}
    tokens = {
        "%": "%",
        "d": str(Path.home()),
        "h": first_values["hostname"],
        "k": first_values.get("hostkeyalias", address.host),
        "l": socket.gethostname(),
        "L": socket.gethostname().partition(".")[0],
        "n": address.host,
        "p": first_values["port"],
        "r": first_values["user"],
        "u": getpass.getuser(),
    }
    proxy_command, revoked_keys = first_values.get("proxycommand"), first_values.get("revokedhostkeys")
    if proxy_command and not (
        HOST_PATTERN.fullmatch(tokens["h"])
        and HOST_PATTERN.fullmatch(tokens["k"])
        and USER_PATTERN.fullmatch(tokens["r"])
    ):
        raise DeviceError(
            f"the host or user name of {address.host} has shell metacharacters, which ProxyCommand would execute. "
            "Remove them"
        )
    return SshHost(
        hostname=first_values["hostname"],
        port=int(first_values["port"]),
        user=first_values["user"],
        key_alias=first_values.get("hostkeyalias"),
        known_hosts=_split_paths(first_values.get("userknownhostsfile", "")),
        system_known_hosts=_split_paths(first_values.get("globalknownhostsfile", "")),
        revoked_keys=_expand_path(revoked_keys, tokens) if revoked_keys else None,
        identities=tuple(_expand_path(text, tokens) for text in options["identityfile"] if text != "none"),
        identities_only=first_values.get("identitiesonly") == "yes",
        certificates=tuple(_expand_path(text, tokens) for text in options["certificatefile"]),
        agent=_resolve_agent_socket(*options["identityagent"]),
        methods=frozenset(name for name, key in METHOD_OPTIONS.items() if first_values.get(key) not in ("no", "false")),
        proxy_command=_expand_tokens(proxy_command, tokens) if proxy_command else None,
        jumps=tuple(first_values["proxyjump"].split(",")) if "proxyjump" in first_values else (),
    )


def _query_ssh_options(address: SshAddress, config_path: Path | None) -> SshOptions:
    command = ["ssh", "-G", "-T"]
    for flag, value in (("-F", config_path), ("-l", address.user), ("-p", address.port)):
        command += [flag, str(value)] if value else []
    try:
        process = subprocess.run(
            [*command, "--", address.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=RESOLVE_TIMEOUT_SECONDS,
            env=get_environment_without_secrets(),
        )
    except (OSError, subprocess.TimeoutExpired):
        raise DeviceError(f"`ssh -G {address.host}` did not finish. Run it manually to find the cause") from None
    if process.returncode:
        reason = "; ".join(process.stderr.decode(errors="replace").splitlines()[:2])
        raise DeviceError(f"ssh cannot use its configuration: {reason}. Correct the SSH configuration")
    options: SshOptions = defaultdict(list)
    for line in os.fsdecode(process.stdout).splitlines():
        name, _, text = line.partition(" ")
        options[name].append(text)
    return options


def _get_default_options(address: SshAddress, config_path: Path | None) -> SshOptions:
    """Return OpenSSH's default options for `address`, for a controller without the ssh program."""
    if config_path:
        raise DeviceError(
            f"reading {config_path} needs the `ssh` program. Install OpenSSH's client, or remove `ssh_config`"
        )
    return defaultdict(
        list,
        hostname=[address.host.lower()],
        port=[str(address.port or SSH_PORT)],
        user=[address.user or getpass.getuser()],
        userknownhostsfile=["~/.ssh/known_hosts"],
        identityfile=[f"~/.ssh/id_{key_type}" for key_type in ("ed25519", "ecdsa", "rsa")],
    )


def _expand_tokens(text: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda match: tokens.get(match[1], match[0]), text)


def _expand_path(text: str, tokens: dict[str, str]) -> Path:
    return Path(_expand_tokens(os.path.expandvars(os.path.expanduser(text)), tokens))


def _split_paths(text: str) -> tuple[Path, ...]:
    """Split the paths in `text`. ssh prints them unquoted, so a space is a separator only before a path prefix."""
    parts = re.split(r" (?=[/~]|\.\.?/|[A-Za-z]:[\\/]|__PROGRAMDATA__)", text)
    return tuple(Path(os.path.expanduser(part)) for part in parts if part)


def _resolve_agent_socket(setting: str = "SSH_AUTH_SOCK") -> str | None:
    if setting == "SSH_AUTH_SOCK":
        return os.environ.get(setting, "")
    if setting.startswith("$"):
        return os.environ.get(setting[1:]) or None
    return None if setting == "none" else os.path.expanduser(setting)
