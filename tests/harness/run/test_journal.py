"""The lock on a results file, the redaction of its text, and the rows and commands that `--resume` reuses."""

import contextlib
import json
import re

import pytest

from devices.inventory import Device
from exporters.model import ModelRequest
from harness.cases import selection
from harness.errors import UsageError
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from reports.results.records import Row
from tests import device_fixtures, onnx_models
from tests.sshd import generate_key
from tests.support import run_bench


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


def save_failed_row(path, message, command=()):
    """Write a results file with one failed row through a journal, and return its parsed content."""
    row = Row(
        model="net", device="pc", runtime="onnxruntime", date="2025-01-01T00:00:00Z", status="failed", message=message
    )
    with contextlib.closing(open_journal(path, command)) as journal:
        journal.put_rows({(0, 0): row})
    return json.loads(path.read_text())


def measure_model(model_path, results_path, device, is_resumed=False):
    context = device_fixtures.create_context(max_seconds=0.1)
    cases = selection.build_cases([ModelRequest(str(model_path), batch=1)], context)
    measure_cases(cases, [device], context, open_journal(results_path, ["run", model_path.name], is_resumed))
    (row,) = device_fixtures.read_saved_rows(results_path)
    return row


@pytest.mark.parametrize("options", [{}, {"force": True}, {"is_resumed": True}])
def test_results_file_is_refused_until_first_run_closes_it(working_directory, options):
    path = working_directory / "r.json"
    with contextlib.closing(open_journal(path, ["run", "a.onnx"])):
        original_content = path.read_bytes()
        with pytest.raises(UsageError, match=r"another run is writing r\.json"):
            open_journal(path.relative_to(working_directory), ["run", "b.onnx"], **options)
        assert path.read_bytes() == original_content
    open_journal(path, ["run", "b.onnx"], **options).close()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cannot log in to pi as alice: key refused", "cannot log in to pi as <user>: key refused"),
        ("alice@board.invalid is unreachable", "<user>@board.invalid is unreachable"),
        ("cannot read '/home/alice/.ssh/id_ed25519'", "cannot read '<path>'"),
        (r"cannot read C:\Users\alice\net.onnx", r"cannot read <path>\net.onnx"),
        ("node '/layer1/Conv' in /home/alice/net.onnx fails", "node '/layer1/Conv' in <path>/net.onnx fails"),
        ("/features/features.0/Conv_output_0 is NaN", "/features/features.0/Conv_output_0 is NaN"),
    ],
)
def test_stored_message_omits_accounts_and_paths_but_keeps_node_names(tmp_path, message, expected):
    assert save_failed_row(tmp_path / "r.json", message)["rows"][0]["message"] == expected


def test_stored_command_has_no_absolute_path(tmp_path, working_directory):
    command = ["run", str(working_directory / "a.onnx"), str(tmp_path / "b.onnx"), f"--inventory={tmp_path}/lab.yaml"]
    expected_command = ["run", "./a.onnx", "<path>/b.onnx", "--inventory=<path>/lab.yaml"]
    assert save_failed_row(tmp_path / "r.json", "failed", command)["command"] == expected_command


def test_failed_login_stores_no_account_name_or_key_path(tmp_path, server):
    key_path = tmp_path / "unauthorized_key"
    generate_key(key_path)
    device = server.create_device(ssh="labaccount@127.0.0.1", identity_file=key_path)
    row = measure_model(onnx_models.create_conv_chain(tmp_path / "net.onnx"), tmp_path / "r.json", device)
    assert row["status"] == "failed" and "cannot log in" in row["message"]
    assert not re.search(f"labaccount|{key_path.name}|{re.escape(str(tmp_path))}", (tmp_path / "r.json").read_text())


@pytest.mark.slow
def test_bare_resume_repeats_command_with_absolute_paths(tmp_path, working_directory):
    model_path = onnx_models.create_conv_chain(tmp_path / "net.onnx")
    arguments = ("run", model_path, "--inventory", tmp_path / "inventory.yaml", "--device", "box")
    device_fixtures.write_inventory(tmp_path, box={"python": str(tmp_path / "absent/python")})
    run_bench(*arguments, *device_fixtures.FAST_RUN_OPTIONS, cwd=working_directory, code=3)
    (results_path,) = working_directory.glob("results/*.json")
    assert str(tmp_path) not in results_path.read_text()
    device_fixtures.write_inventory(tmp_path, box={"threads": 1})
    run_bench("run", "--resume", cwd=working_directory)
    assert [(row["model"], row["status"]) for row in device_fixtures.read_saved_rows(results_path)] == [("net", "ok")]
    assert str(tmp_path) not in results_path.read_text()


def test_resume_measures_spoiled_row_again_and_reuses_valid_row(tmp_path, monkeypatch):
    board = device_fixtures.FakeBoard(tmp_path)
    monkeypatch.setenv("PATH", board.env["PATH"])
    arguments = (onnx_models.create_conv_chain(tmp_path / "net.onnx"), tmp_path / "r.json", Device("pc", threads=1))
    board.set_readings(throttled=["50005"])
    assert "under-voltage" in measure_model(*arguments)["spoiled"]
    board.set_readings(throttled=["50000"])
    valid_row = measure_model(*arguments, is_resumed=True)
    assert (valid_row["status"], valid_row["spoiled"]) == ("ok", [])
    assert measure_model(*arguments, is_resumed=True) == valid_row
