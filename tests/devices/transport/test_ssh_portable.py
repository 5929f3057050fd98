"""The main SSH paths against AsyncSSH on 127.0.0.1. They need no system package."""

import asyncio
import contextlib
import os
import sys
import threading
from asyncio.subprocess import PIPE

import asyncssh
import pytest

from tests import device_fixtures, onnx_models
from tests.sshd import LOOPBACK
from tests.support import run_bench


async def copy_stream(reader, writer):
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


@pytest.fixture
def project_directory(tmp_path):
    """Yield a directory with a model and an inventory whose device `box` is an AsyncSSH server."""
    host_key, user_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "EDGE_BENCH_LOCK": str(tmp_path / "lock")}

    async def run_session(session):
        process = await asyncio.create_subprocess_shell(
            session.command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )
        stdin_task = asyncio.create_task(copy_stream(session.stdin, process.stdin))
        stdin_task.add_done_callback(lambda _: process.stdin.close())
        await asyncio.gather(copy_stream(process.stdout, session.stdout), copy_stream(process.stderr, session.stderr))
        session.exit(await process.wait())

    async def start_server():
        return await asyncssh.listen(
            LOOPBACK,
            0,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(user_key.export_public_key().decode()),
            process_factory=run_session,
            encoding=None,
            gss_host=None,
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start_server())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    user_key.write_private_key(tmp_path / "identity_file")
    (tmp_path / "known_hosts").write_text(f"[{LOOPBACK}]:* {host_key.export_public_key().decode()}")
    (tmp_path / "ssh_config").write_text("IdentityAgent none\nUserKnownHostsFile none\nGlobalKnownHostsFile none\n")
    paths = {name: str(tmp_path / name) for name in ("identity_file", "known_hosts", "ssh_config")}
    entry = {"ssh": f"user@{LOOPBACK}", "port": server.get_port(), "python": sys.executable, **paths}
    device_fixtures.write_inventory(tmp_path, box=entry)
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    yield tmp_path
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def test_model_is_uploaded_and_measured(project_directory):
    run_bench("run", "net.onnx", "--device", "box", *device_fixtures.FAST_RUN_OPTIONS, cwd=project_directory)
    (row,) = device_fixtures.read_report_rows(project_directory)
    assert row["device"] == "box" and row["ms_per_image"] > 0
    assert list(project_directory.glob(".cache/edge-bench/store/*/model.onnx"))


def test_unknown_host_key_and_unauthorized_user_key_are_refused(project_directory):
    def get_device_status():
        process = run_bench("devices", "--device", "box", cwd=project_directory, code=3)
        return process.stdout + process.stderr

    asyncssh.generate_private_key("ssh-ed25519").write_private_key(project_directory / "identity_file")
    assert "log in" in get_device_status()
    (project_directory / "known_hosts").write_text("")
    assert "SHA256:" in get_device_status()
