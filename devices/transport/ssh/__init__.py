"""Starts a remote process through paramiko, following the user's OpenSSH configuration."""

import contextlib
import logging
import shlex
from collections.abc import Sequence
from functools import partial

import paramiko

from devices.errors import DeviceError
from devices.inventory import Device
from devices.prompts import Prompts
from devices.transport.pipe import Pipe
from devices.transport.ssh.config import SshHost, resolve_route
from devices.transport.ssh.connection import CONNECTION_ERRORS, SshConnection
from devices.transport.ssh.host_keys import KnownHosts
from devices.transport.ssh.login import log_in
from devices.transport.ssh.pipe import SshPipe

# paramiko logs a traceback for every failure, which this package reports as a one-line DeviceError.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False

# The login shell receives only this command: fish and tcsh quote differently, and Dropbear rejects long commands.
LOGIN_COMMAND = "exec sh"


def start_remote_process(device: Device, argv: Sequence[str], prompts: Prompts) -> Pipe:
    """Log in to `device` and start `argv`.

    The caller must not send data before the process has written output, because until then sh may consume stdin.
    """
    connection = SshConnection()
    try:
        transport = None
        for host in resolve_route(device):
            # The previous transport, if any, is the jump host through which `host` is reached.
            open_transport = partial(_open_verified_transport, connection, host, transport, device.name, prompts)
            transport = log_in(host, open_transport, connection, prompts)
        assert transport is not None
        return _start_process(connection, host, transport, argv)
    except BaseException:
        connection.close()
        raise


def _open_verified_transport(
    connection: SshConnection,
    host: SshHost,
    jump_transport: paramiko.Transport | None,
    device_name: str,
    prompts: Prompts,
) -> paramiko.Transport:
    """Return a transport with a verified host key. Login requires one, so no secret reaches an unverified host."""
    known_hosts = KnownHosts(host)
    transport = connection.open_transport(host, jump_transport, known_hosts.get_key_algorithms())
    known_hosts.verify_key(transport.server_key, device_name, prompts)
    return transport


def _start_process(
    connection: SshConnection, host: SshHost, transport: paramiko.Transport, argv: Sequence[str]
) -> Pipe:
    with connection.enforce_timeout(host, "starting a command"):
        try:
            channel = transport.open_session()
            channel.exec_command(LOGIN_COMMAND)
        except CONNECTION_ERRORS:
            raise DeviceError(
                f"{host} accepted the login but refused to run a command. Check that the account has shell access"
            ) from None
        pipe = SshPipe(channel, connection)
        with contextlib.suppress(DeviceError):  # a shell that has already exited reports the cause on stderr
            pipe.send(_build_exec_line(argv))
    return pipe


def _build_exec_line(argv: Sequence[str]) -> bytes:
    program, *arguments = argv
    quoted_program = '"$HOME"' + shlex.quote(program[1:]) if program.startswith("~/") else shlex.quote(program)
    return f"exec {quoted_program} {shlex.join(arguments)}\n".encode()
