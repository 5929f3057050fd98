"""Authentication with key files, the SSH agent and passwords."""

import contextlib
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from devices.transport.ssh import connection
from tests.sshd import (
    Dropbear,
    Relay,
    Sshd,
    can_connect,
    capture_output,
    find_program,
    generate_key,
    get_login_error,
    read_public_key,
    write_ssh_config,
)

SECRET = "hunter2 é$'"
KEYBOARD_INTERACTIVE_CONFIG = "PasswordAuthentication no\nKbdInteractiveAuthentication yes\nUsePAM yes"
PASSWORD_SERVERS = {
    "password": lambda directory: Sshd(directory, password=SECRET),
    "keyboard-interactive": lambda directory: Sshd(directory, password=SECRET, config=KEYBOARD_INTERACTIVE_CONFIG),
    "dropbear": lambda directory: Dropbear(directory, password=SECRET),
}


@pytest.fixture(autouse=True)
def environment_without_secrets(monkeypatch):
    for name in ("EDGE_BENCH_SSH_PASSWORD", "EDGE_BENCH_SSH_PASSPHRASE", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "box") as server:
        yield server


@pytest.fixture(params=PASSWORD_SERVERS)
def password_server(request, tmp_path):
    with PASSWORD_SERVERS[request.param](tmp_path) as server:
        server.authorized_keys.write_text("")
        yield server


class ScriptedPrompt:
    def __init__(self, *responses, delay_seconds=0):
        self.responses, self.delay_seconds, self.received_prompts = list(responses), delay_seconds, []

    def __call__(self, prompt):
        self.received_prompts.append(prompt)
        time.sleep(self.delay_seconds)
        return self.responses.pop(0)


@contextlib.contextmanager
def start_agent(*keys):
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        path = Path(directory, "agent")
        with subprocess.Popen([find_program("ssh-agent"), "-D", "-a", path], stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                capture_output("env", f"SSH_AUTH_SOCK={path}", "ssh-add", *keys)
                yield path
            finally:
                process.terminate()


def create_authorized_key(server, *keygen_arguments):
    key = generate_key(server.directory / "mine", *keygen_arguments)
    server.authorized_keys.write_text(read_public_key(key))
    return key


@pytest.mark.parametrize("keygen_arguments", [("rsa", "", "-b", "2048"), ("rsa", "", "-b", "2048", "-m", "PKCS8")])
def test_rsa_key_works_in_openssh_and_pkcs8_formats(server, keygen_arguments):
    assert can_connect(server, server.create_device(identity_file=create_authorized_key(server, *keygen_arguments)))


def test_ecdsa_key_without_comment_works_with_any_padding(server):
    for index in range(8):  # paramiko's parser fails on half of these keys
        key = generate_key(server.directory / f"k{index}", "ecdsa")
        server.authorized_keys.write_text(read_public_key(key))
        assert can_connect(server, server.create_device(identity_file=key))


def test_key_errors_have_distinct_messages(server):
    other_key = generate_key(server.directory / "other")
    assert f"key not authorized: {other_key}" in get_login_error(server.create_device(identity_file=other_key))
    assert "absent is missing" in get_login_error(server.create_device(identity_file=server.directory / "absent"))
    assert "is not a private key" in get_login_error(server.create_device(identity_file=f"{server.key}.pub"))
    assert "found no key" in get_login_error(server.create_device(identity_file=None))


@pytest.mark.parametrize("keygen_arguments", [("ed25519", SECRET), ("ecdsa", SECRET, "-m", "PEM")])
def test_encrypted_key_uses_passphrase_from_environment(server, monkeypatch, keygen_arguments):
    device = server.create_device(identity_file=create_authorized_key(server, *keygen_arguments))
    assert "needs a passphrase" in get_login_error(device)
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSPHRASE", "hunter3")
    message = get_login_error(device)
    assert "wrong passphrase" in message
    assert "hunter" not in message
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSPHRASE", SECRET)
    assert can_connect(server, device)


def test_concurrent_connections_prompt_once_and_retry_wrong_passphrase(server):
    device = server.create_device(identity_file=create_authorized_key(server, "ed25519", SECRET))
    scripted_prompt = ScriptedPrompt("typo", SECRET)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: can_connect(server, device, secret=scripted_prompt), range(4)))
    prompt = f"Passphrase for {device.identity_file}"
    assert scripted_prompt.received_prompts == [prompt, f"{prompt} (try again)"]


def test_passphrase_is_not_requested_if_another_key_works(server):
    write_ssh_config(
        server,
        f"IdentityFile {generate_key(server.directory / 'locked', 'ed25519', SECRET)}\nIdentityFile {server.key}",
    )
    assert can_connect(server, server.create_device(identity_file=None), secret=ScriptedPrompt())


def test_login_tries_all_agent_keys(server, monkeypatch):
    authorized_key = create_authorized_key(server, "rsa", "", "-b", "2048")
    with start_agent(*(generate_key(server.directory / f"k{index}") for index in range(13)), authorized_key) as path:
        monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        assert "found no key" in get_login_error(server.create_device(identity_file=None))  # IdentityAgent none
        write_ssh_config(server, "IdentityAgent SSH_AUTH_SOCK")
        assert can_connect(server, server.create_device(identity_file=None))
        write_ssh_config(server, f"IdentitiesOnly yes\nIdentityFile {server.key}")
        assert "not authorized" in get_login_error(server.create_device(identity_file=None))


def test_agent_key_needs_no_passphrase_and_is_selectable_by_public_key(server):
    with start_agent(server.key) as path:
        write_ssh_config(server, f"IdentityAgent {path}")
        capture_output("ssh-keygen", "-p", "-N", SECRET, "-a", "1", "-f", server.key)
        public_key_path = Path(f"{server.key}.pub").rename(server.directory / "moved.pub")
        assert can_connect(server)
        assert can_connect(server, server.create_device(identity_file=public_key_path))


def test_unreachable_agent_does_not_prevent_key_file_login(server):
    write_ssh_config(server, f"IdentityAgent {server.directory}/gone")
    assert can_connect(server)
    assert "agent does not respond" in get_login_error(server.create_device(identity_file=None))


@pytest.mark.parametrize("keygen_arguments", [("ed25519",), ("rsa", "", "-b", "2048")])
def test_user_certificate_works_from_file_and_agent(server, keygen_arguments):
    authority, key = generate_key(server.directory / "ca"), generate_key(server.directory / "mine", *keygen_arguments)
    capture_output("ssh-keygen", "-s", authority, "-I", "me", "-n", server.user, f"{key}.pub")
    server.authorized_keys.write_text(f"cert-authority {read_public_key(authority)}")
    assert can_connect(server, server.create_device(identity_file=key))
    with start_agent(key) as path:
        write_ssh_config(server, f"IdentityAgent {path}")
        assert can_connect(server, server.create_device(identity_file=None))


def test_login_is_retried_after_lost_connection(server):
    device = server.create_device(identity_file=create_authorized_key(server, "ed25519", SECRET))
    with Relay(server.port) as relay:

        def disconnect_at_next_packet(_prompt):
            relay.cut_after = relay.uploaded_bytes
            return SECRET

        assert can_connect(server, replace(device, port=relay.port), secret=disconnect_at_next_packet)


def test_password_from_environment_works_and_is_never_logged(password_server, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    assert "set EDGE_BENCH_SSH_PASSWORD" in get_login_error(password_server.create_device())
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSWORD", "hunter3")
    message = get_login_error(password_server.create_device())
    assert "wrong password in EDGE_BENCH_SSH_PASSWORD" in message
    monkeypatch.setenv("EDGE_BENCH_SSH_PASSWORD", SECRET)
    assert can_connect(password_server)
    assert "hunter" not in message + caplog.text


def test_entered_password_is_retried_and_then_cached(password_server):
    scripted_prompt = ScriptedPrompt("typo", SECRET)
    assert can_connect(password_server, secret=scripted_prompt)
    assert can_connect(password_server, secret=scripted_prompt)
    assert len(scripted_prompt.received_prompts) == 2


def test_prompting_stops_after_three_wrong_passwords(tmp_path):
    with Sshd(tmp_path, password=SECRET) as server:
        scripted_prompt = ScriptedPrompt("a", "b", "c", SECRET)
        assert "wrong password" in get_login_error(server.create_device(identity_file=None), secret=scripted_prompt)
        assert scripted_prompt.responses == [SECRET]


def test_slow_prompt_response_does_not_time_out(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "STAGE_TIMEOUT_SECONDS", 1.5)
    with Sshd(tmp_path, password=SECRET, config=KEYBOARD_INTERACTIVE_CONFIG) as server:
        assert can_connect(
            server, server.create_device(identity_file=None), secret=ScriptedPrompt(SECRET, delay_seconds=1.7)
        )


def test_login_supports_key_followed_by_password(tmp_path):
    with Sshd(tmp_path, password=SECRET, config="AuthenticationMethods publickey,password") as server:
        assert "no password was provided" in get_login_error(server.create_device())
        assert can_connect(server, secret=ScriptedPrompt(SECRET))
