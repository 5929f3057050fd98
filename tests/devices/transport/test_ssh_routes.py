"""Route resolution: SSH configuration, jump hosts and proxy commands."""

import shlex
import socket
import sys

import psutil
import pytest

from devices.inventory import Device
from devices.prompts import Prompts
from devices.transport.ssh import start_remote_process
from tests.sshd import LOOPBACK, Sshd, can_connect, find_free_port, get_login_error, read_public_key, write_ssh_config

NETCAT_SCRIPT = """
import os, socket, sys, threading
connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def forward_stdin():
    while data := os.read(0, 65536):
        connection.sendall(data)
threading.Thread(target=forward_stdin, daemon=True).start()
while data := connection.recv(65536):
    os.write(1, data)
threading.Event().wait()  # block until killed
"""


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "a box") as server:
        yield server


def format_host_block(name, server, extra_options=""):
    return (
        f"Host {name}\n HostName {LOOPBACK}\n Port {server.port}\n User {server.user}\n"
        f' IdentityFile "{server.key}"\n'
        f' UserKnownHostsFile "{server.directory}/no such" "{server.known_hosts}"\n{extra_options}\n'
    )


def test_alias_from_included_file_is_resolved(server):
    (server.directory / "more").write_text(format_host_block("lab", server))
    write_ssh_config(server, f'Include "{server.directory}/more"')
    assert can_connect(server, Device("a", "lab", ssh_config=server.ssh_config))


def test_match_and_host_key_alias_are_applied(server):
    server.known_hosts.write_text(f"by-another-name {read_public_key(server.host_keys[0])}\n")
    write_ssh_config(
        server, format_host_block("lab", server) + f"Match host {LOOPBACK} exec true\n HostKeyAlias by-another-name"
    )
    assert can_connect(server, Device("a", "lab", ssh_config=server.ssh_config))


def test_inventory_overrides_ssh_configuration(server):
    write_ssh_config(server, f"User nobody\nPort {find_free_port()}")
    assert can_connect(server)


def test_invalid_or_missing_configuration_is_reported(server):
    write_ssh_config(server, "Prot 22")
    assert "line 1: Bad configuration option: prot" in get_login_error(server.create_device())
    assert "absent is missing" in get_login_error(server.create_device(ssh_config=server.directory / "absent"))


def test_plain_entry_works_without_ssh_program(server, monkeypatch):
    monkeypatch.setenv("PATH", str(server.directory))
    monkeypatch.setenv("HOME", str(server.home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    assert can_connect(server, server.create_device(ssh_config=None))
    assert "Install OpenSSH's client" in get_login_error(server.create_device())


@pytest.mark.parametrize("chain", ["one,two", "two"])
def test_jump_host_chain_is_followed(server, tmp_path, chain):
    with Sshd(tmp_path / "one") as first_jump, Sshd(tmp_path / "two") as second_jump:
        hosts = (
            format_host_block("one", first_jump)
            + format_host_block("two", second_jump, "ProxyJump one")
            + format_host_block("lab", server, f"ProxyJump {chain}")
        )
        write_ssh_config(server, hosts)
        assert can_connect(server, Device("a", "lab", ssh_config=server.ssh_config))
        assert [jump.log.read_text().count("Accepted publickey") for jump in (first_jump, second_jump)] == [1, 1]


def test_failing_jump_host_is_named_in_error(server, tmp_path):
    with Sshd(tmp_path / "one", config="AllowTcpForwarding no") as first_jump:
        write_ssh_config(
            server, format_host_block("one", first_jump) + format_host_block("lab", server, "ProxyJump one")
        )
        device = Device("a", "lab", ssh_config=server.ssh_config)
        assert "from its jump host (Administratively prohibited)" in get_login_error(device)
        first_jump.known_hosts.write_text("")
        assert f"the jump host {LOOPBACK} port {first_jump.port} is unknown" in get_login_error(device)


def test_device_password_is_not_sent_to_jump_host(server, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSWORD", "hunter2")
    with Sshd(tmp_path / "one", password="hunter2") as first_jump:
        first_jump.authorized_keys.write_text("")
        write_ssh_config(
            server, format_host_block("one", first_jump) + format_host_block("lab", server, "ProxyJump one")
        )
        device = Device("a", "lab", ssh_config=server.ssh_config)
        assert "no password was provided" in get_login_error(device)
        assert can_connect(server, device, secret=lambda prompt: "hunter2" if "jump host" in prompt else "")


def test_jump_host_loop_is_reported(server):
    write_ssh_config(
        server, format_host_block("one", server, "ProxyJump two") + format_host_block("two", server, "ProxyJump one")
    )
    assert "loop" in get_login_error(Device("a", "one", ssh_config=server.ssh_config))


def test_proxy_command_receives_no_secrets_and_exits_on_close(server, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSWORD", "hunter2")
    script = server.directory / "netcat.py"
    script.write_text(NETCAT_SCRIPT)
    write_ssh_config(server, f"ProxyCommand {shlex.join([sys.executable, str(script)])} %h %p | cat")
    initial_children = set(psutil.Process().children())
    pipe = start_remote_process(server.create_device(), ["sh", "-c", "echo here; cat"], Prompts())
    assert pipe.receive() == b"here\n"
    (shell,) = set(psutil.Process().children()) - initial_children
    proxy_processes = [shell, *shell.children(recursive=True)]
    assert len(proxy_processes) == 3
    assert "EDGE_BENCH_SSH_PASSWORD" not in shell.environ()
    pipe.close()
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(proxy_processes, timeout=1)[1])


def test_proxy_command_stderr_is_included_in_error(server):
    write_ssh_config(server, "ProxyCommand no-such-tunnel %h")
    message = get_login_error(server.create_device())
    assert "ProxyCommand" in message
    assert "no-such-tunnel" in message


@pytest.mark.parametrize(("ssh", "config"), [("$(touch${IFS}ran)@box", ""), ("box", "HostName $(touch${IFS}ran)")])
def test_host_and_user_names_are_not_executed_by_proxy_command(server, ssh, config, monkeypatch):
    monkeypatch.chdir(server.directory)
    write_ssh_config(server, f"{config}\nProxyCommand echo %r %h")
    get_login_error(server.create_device(ssh=ssh))
    assert not (server.directory / "ran").exists()


def test_closed_port_is_reported(server):
    assert "refused the connection" in get_login_error(server.create_device(port=find_free_port()))


def test_unresolvable_name_is_reported(server, monkeypatch):
    real_getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *args, **kwargs: real_getaddrinfo(*args, **kwargs, flags=socket.AI_NUMERICHOST)
    )
    assert "cannot resolve the name box.invalid" in get_login_error(server.create_device(ssh="box.invalid"))
