"""Tests on an emulated stock ARM system. tests/benchmarks/systems.py covers other releases and slower faults."""

import pytest

from tests import device_fixtures, onnx_models
from tests.sshd import find_free_port
from tests.support import run_bench


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_stock_pi_is_provisioned_once_and_under_voltage_spoils_its_row(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    arguments = ("run", "net.onnx", "--batch", "2", "--max-time", "0.5")
    with device_fixtures.StandIn(find_free_port()) as pi:
        device_fixtures.write_inventory(tmp_path, pi3=pi.entry)
        run_bench("devices", "clean", "pi3", cwd=tmp_path)
        pi.set_sensors("50000")
        first_run = run_bench(*arguments, "--device", "pi3,pc", "--out", "first.json", cwd=tmp_path)
        pi.set_sensors("50005")
        second_run = run_bench(*arguments, "--device", "pi3", "--out", "second.json", cwd=tmp_path)
    assert "uploading numpy" in first_run.stderr and "uploading" not in second_run.stderr
    assert "pi3 (emulated)" in first_run.stdout and "Raspberry Pi 3 Model B Plus" in first_run.stdout
    pi_row, pc_row = device_fixtures.read_saved_rows(tmp_path / "first.json")
    assert pi_row["runtime_version"] == pc_row["runtime_version"] and pi_row["spoiled"] == []
    assert "under-voltage" in device_fixtures.read_saved_rows(tmp_path / "second.json")[0]["spoiled"]


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_32_bit_pi_falls_back_to_ncnn_and_needs_only_numpy(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    arguments = (
        "run",
        "net.onnx",
        "--batch",
        "2",
        "--max-time",
        "0.5",
        "--device",
        "pi3,pc",
        "--force",
        "--out",
        "r.json",
    )
    with device_fixtures.StandIn(find_free_port(), ARCH="armhf", EXTRA="python3-numpy") as pi:
        device_fixtures.write_script(
            pi.root / "usr/local/bin/bare-python", 'PYTHONPATH=/usr/local/bin exec python3 "$@"'
        )
        (pi.root / "usr/local/bin/numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\")")
        device_fixtures.write_inventory(tmp_path, pi3=pi.entry | {"python": "bare-python"})
        process = run_bench(*arguments, cwd=tmp_path, code=3)
        assert "sudo apt install python3-numpy" in process.stdout and "uploading" not in process.stderr
        device_fixtures.write_inventory(tmp_path, pi3=pi.entry)
        run_bench(*arguments, cwd=tmp_path)
    assert [row["runtime"] for row in device_fixtures.read_saved_rows(tmp_path / "r.json")] == ["ncnn", "onnxruntime"]
