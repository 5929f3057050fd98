import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edge_bench
from harness.cli.api.arguments import format_options
from tests import device_fixtures, onnx_models
from tests.support import ROOT

FAST_OPTIONS = {"batch": 4, "threads": 1, "max_time": 0.2}
DOCUMENTED_EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_models.create_conv_chain(tmp_path / "net.onnx")


def run_script(source):
    Path("script.py").write_text(source)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_keywords_follow_the_option_declarations():
    options = {"batch": [1, 8], "device": ["a", "b"], "shape": {"x": [1, 3]}, "force": True, "resume": False}
    expected_flags = ["--batch=1,8", "--device=a", "--device=b", "--shape=x=1x3", "--force", "--max-time=2"]
    assert format_options("run", options | {"max_time": 2, "suite": None}) == expected_flags
    assert format_options("run", {"shape": [1, 3]}) == ["--shape=1x3"]


def test_run_returns_named_rows_and_escaped_html(capsys):
    results = edge_bench.run({"<b>né</b>": Path("net.onnx")}, **FAST_OPTIONS | {"batch": np.int64(4)})
    (row,) = results
    assert (row.model, row.batch, row["macs"]) == ("<b>né</b>", 4, 2 * 16 * 16 * 9 * 64)
    assert row.ms_per_image > 0 and row.machine.cores >= 1
    assert "<td>&lt;b&gt;né" in results._repr_html_() and "<b>né</b>" in str(results)
    assert "saved results" in capsys.readouterr().err
    assert edge_bench.load_results().rows[0].ms_per_image == pytest.approx(row.ms_per_image)


@pytest.mark.parametrize(
    ("model", "options", "error_type", "message"),
    [
        ("net.onnx", {"max_tme": 1}, edge_bench.InvalidArgumentError, "did you mean 'max_time'"),
        ("net.onnx", {"max_time": "soon"}, edge_bench.InvalidArgumentError, "Invalid value for '--max-time'"),
        ("net.onnx", {"example_input": 1}, edge_bench.InvalidArgumentError, "only to a torch.nn.Module"),
        ([], {}, edge_bench.InvalidArgumentError, "is empty"),
        ("nets.onnx", {}, edge_bench.InvalidModelError, "did you mean net.onnx"),
        (42, {}, edge_bench.InvalidModelError, "of type int"),
    ],
)
def test_invalid_argument_raises_typed_error(model, options, error_type, message):
    with pytest.raises(error_type, match=message) as error_info:
        edge_bench.run(model, **options)
    assert type(error_info.value) is error_type


def test_failed_device_raises_with_the_other_rows(tmp_path):
    device_fixtures.write_inventory(tmp_path, broken={"python": str(tmp_path / "missing")})
    with pytest.raises(edge_bench.MeasurementError, match="net on broken") as error_info:
        edge_bench.run("net.onnx", device=["pc", "broken"], **FAST_OPTIONS)
    assert [row.status for row in error_info.value.results] == ["ok", "failed"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_caller_leaves_no_process(signal_number):
    source = (
        "import signal, edge_bench; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "edge_bench.run('net.onnx', batch=4, sustained=600, out='out.json')"
    )
    lock_path = os.environ["EDGE_BENCH_LOCK"]
    with subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True) as caller:
        assert any("sustained load" in line for line in caller.stderr)
        device_fixtures.wait_until(lambda: device_fixtures.find_worker_processes(lock_path))
        caller.send_signal(signal_number)
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (signal_number == signal.SIGINT)
    device_fixtures.wait_until(lambda: not device_fixtures.find_agent_processes(lock_path), timeout_seconds=10)
    (row,) = device_fixtures.wait_until(lambda: device_fixtures.read_saved_rows(Path("out.json")))
    assert row["unfinished"]


@pytest.mark.slow
def test_live_module_is_measured_as_imported_and_left_unchanged():
    Path("devices").mkdir()
    Path("devices/__init__.py").write_text("")
    Path("reports.py").write_text(
        "from torch import nn\nclass Net(nn.Sequential):\n    def forward(self, x):\n        return self[0](x)\n"
    )
    run_script(
        """
import pathlib, threading, pytest, torch, devices, edge_bench, reports
module = reports.Net(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 4)))
pathlib.Path("reports.py").write_text("raise RuntimeError('edited after the import')")
ballast, random_state = b"x" * 400_000_000, torch.get_rng_state()
(row,) = edge_bench.run(module, shape=(1, 8), batch=1, max_time=0.2)
assert (row.model, row.macs) == ("Net", 32) and row.peak_mb < 300, row
assert module.training and torch.equal(random_state, torch.get_rng_state())
module.lock = threading.Lock()
with pytest.raises(edge_bench.InvalidModelError, match="Net cannot be copied"):
    edge_bench.run(module, shape=(1, 8))
"""
    )


@pytest.mark.slow
def test_documented_examples_run_in_a_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(kernel_name="python3", cwd=tmp_path)
    assertions = """
assert frame["macs"][0] == saved.rows[0].macs == 30 * 30 * 27 * 16 + 28 * 28 * 144 * 16 and "tabular" in latex
assert [(row.model, row.batch) for row in results] == [("narrow", 1), ("narrow", 8), ("baseline", 1), ("baseline", 8)]
assert not outcome and outcome.verdicts[0].verdict == "regression"
assert edge_bench.run(tuned, max_time=0.2).rows[0].variant == "tuned"
"""
    messages = []
    try:
        for cell in (*DOCUMENTED_EXAMPLES, assertions):
            reply = client.execute_interactive(cell, timeout=600, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", json.dumps(reply["content"], indent=1)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (displayed,) = (message["content"]["data"] for message in messages if message["msg_type"] == "execute_result")
    assert "<td>Net</td>" in displayed["text/html"]
    assert any("exporting Net" in message["content"].get("text", "") for message in messages)
