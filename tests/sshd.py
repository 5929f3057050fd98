"""Real SSH servers on 127.0.0.1, and a TCP relay that injects network faults.

No fixture reads ~/.ssh or modifies an account. A server that needs its own login shell or password uses private copies
of /etc/passwd and /etc/shadow in a mount namespace. Its test is skipped if the namespace cannot be created.
"""

import contextlib
import functools
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from devices.errors import DeviceError
from devices.inventory import Device
from devices.prompts import Prompts
from devices.transport.ssh import start_remote_process

LOOPBACK = "127.0.0.1"
PRIVSEP_DIRECTORY = Path("/run/sshd")  # sshd requires this empty directory when it runs as root


def find_program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")
    if not path:
        pytest.skip(f"needs {name}")
    return path


def capture_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def generate_key(path, key_type="ed25519", passphrase="", *extra_arguments):
    capture_output(
        find_program("ssh-keygen"),
        "-q",
        "-t",
        key_type,
        "-N",
        passphrase,
        "-a",
        "1",
        "-C",
        "",
        "-f",
        path,
        *extra_arguments,
    )
    return path


def read_public_key(key):
    return Path(f"{key}.pub").read_text().strip()


def find_free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def can_mount():
    return (
        os.geteuid() == 0
        and bool(shutil.which("unshare"))
        and subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0
    )


class Sshd:
    """An OpenSSH server for the current user. Sessions have `home` as HOME and `env` in their environment.

    `config` holds sshd_config lines that override the defaults. `shell` and `password` configure the account.
    """

    def __init__(self, directory, env=None, *, config="", shell=None, password=None, host_keys=("ed25519",)):
        self.directory = Path(directory)
        self.home = self.directory / "home"
        (self.home / ".ssh").mkdir(parents=True, mode=0o700, exist_ok=True)
        self.env, self.config, self.shell, self.password = env or {}, config, shell, password
        self.user, self.port = getpass.getuser(), find_free_port()
        self.key = generate_key(self.directory / "key")
        self.authorized_keys = self.home / ".ssh/authorized_keys"
        self.authorized_keys.write_text(read_public_key(self.key) + "\n")
        self.host_keys = [self._generate_host_key(key_type) for key_type in host_keys]
        self.known_hosts = self.directory / "known_hosts"
        # The entry matches any port, so that a Relay needs no separate entry.
        self.known_hosts.write_text(f"[{LOOPBACK}]:* {read_public_key(self.host_keys[0])}\n")
        self.ssh_config = self.directory / "ssh_config"
        self.ssh_config.write_text(
            "IdentityAgent none\nIdentityFile none\nUserKnownHostsFile none\nGlobalKnownHostsFile none\n"
        )
        self.log = self.directory / "log"

    def create_entry(self, **overrides):
        """Return an inventory entry for this server. Pass `port=relay.port` to connect through a Relay."""
        keys = {"identity_file": self.key, "known_hosts": self.known_hosts, "ssh_config": self.ssh_config}
        entry = {"ssh": f"{self.user}@{LOOPBACK}", "port": self.port, **keys, **overrides}
        return {
            key: str(value) if isinstance(value, Path) else value for key, value in entry.items() if value is not None
        }

    def create_device(self, name="box", **overrides):
        path_keys = ("identity_file", "known_hosts", "ssh_config")
        return Device(
            name,
            **{
                key: Path(value) if key in path_keys else value for key, value in self.create_entry(**overrides).items()
            },
        )

    def __enter__(self):
        command, mounts = self._prepare_command(), self._prepare_mounts()
        if mounts:
            script = " && ".join([*map(shlex.join, mounts), 'exec "$@"'])
            command = ["unshare", "-m", "sh", "-c", script, "sh", *command]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={"PATH": os.environ["PATH"], **self.env}
            )
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.port)):
                return self
            time.sleep(0.01)
        self.__exit__()
        raise AssertionError(f"the server did not start: {self.log.read_text()}")

    def __exit__(self, *_):
        for process in self.list_descendants():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()

    def list_descendants(self):
        """Return the processes of the open sessions."""
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def _generate_host_key(self, key_type):
        return generate_key(
            self.directory / f"host_{key_type}", key_type, "", *(["-b", "2048"] if key_type == "rsa" else [])
        )

    def _prepare_command(self):
        sshd = find_program("sshd")
        variables = " ".join(f'"{name}={value}"' for name, value in {"HOME": self.home, **self.env}.items())
        lines = [
            self.config,
            *(f'HostKey "{key}"' for key in self.host_keys),
            f"ListenAddress {LOOPBACK}:{self.port}",
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            f"SetEnv {variables}",
            f"PasswordAuthentication {'yes' if self.password else 'no'}",
            "KbdInteractiveAuthentication no\nPermitRootLogin yes\nPermitUserRC no",
            "StrictModes no\nPidFile none\nMaxStartups 100",
        ]
        if b"persourcepenalties" in Path(sshd).read_bytes():  # newer servers ban 127.0.0.1 after failed logins
            lines.append("PerSourcePenalties no")
        (self.directory / "sshd_config").write_text("\n".join(lines) + "\n")
        return [sshd, "-D", "-e", "-f", str(self.directory / "sshd_config")]

    def _prepare_mounts(self):
        mounts = self._prepare_account() if self.shell or self.password else []
        if os.geteuid() == 0 and not PRIVSEP_DIRECTORY.exists():
            if can_mount():
                mounts += [
                    ["mount", "-n", "-t", "tmpfs", "none", "/run"],
                    ["mkdir", "-m", "755", str(PRIVSEP_DIRECTORY)],
                ]
            else:
                PRIVSEP_DIRECTORY.mkdir(mode=0o755, exist_ok=True)
        return mounts

    def _prepare_account(self):
        if not can_mount():
            pytest.skip("needs root and a mount namespace, for a private account")
        password_hash = capture_output(find_program("openssl"), "passwd", "-6", self.password) if self.password else "*"
        other_accounts = [
            line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith(f"{self.user}:")
        ]
        account = f"{self.user}:x:0:0::{self.home}:{find_program(self.shell or 'sh')}"
        (self.directory / "passwd").write_text("\n".join([account, *other_accounts, ""]))
        (self.directory / "shadow").write_text(f"{self.user}:{password_hash}:20000:0:99999:7:::\n")
        (self.directory / "shells").write_text(find_program(self.shell or "sh") + "\n")
        (self.directory / "pam.d").mkdir(exist_ok=True)
        (self.directory / "pam.d/sshd").write_text(
            "auth required pam_unix.so nodelay\naccount required pam_permit.so\nsession required pam_permit.so\n"
        )
        names = ("passwd", "shadow", "shells", "pam.d")
        return [["mount", "-n", "--bind", str(self.directory / name), f"/etc/{name}"] for name in names]


class Dropbear(Sshd):
    """The SSH server of DietPi and OpenWrt. It locates authorized_keys by account, so it needs a private account."""

    def __init__(self, directory, env=None, *, shell="sh", password=None):
        super().__init__(directory, env, shell=shell, password=password)

    def _generate_host_key(self, key_type):
        path = self.directory / f"host_{key_type}"
        output = capture_output(find_program("dropbearkey"), "-t", key_type, "-f", path)
        Path(f"{path}.pub").write_text(next(line for line in output.splitlines() if line.startswith("ssh-")))
        return path

    def _prepare_command(self):
        files = ["-r", str(self.host_keys[0]), "-P", str(self.directory / "pid")]
        return [find_program("dropbear"), "-F", "-E", "-e", "-p", f"{LOOPBACK}:{self.port}", *files]


class Relay:
    """Forwards TCP to `port`, and disconnects after `cut_after` or stalls after `mute_after` uploaded bytes."""

    def __init__(self, port, *, cut_after=None, mute_after=None):
        self.target_port, self.cut_after, self.mute_after = port, cut_after, mute_after
        self.uploaded_bytes = 0
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._is_forwarding = threading.Event()
        self._is_forwarding.set()

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        """Close the open connections. New connections are still accepted."""
        sockets, self._sockets = self._sockets, []
        for connection in sockets:
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)
        self._is_forwarding.set()

    def mute(self):
        """Stop forwarding data and EOF in both directions, to simulate a device that has lost its network."""
        self._is_forwarding.clear()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                server = socket.create_connection((LOOPBACK, self.target_port))
                self._sockets.append(server)
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._forward_data, args=(source, sink, sink is server), daemon=True
                    ).start()

    def _forward_data(self, source, sink, is_upload):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_upload:
                    self._count_uploaded_bytes(len(data))
                self._is_forwarding.wait()
                sink.sendall(data)
        self._is_forwarding.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _count_uploaded_bytes(self, size):
        self.uploaded_bytes += size
        if self.cut_after is not None and self.uploaded_bytes > self.cut_after:
            self.cut_after = None
            self.cut()
        if self.mute_after is not None and self.uploaded_bytes > self.mute_after:
            self.mute_after = None
            self.mute()


def write_ssh_config(server, text):
    """Prepend `text` to the ssh_config of `server`, so that it takes precedence."""
    server.ssh_config.write_text(f"{text}\nMatch all\n{server.ssh_config.read_text()}")


def run_remote_command(device, *argv, **prompts):
    """Return the stdout of `argv` on `device`. The default command prints the SSH server's port."""
    pipe = start_remote_process(device, argv or ["sh", "-c", 'echo "${SSH_CONNECTION##* }"'], Prompts(**prompts))
    with contextlib.closing(pipe):
        return b"".join(iter(pipe.receive, b"")).decode().strip()


def get_login_error(device, **prompts):
    """Return the one-line message of the DeviceError that connecting to `device` raises."""
    with pytest.raises(DeviceError) as error_info:
        run_remote_command(device, **prompts)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def can_connect(server, device=None, **prompts):
    return run_remote_command(device or server.create_device(), **prompts) == str(server.port)
