"""Owns the sockets, transports and proxy process of an SSH connection, and the timeout of each connection stage."""

import contextlib
import queue
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paramiko

from devices.errors import DeviceError
from devices.transport.ssh.config import SshHost
from devices.transport.ssh.proxy import ProxyProcess

STAGE_TIMEOUT_SECONDS = 15.0  # a loaded Pi on weak Wi-Fi responds within a few seconds
CONNECTION_ERRORS = (paramiko.SSHException, OSError, EOFError)


class SshTransport(paramiko.Transport):
    """Requests host keys in the order of `key_algorithms`. paramiko lists certificates last and never gets one."""

    key_algorithms: Sequence[str] = ()
    server_key: paramiko.PKey

    @property
    def preferred_keys(self) -> Sequence[str]:
        return self.key_algorithms

    def run(self) -> None:
        # paramiko's cleanup raises if a jump host disconnected first, and its socket error handler raises
        # IndexError for an error without errno. Either would print a traceback from this thread.
        with contextlib.suppress(*CONNECTION_ERRORS, IndexError):
            super().run()
        with contextlib.suppress(*CONNECTION_ERRORS):
            self.close()


class SshConnection:
    """Several paramiko calls block without a timeout, so this class interrupts them by closing the socket."""

    def __init__(self) -> None:
        self._close_callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._timer: threading.Timer | None = None
        self._has_timed_out = False

    def open_transport(
        self, host: SshHost, jump_transport: paramiko.Transport | None, key_algorithms: Sequence[str]
    ) -> SshTransport:
        """Connect to `host` and exchange keys. The caller must verify `server_key` of the returned transport."""
        proxy = None
        stream: socket.socket | paramiko.Channel
        if jump_transport:
            stream = self._open_tunnel(host, jump_transport)
        elif host.proxy_command:
            proxy = ProxyProcess(host.proxy_command)
            stream = proxy.socket
            self._register_close_callback(proxy.close)
        else:
            stream = _connect_socket(host)
        if isinstance(stream, socket.socket):
            self._register_close_callback(partial(_close_socket, stream))
        transport = SshTransport(stream)
        transport.key_algorithms = key_algorithms
        # enforce_timeout expires before these timeouts, and excludes the time spent at a prompt.
        transport.banner_timeout = transport.handshake_timeout = 2 * STAGE_TIMEOUT_SECONDS
        transport.auth_timeout = None  # type: ignore[assignment]
        self._register_close_callback(transport.close)
        with self.enforce_timeout(host, "waiting for the SSH handshake"):
            try:
                transport.start_client()
                transport.server_key = transport.get_remote_server_key()
            except (*CONNECTION_ERRORS, ValueError) as error:
                raise DeviceError(_describe_handshake_failure(host, error, proxy)) from None
        return transport

    @contextlib.contextmanager
    def enforce_timeout(self, host: SshHost, stage: str) -> Iterator[None]:
        """Close the connection and raise DeviceError if the block exceeds STAGE_TIMEOUT_SECONDS."""
        self._start_timer()
        try:
            yield
        except DeviceError:
            if not self._has_timed_out:
                raise
        finally:
            self._stop_timer()
        if self._has_timed_out:
            raise DeviceError(
                f"{host} timed out after {STAGE_TIMEOUT_SECONDS:g} s while {stage}. "
                "Check the port, the network and the machine's load"
            )

    @contextlib.contextmanager
    def pause_timeout(self) -> Iterator[None]:
        """Stop the timer during the block, so that time spent at a prompt does not cause a timeout."""
        self._stop_timer()
        yield
        self._start_timer()

    def close(self) -> None:
        """Close the outermost resource first: once the socket is closed, no channel can block on the peer."""
        with self._lock:
            self._is_closed = True
            for close in self._close_callbacks:
                with contextlib.suppress(*CONNECTION_ERRORS):
                    close()
            self._close_callbacks.clear()

    def _register_close_callback(self, close: Callable[[], None]) -> None:
        with self._lock:
            self._close_callbacks.append(close)
        if self._is_closed:
            self.close()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(STAGE_TIMEOUT_SECONDS, self._handle_timeout)
        self._timer.daemon = True
        self._timer.start()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _handle_timeout(self) -> None:
        self._has_timed_out = True
        self.close()

    def _open_tunnel(self, host: SshHost, jump_transport: paramiko.Transport) -> paramiko.Channel:
        with self.enforce_timeout(host, "connecting from its jump host"):
            try:
                return jump_transport.open_channel("direct-tcpip", (host.hostname, host.port), ("127.0.0.1", 0))
            except CONNECTION_ERRORS as error:
                reason = error.text if isinstance(error, paramiko.ChannelException) else "connection lost"
                raise DeviceError(
                    f"cannot reach {host} from its jump host ({reason}). "
                    "Check that the jump host can reach this address and has AllowTcpForwarding enabled"
                ) from None


def _close_socket(stream: socket.socket) -> None:
    with stream:
        stream.shutdown(socket.SHUT_RDWR)


def _describe_handshake_failure(host: SshHost, error: Exception, proxy: ProxyProcess | None) -> str:
    if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
        return f"{host} shares no SSH algorithm with paramiko ({error}). Allow a common one in its SSH server"
    if proxy:
        reason = proxy.get_stderr_tail() or "no SSH banner was received"
        return f"the ProxyCommand for {host} failed: {reason}. Test the command with ssh"
    return (
        f"{host} closed the connection or is not an SSH server. "
        "Check the port, and whether the server is overloaded or has banned this client"
    )


def _resolve_addresses(host: SshHost) -> Sequence[tuple[Any, ...]]:
    """Return the socket addresses of `host`. getaddrinfo cannot be interrupted, so it runs in a daemon thread."""
    result_queue: queue.SimpleQueue[Sequence[tuple[Any, ...]]] = queue.SimpleQueue()

    def look_up_host() -> None:
        try:
            result_queue.put(socket.getaddrinfo(host.hostname, host.port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            result_queue.put([])

    threading.Thread(target=look_up_host, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        if addresses := result_queue.get(timeout=STAGE_TIMEOUT_SECONDS):
            return addresses
    alias_hint = "" if shutil.which("ssh") else ". SSH aliases need OpenSSH's client, which is not installed"
    raise DeviceError(
        f"cannot resolve the name {host.hostname}. Check its spelling and that the machine is on, "
        f"or use its IP address{alias_hint}"
    )


def _connect_socket(host: SshHost) -> socket.socket:
    addresses = _resolve_addresses(host)
    errors: list[OSError] = []
    for family, socket_type, protocol, _, address in addresses:
        try:
            with contextlib.ExitStack() as cleanup_stack:
                stream = cleanup_stack.enter_context(socket.socket(family, socket_type, protocol))
                # An unreachable IPv6 address must leave time for IPv4.
                stream.settimeout(STAGE_TIMEOUT_SECONDS / len(addresses))
                stream.connect(address)
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                cleanup_stack.pop_all()
                return stream
        except OSError as error:
            errors.append(error)
    if any(isinstance(error, ConnectionRefusedError) for error in errors):
        raise DeviceError(f"{host} refused the connection. Check the port, and that SSH is enabled on the machine")
    reason = errors[-1].strerror or "timed out"
    raise DeviceError(f"cannot reach {host}: {reason}. Check that the machine is on and on this network")
