"""Authenticates to an SSH host and reports the cause of a failure, because paramiko's errors are misleading."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import paramiko

from devices.errors import DeviceError
from devices.prompts import PASSWORD_VARIABLE, Prompts
from devices.transport.ssh.config import SshHost
from devices.transport.ssh.connection import CONNECTION_ERRORS, SshConnection
from devices.transport.ssh.keys import iterate_keys
from devices.transport.ssh.secrets import MAX_PROMPT_ATTEMPTS, TERMINAL_LOCK, iterate_secrets

# sshd disconnects after six rejected keys, or two minutes at a prompt. This limit suffices for an agent with 30 keys.
MAX_CONNECTIONS = 7

TransportFactory = Callable[[], paramiko.Transport]
AuthRequest = Callable[[paramiko.Transport], list[str]]


def log_in(
    host: SshHost, open_transport: TransportFactory, connection: SshConnection, prompts: Prompts
) -> paramiko.Transport:
    """Return an authenticated transport to `host`. `open_transport` is called again if the server disconnects."""
    return _Authenticator(host, open_transport, connection, prompts).authenticate()


class _Authenticator:
    """Tries the authentication methods of one host, reconnecting when the server disconnects."""

    transport: paramiko.Transport

    def __init__(
        self, host: SshHost, open_transport: TransportFactory, connection: SshConnection, prompts: Prompts
    ) -> None:
        self.host, self.open_transport, self.connection, self.prompts = host, open_transport, connection, prompts
        self.connection_count = 0
        self.allowed_methods: list[str] = []  # the methods with which the server allows authentication to continue
        self.failure_reasons: list[str] = []

    def authenticate(self) -> paramiko.Transport:
        self.open_connection()
        self.send_request(lambda transport: transport.auth_none(self.host.user))
        untried_methods = {
            "publickey": self.try_keys,
            "password": self.try_passwords,
            "keyboard-interactive": self.try_keyboard_interactive,
        }
        while not self.transport.is_authenticated():
            method = next(
                (name for name in untried_methods if name in self.allowed_methods and name in self.host.methods), None
            )
            if method is None:
                raise self.create_login_error()
            if not untried_methods.pop(method)() and method == "password":
                untried_methods.pop("keyboard-interactive", None)  # it would prompt for the same password
        return self.transport

    def open_connection(self) -> None:
        self.connection_count += 1
        self.transport = self.open_transport()

    def create_login_error(self) -> DeviceError:
        if not self.allowed_methods:
            self.failure_reasons.append("the server disconnected (see its SSH log)")
        reasons = (
            "; ".join(self.failure_reasons)
            or f"the server accepts only {', '.join(self.allowed_methods)} (allow keys or passwords)"
        )
        return DeviceError(f"cannot log in to {self.host} as {self.host.user}: {reasons}")

    def send_request(self, request: AuthRequest) -> bool:
        """Return True if the server accepts `request`, even if it requires further authentication."""
        # A disconnect may be a rejection or a network failure. A retry on a new connection distinguishes them.
        return self.send_request_once(request) or (not self.transport.is_active() and self.send_request_once(request))

    def send_request_once(self, request: AuthRequest) -> bool:
        if not self.transport.is_active():
            if self.connection_count == MAX_CONNECTIONS:
                self.failure_reasons.append(
                    "the server disconnects repeatedly (set `identity_file` to the correct key)"
                )
                raise self.create_login_error()
            self.open_connection()
        with self.connection.enforce_timeout(self.host, "logging in"):
            try:
                self.allowed_methods = request(self.transport)
            except paramiko.BadAuthenticationType as error:
                self.allowed_methods = list(error.allowed_types)
                return False
            except CONNECTION_ERRORS:
                return False
        return True

    def try_keys(self) -> bool:
        rejected_names: list[str] = []
        is_accepted = False
        with contextlib.closing(iterate_keys(self.host, self.prompts, self.failure_reasons)) as keys:
            for name, key in keys:
                if self.offer_key(key):
                    is_accepted = True
                    if "publickey" not in self.allowed_methods:
                        return True
                else:
                    rejected_names.append(name)
        if rejected_names:
            names = ", ".join(dict.fromkeys(rejected_names))
            self.failure_reasons.append(
                f"key not authorized: {names} (check the user name, or add it with ssh-copy-id)"
            )
        elif not self.failure_reasons:
            self.failure_reasons.append("found no key to offer (set `identity_file`, or use ssh-add)")
        return is_accepted

    def offer_key(self, key: paramiko.PKey) -> bool:
        return self.send_request(lambda transport: transport.auth_publickey(self.host.user, key))

    def iterate_passwords(self) -> Iterator[str]:
        """Yield the passwords to try, then append the cause of the failure to `failure_reasons`."""
        # PASSWORD_VARIABLE holds the device's password, which must not be sent to a jump host.
        variable_name = None if self.host.is_jump else PASSWORD_VARIABLE
        failure_reason = (
            f"no password was provided (use a terminal, or {f'set {variable_name}' if variable_name else 'a key'})"
        )
        # Responses are cached by prompt, and hosts behind different tunnels can share an address.
        alias = f" ({self.host.key_alias})" if self.host.key_alias else ""
        for password in iterate_secrets(
            f"Password for {self.host.user} on {self.host}{alias}", variable_name, self.prompts
        ):
            yield password
            source = f" in {variable_name}" if variable_name and password == os.environ.get(variable_name) else ""
            failure_reason = f"wrong password{source} (check it and the user name)"
        self.failure_reasons.append(failure_reason)

    def try_passwords(self) -> bool:
        return any(map(self.send_password, self.iterate_passwords()))

    def send_password(self, password: str) -> bool:
        return self.send_request(lambda transport: transport.auth_password(self.host.user, password, fallback=False))

    def try_keyboard_interactive(self) -> bool:
        """Return True if the server accepts the responses to its prompts, usually for a password or a one-time code."""
        passwords = self.iterate_passwords()
        received_prompts: list[str] = []

        def answer_prompt(prompt: str) -> str:
            received_prompts.append(prompt)
            response = next(passwords, None) if _is_password_prompt(prompt) else self.prompt_for_code(prompt)
            if response is None:
                raise _NoResponseError  # disconnect: a dummy response would count as a failed login
            return response

        def answer_prompts(_title: str, _instructions: str, fields: list[tuple[str, bool]]) -> list[str]:
            with self.connection.pause_timeout():
                return [answer_prompt(prompt) for prompt, _echo in fields]

        with contextlib.suppress(_NoResponseError):
            for _ in range(MAX_PROMPT_ATTEMPTS + 2):  # plus the environment variable and a final round with no password
                received_prompts.clear()
                if self.send_request(lambda transport: transport.auth_interactive(self.host.user, answer_prompts)):
                    return True
                if not (received_prompts and all(map(_is_password_prompt, received_prompts))):
                    break
            self.failure_reasons.append("the server rejected the responses (check them and the user name)")
        return False

    def prompt_for_code(self, prompt: str) -> str | None:
        """Return the user's response to `prompt`, or None without a terminal. One-time codes are never cached."""
        text = "".join(filter(str.isprintable, prompt)).strip(": ")
        if self.prompts.secret is None:
            self.failure_reasons.append(f"the server prompts for {text!r} (use a terminal)")
            return None
        with TERMINAL_LOCK:
            return self.prompts.secret(f"{self.host} asks: {text}")


class _NoResponseError(Exception):
    """No response is available for a keyboard-interactive prompt."""


def _is_password_prompt(prompt: str) -> bool:
    return bool(re.search(r"passwor[dt]", prompt, re.IGNORECASE)) and not re.search(r"(?i)one-time|\bnew\b", prompt)
