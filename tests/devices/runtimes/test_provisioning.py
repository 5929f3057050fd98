import contextlib
import dataclasses
import sys

import pytest

from devices.client.session import open_session
from devices.errors import WorkerError
from devices.inventory import Device
from devices.prompts import Prompts
from devices.runtimes import provisioning, wheels
from devices.runtimes.catalog import RuntimeSpec
from tests import device_fixtures, onnx_models
from tests.support import run_bench


@pytest.fixture(scope="module")
def machine():
    with contextlib.closing(open_session(Device("pc"), Prompts(), print)) as session:
        return dataclasses.replace(session.machine, system="linux", arch="aarch64", bits=64, glibc="2.36")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "aarch64-manylinux_2_36"),
        ({"glibc": "2.28"}, "aarch64-manylinux_2_28"),
        ({"glibc": "2.41"}, "aarch64-manylinux_2_40"),
        ({"bits": 32}, None),  # a 32-bit system on a 64-bit kernel
        ({"glibc": None}, None),
        ({"system": "darwin", "arch": "arm64"}, "aarch64-apple-darwin"),
    ],
)
def test_wheel_platform_follows_interpreter_not_kernel(machine, overrides, expected):
    assert wheels.get_wheel_platform(dataclasses.replace(machine, **overrides)) == expected


def test_32_bit_system_uses_installed_runtime_or_gets_install_advice(tmp_path, server):
    def provision_runtime(python):
        with contextlib.closing(open_session(server.create_device(python=python), Prompts(), print)) as session:
            session.machine = dataclasses.replace(session.machine, bits=32, arch="arm")
            return provisioning.provision_runtime(session, RuntimeSpec(ceiling="1.0"), tmp_path, print)

    assert provision_runtime(sys.executable).location.paths == []
    with pytest.raises(WorkerError, match="apt install python3-onnxruntime"):
        provision_runtime(device_fixtures.create_bare_python(tmp_path))
    assert not (server.home / ".cache").exists()


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_runtime_is_uploaded_once_and_removed_by_devices_clean(tmp_path, server):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    device_fixtures.write_inventory(
        tmp_path, box=server.create_entry(python=device_fixtures.create_bare_python(tmp_path))
    )
    arguments = ("run", "net.onnx", "--device", "box,pc", *device_fixtures.FAST_RUN_OPTIONS)
    assert "the first run uploads it" in run_bench("devices", cwd=tmp_path).stdout
    assert "uploading numpy" in run_bench(*arguments, cwd=tmp_path).stderr
    assert "uploading" not in run_bench(*arguments, cwd=tmp_path, env={"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}).stderr
    assert len({row["runtime_version"] for row in device_fixtures.read_report_rows(tmp_path)}) == 1
    run_bench("devices", "clean", "box", cwd=tmp_path)
    assert not (server.home / ".cache/edge-bench").exists() and not server.lock.exists()


def test_unavailable_runtime_version_fails_row_with_cause(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    process = run_bench(
        "run", "net.onnx", "--runtime", "onnxruntime==9.9.9", cwd=tmp_path, code=3, env={"UV_OFFLINE": "1"}
    )
    assert "cannot fetch onnxruntime==9.9.9" in process.stdout
