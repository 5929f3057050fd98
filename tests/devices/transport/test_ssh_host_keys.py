"""Host key and host certificate verification."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor

import paramiko
import pytest

from devices.errors import DeviceError
from devices.prompts import Prompts
from devices.transport.ssh.config import resolve_route
from devices.transport.ssh.host_keys import KnownHosts
from tests.sshd import (
    LOOPBACK,
    Sshd,
    can_connect,
    capture_output,
    generate_key,
    get_login_error,
    read_public_key,
    write_ssh_config,
)


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "box") as server:
        yield server


def format_known_hosts_line(server, key=None):
    return f"[{LOOPBACK}]:{server.port} {read_public_key(key or server.host_keys[0])}\n"


def fail_on_prompt(*arguments):
    pytest.fail(f"asked {arguments}")


def test_unknown_key_is_rejected_with_fingerprint_despite_configuration(server):
    server.known_hosts.unlink()
    write_ssh_config(server, "StrictHostKeyChecking no")
    message = get_login_error(server.create_device("pi 3"), secret=fail_on_prompt)
    assert capture_output("ssh-keygen", "-lf", f"{server.host_keys[0]}.pub").split()[1] in message
    assert "`bench devices trust 'pi 3'`" in message
    assert not server.known_hosts.exists()
    assert "Accepted" not in server.log.read_text()


def test_accepted_key_is_appended_once_and_declined_key_is_not(server):
    server.known_hosts.write_text("# no final newline")
    assert "not accepted" in get_login_error(server.create_device(), trust=lambda *_: False)
    prompt_calls = []
    with ThreadPoolExecutor() as pool:
        assert all(
            pool.map(
                lambda _: can_connect(server, trust=lambda *arguments: not prompt_calls.append(arguments)), range(3)
            )
        )
    assert [host for host, _ in prompt_calls] == [f"[{LOOPBACK}]:{server.port}"]
    assert server.known_hosts.read_text() == "# no final newline\n" + format_known_hosts_line(server)


def test_changed_key_is_rejected_without_prompt_and_suggested_command_works(server):
    server.known_hosts.write_text("\n" + format_known_hosts_line(server, server.key))
    message = get_login_error(server.create_device(), trust=fail_on_prompt, secret=fail_on_prompt)
    assert "has changed" in message
    assert f"{server.known_hosts}:2" in message
    capture_output("sh", "-c", message.split("`")[1])
    assert can_connect(server, trust=lambda *_: True)


def test_different_key_type_counts_as_changed_key(server):
    server.known_hosts.write_text(format_known_hosts_line(server, generate_key(server.directory / "old", "ecdsa")))
    assert "has changed" in get_login_error(server.create_device(), trust=fail_on_prompt)


def test_hashed_file_with_markers_and_malformed_lines_is_parsed(server):
    server.known_hosts.write_text(format_known_hosts_line(server))
    capture_output("ssh-keygen", "-Hf", server.known_hosts)
    hashed_text = server.known_hosts.read_text()
    assert hashed_text.startswith("|1|")
    other_key = read_public_key(server.key)
    text = f"\ufeff@cert-authority *.lab {other_key}\n@revoked * {other_key}\n|1|bad a b\nhalf\n{hashed_text}"
    server.known_hosts.write_text(text, newline="\r\n")
    assert can_connect(server)


def test_key_appended_to_hashed_file_is_hashed(server):
    server.known_hosts.write_text(f"other {read_public_key(server.key)}\n")
    capture_output("ssh-keygen", "-Hf", server.known_hosts)
    assert can_connect(server, trust=lambda *_: True)
    assert LOOPBACK not in server.known_hosts.read_text()
    output = capture_output("ssh-keygen", "-F", f"[{LOOPBACK}]:{server.port}", "-f", server.known_hosts)
    assert read_public_key(server.host_keys[0]) in output


@pytest.mark.parametrize(
    ("hosts", "is_known"),
    [("a,[127.0.0.?]:*", True), (LOOPBACK, True), (f"[{LOOPBACK}]:1", False), (f"*,!*{LOOPBACK}*", False)],
)
def test_host_patterns_match_as_in_openssh(server, hosts, is_known):
    server.known_hosts.write_text(f"{hosts} {read_public_key(server.host_keys[0])}\n")
    assert can_connect(server) if is_known else "is unknown" in get_login_error(server.create_device())


@pytest.mark.parametrize("key_type", ["ecdsa", "rsa"])
def test_known_key_type_is_requested_before_default_type(tmp_path, key_type):
    with Sshd(tmp_path, host_keys=("ed25519", key_type)) as server:
        server.known_hosts.write_text(format_known_hosts_line(server, server.host_keys[1]))
        assert can_connect(server)


def test_revoked_key_is_rejected_even_if_known(server):
    server.known_hosts.write_text(
        f"{format_known_hosts_line(server)}@revoked * {read_public_key(server.host_keys[0])}\n"
    )
    assert f"revoked in {server.known_hosts}:2" in get_login_error(server.create_device(), trust=fail_on_prompt)


def test_revoked_host_keys_supports_text_and_krl(server):
    revocation_path = server.directory / "revoked"
    write_ssh_config(server, f"RevokedHostKeys {revocation_path}")
    capture_output("ssh-keygen", "-kf", revocation_path, f"{server.key}.pub")
    assert can_connect(server)
    capture_output("ssh-keygen", "-kf", revocation_path, f"{server.host_keys[0]}.pub")
    assert "is revoked" in get_login_error(server.create_device())
    revocation_path.write_text(read_public_key(server.host_keys[0]))
    assert "is revoked" in get_login_error(server.create_device())


@contextlib.contextmanager
def start_certified_server(directory, *options, key_type="ed25519"):
    server = Sshd(directory, config=f"HostCertificate {directory}/host_{key_type}-cert.pub", host_keys=(key_type,))
    authority = generate_key(directory / "ca")
    capture_output("ssh-keygen", "-s", authority, "-I", "box", "-h", *options, f"{server.host_keys[0]}.pub")
    server.known_hosts.write_text(f"@cert-authority 127.0.0.* {read_public_key(authority)}\n")
    with server:
        yield server


@pytest.mark.parametrize("key_type", ["ed25519", "ecdsa", "rsa"])
def test_host_certificate_from_known_authority_is_accepted(tmp_path, key_type):
    with start_certified_server(tmp_path, "-n", f"other,{LOOPBACK}", key_type=key_type) as server:
        assert can_connect(server)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["-n", "other"], "does not list the principal"),
        (["-V", "-2d:-1d"], "expired"),
        (["-V", "+1d:+2d"], "not valid yet"),
        (["-O", "critical:unheard-of"], "not a plain host certificate"),
    ],
)
def test_invalid_host_certificate_is_rejected_unless_key_is_known(tmp_path, options, expected_message):
    with start_certified_server(tmp_path, *options) as server:
        assert expected_message in get_login_error(server.create_device(), trust=fail_on_prompt)
        server.known_hosts.write_text(server.known_hosts.read_text() + format_known_hosts_line(server))
        assert can_connect(server)


def test_certificate_requires_listed_and_unrevoked_authority(tmp_path):
    with start_certified_server(tmp_path) as server:
        authority = read_public_key(tmp_path / "ca")
        server.known_hosts.write_text(
            f"@cert-authority * {read_public_key(server.key)}\n@cert-authority *.lab {authority}\n"
        )
        assert "authority that known_hosts does not list" in get_login_error(server.create_device())
        server.known_hosts.write_text(f"@cert-authority * {authority}\n@revoked * {authority}\n")
        assert "is revoked" in get_login_error(server.create_device())


def test_altered_certificate_and_user_certificate_are_rejected(tmp_path):
    """sshd presents neither certificate, so the test calls verify_key directly."""
    with start_certified_server(tmp_path, "-n", "127.0.0.2") as server:
        known_hosts_verifier = KnownHosts(resolve_route(server.create_device())[0])
    text = read_public_key(tmp_path / "host_ed25519-cert").split()[1]
    altered_certificate = base64.b64decode(text).replace(b"127.0.0.2", LOOPBACK.encode())
    capture_output("ssh-keygen", "-s", tmp_path / "ca", "-I", "me", "-n", LOOPBACK, "-O", "clear", f"{server.key}.pub")
    user_certificate = base64.b64decode(read_public_key(tmp_path / "key-cert").split()[1])
    for blob, expected_message in (
        (altered_certificate, "no valid signature"),
        (user_certificate, "not a plain host certificate"),
    ):
        with pytest.raises(DeviceError, match=expected_message):
            known_hosts_verifier.verify_key(paramiko.Ed25519Key(data=blob), "box", Prompts())
