import sys

from tests import device_fixtures
from tests.sshd import capture_output, find_free_port
from tests.support import run_bench


def test_devices_reports_status_and_problems_per_device(tmp_path, server):
    board = device_fixtures.FakeBoard(tmp_path)
    board.set_readings(throttled=["50005"])
    unreachable_entry, missing_python_entry = (
        server.create_entry(port=find_free_port()),
        server.create_entry(python="python9"),
    )
    device_fixtures.write_inventory(
        tmp_path, good=device_fixtures.create_ssh_entry(server), off=unreachable_entry, bare=missing_python_entry
    )
    stdout = run_bench("devices", cwd=tmp_path, code=3, env=board.env).stdout
    assert all(text in stdout for text in ("64-bit", "onnxruntime", "Free disk", "ready", "1400 MHz"))
    assert "pc: under-voltage; use a stronger power supply" in stdout
    assert "off: " in stdout and "refused" in stdout
    assert "bare: the agent did not start" in stdout and "python9" in stdout
    assert not (server.home / ".cache").exists()


def test_devices_add_requires_accepted_host_key(tmp_path, server):
    entry = server.create_entry(known_hosts=tmp_path / "hosts", python=sys.executable)
    arguments = ["devices", "add", "box", entry.pop("ssh")]
    arguments += [f"--{key.replace('_', '-')}={value}" for key, value in entry.items()]
    fingerprint = capture_output("ssh-keygen", "-lf", f"{server.host_keys[0]}.pub").split()[1]
    assert fingerprint in run_bench(*arguments, cwd=tmp_path, code=3, stdin="n\n").stderr
    run_bench(*arguments, "--fingerprint", "SHA256:another", cwd=tmp_path, code=3)
    assert not (tmp_path / "inventory.yaml").exists()
    assert "ready" in run_bench(*arguments, cwd=tmp_path, stdin="y\n").stdout
    assert "already has" in run_bench(*arguments, cwd=tmp_path, code=2).stderr
    (tmp_path / "hosts").unlink()
    assert "bench devices trust box" in run_bench("devices", "--device", "box", cwd=tmp_path, code=3).stdout
    assert "ready" in run_bench("devices", "trust", "box", "--fingerprint", fingerprint, cwd=tmp_path).stdout
