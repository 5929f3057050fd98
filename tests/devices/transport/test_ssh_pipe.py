"""Remote processes: login shells, standard streams and network faults."""

import contextlib
import hashlib
import json
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devices.errors import DeviceError
from devices.prompts import Prompts
from devices.transport.ssh import connection, start_remote_process
from tests.sshd import (
    LOOPBACK,
    Dropbear,
    Relay,
    Sshd,
    can_connect,
    get_login_error,
    run_remote_command,
    write_ssh_config,
)
from tests.support import ROOT

SPECIAL_ARGUMENTS = [
    "two words",
    "it's",
    '"q"',
    "$(touch ran)",
    "`touch ran`",
    "a\\b\\",
    "!1",
    "a\nb",
    "",
    "~/x",
    "é" * 20_000,
]
TIMEOUT_SECONDS = 10  # detects a hang; not a performance limit


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "box") as server:
        yield server


@contextlib.contextmanager
def start_script(device, script):
    with contextlib.closing(start_remote_process(device, ["sh", "-c", f"echo ready; {script}"], Prompts())) as pipe:
        assert pipe.receive() == b"ready\n"
        yield pipe


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def assert_large_send_fails(pipe):
    with pytest.raises(DeviceError, match="connection was lost"):
        pipe.send(bytes(50_000_000))


@pytest.mark.parametrize(("server_class", "shell"), [(Sshd, None), (Sshd, "fish"), (Sshd, "tcsh"), (Dropbear, "sh")])
def test_arguments_and_stdin_are_unchanged_for_every_shell_and_server(tmp_path, server_class, shell):
    with server_class(tmp_path, shell=shell) as server:
        (server.home / "my $(touch ran) 'python'").symlink_to(sys.executable)
        code = "import json, sys; print(json.dumps(sys.argv[1:]))"
        assert (
            json.loads(
                run_remote_command(server.create_device(), "~/my $(touch ran) 'python'", "-c", code, *SPECIAL_ARGUMENTS)
            )
            == SPECIAL_ARGUMENTS
        )
        with start_script(server.create_device(), "cat") as pipe:
            pipe.send(b"\0\xff\r\n")
            assert pipe.receive() == b"\0\xff\r\n"
    assert not list(tmp_path.rglob("ran"))


def test_bashrc_output_precedes_command_output(tmp_path):
    with Sshd(tmp_path, shell="bash") as server:
        (server.home / ".bashrc").write_text("echo Welcome; echo warning >&2\n")
        assert run_remote_command(server.create_device(), "echo", "answer") == "Welcome\nanswer"


def test_missing_program_is_named_in_stderr_tail(server):
    with contextlib.closing(start_remote_process(server.create_device(), ["python9"], Prompts())) as pipe:
        assert pipe.receive() == b""
        assert "python9" in pipe.get_stderr_tail()
        assert_large_send_fails(pipe)


def test_large_stderr_output_does_not_block_and_is_truncated(server):
    with start_script(server.create_device(), "head -c 5000000 /dev/zero >&2; echo final line >&2; echo done") as pipe:
        assert b"".join(iter(pipe.receive, b"")) == b"done\n"
        assert pipe.get_stderr_tail().endswith("final line")
        assert len(pipe.get_stderr_tail()) < 10_000


def test_large_upload_is_intact_across_rekeying(tmp_path):
    data = random.Random(0).randbytes(12_000_000)
    with Sshd(tmp_path, config="RekeyLimit 4M") as server:  # noqa: SIM117
        with start_script(server.create_device(), f"head -c {len(data)} | sha256sum") as pipe:
            pipe.send(data)
            assert pipe.receive().split()[0].decode() == hashlib.sha256(data).hexdigest()


def test_concurrent_connections_leak_no_threads(server):
    initial_threads = set(threading.enumerate())
    with ThreadPoolExecutor(20) as pool:
        outputs = list(
            pool.map(lambda index: run_remote_command(server.create_device(), "echo", str(index)), range(20))
        )
    assert outputs == [str(index) for index in range(20)]
    assert wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_close_sends_eof_to_remote_stdin(server):
    with start_script(server.create_device(), "cat; touch ~/ended"):
        assert not (server.home / "ended").exists()
    assert wait_until((server.home / "ended").exists)


def test_disconnect_during_upload_ends_send_and_receive(server):
    with Relay(server.port, cut_after=1_000_000) as relay:
        with start_script(server.create_device(port=relay.port), "cat >/dev/null") as pipe:
            assert_large_send_fails(pipe)
            assert pipe.receive() == b""
        assert can_connect(server, server.create_device(port=relay.port))


@pytest.mark.parametrize("route_config", ["direct", "ProxyJump jump", "ProxyCommand ssh -F {config} -W %h:%p jump"])
def test_close_unblocks_send_and_receive_if_peer_is_unresponsive(server, route_config):
    with ThreadPoolExecutor() as pool, Relay(server.port) as relay:
        device = server.create_device(port=relay.port)
        if route_config != "direct":
            device = server.create_device()
            jump_config = f"HostName {LOOPBACK}\nPort {relay.port}\nIdentityFile {server.key}"
            jump_config += f"\nUserKnownHostsFile {server.known_hosts}"
            write_ssh_config(
                server, f"Host jump\n{jump_config}\nHost {LOOPBACK}\n{route_config.format(config=server.ssh_config)}"
            )
        with start_script(device, "cat") as pipe:
            relay.mute()
            send_future, receive_future = pool.submit(assert_large_send_fails, pipe), pool.submit(pipe.receive)
            time.sleep(0.2)
            assert not send_future.done() and not receive_future.done()
            pool.submit(pipe.close).result(TIMEOUT_SECONDS)
            assert receive_future.result(TIMEOUT_SECONDS) == b""
            send_future.result(TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("upload_fraction", "stage"), [(0, "handshake"), (0.8, "logging in"), (0.95, "starting a command")]
)
def test_stalled_connection_times_out_at_every_stage(server, monkeypatch, upload_fraction, stage):
    with Relay(server.port) as relay, start_script(server.create_device(port=relay.port), "cat"):
        total_bytes = relay.uploaded_bytes
    monkeypatch.setattr(connection, "STAGE_TIMEOUT_SECONDS", 1.5 if upload_fraction else 0.2)
    with Relay(server.port, mute_after=upload_fraction * total_bytes) as relay:
        message = get_login_error(server.create_device(port=relay.port))
    assert "timed out" in message
    assert stage in message


def test_unresponsive_port_times_out(server, monkeypatch):
    monkeypatch.setattr(connection, "STAGE_TIMEOUT_SECONDS", 0.2)
    # A listener with a full backlog drops connection attempts, like a firewall.
    with (
        socket.create_server((LOOPBACK, 0), backlog=0) as full_listener,
        socket.create_connection(full_listener.getsockname()),
    ):
        assert "timed out" in get_login_error(server.create_device(port=full_listener.getsockname()[1]))


def test_blocked_name_lookup_times_out(server, monkeypatch):
    monkeypatch.setattr(connection, "STAGE_TIMEOUT_SECONDS", 0.2)
    release_event = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: release_event.wait())
    assert "cannot resolve" in get_login_error(server.create_device())
    release_event.set()


def test_non_ssh_port_gives_error_without_traceback(server):
    code = (
        "import sys; from pathlib import Path; from tests.sshd import Device, get_login_error;  "
        f"print(get_login_error(Device('a', '{LOOPBACK}', int(sys.argv[1]), ssh_config=Path(sys.argv[2]))))"
    )
    with socket.create_server((LOOPBACK, 0)) as http_listener:
        http_listener.settimeout(60)
        command = [sys.executable, "-c", code, str(http_listener.getsockname()[1]), server.ssh_config]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
            with http_listener.accept()[0] as client_socket:
                client_socket.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            stdout, stderr = child.communicate(timeout=60)
    assert "is not an SSH server" in stdout
    assert stderr == ""
