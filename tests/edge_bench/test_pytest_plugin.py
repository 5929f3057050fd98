import json
import os
import subprocess
import sys

import pytest

from tests import device_fixtures, onnx_models

TEST_MODULE_SOURCE = """
import harness, reports

def test_own_modules():
    assert harness.OWN and reports.OWN

def test_speed(device_benchmark):
    row = device_benchmark("net.onnx", batch=4, max_time=0.5)
    assert row["device"] == "box"

def test_same(device_benchmark):
    assert device_benchmark.check("net.onnx", "net.onnx", batch=4)[0]["verdict"] == "unchanged"

def test_slower(device_benchmark):
    device_benchmark.check("net.onnx", "deep.onnx", batch=4, threads=1)
"""


def run_pytest(directory, *args):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *args]
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}  # xdist disables benchmarks
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_plugin_reports_device_samples_despite_shadowing_modules(tmp_path, server):
    onnx_models.create_conv_chain(tmp_path / "net.onnx", 4)
    onnx_models.create_conv_chain(tmp_path / "deep.onnx", 40)
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    for name in ("harness", "reports"):
        (tmp_path / f"{name}.py").write_text("OWN = True\n")
    (tmp_path / "test_it.py").write_text(TEST_MODULE_SOURCE)
    stdout = run_pytest(tmp_path, "--bench-device", "box", "--benchmark-json", "b.json", "--benchmark-save", "first")
    assert "1 failed, 3 passed" in stdout and "REGRESSION" in stdout and "Warning" not in stdout, stdout
    (entry,) = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert entry["extra_info"]["device"] == "box" and entry["stats"]["rounds"] > 1
    stdout = run_pytest(tmp_path, "--bench-device", "box", "-k", "speed", "--benchmark-compare")
    assert "test_speed (0001_first)" in stdout and "test_speed (NOW)" in stdout, stdout


def test_plugin_imports_no_internal_package_or_runtime(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n    assert 'edge_bench.pytest_plugin' in sys.modules\n"
        "    assert not {'harness', 'devices', 'reports', 'exporters', 'numpy', 'onnxruntime'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path)
