"""The runner that is copied into tuned directories."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from devices.agent import runner as runner_module
from devices.agent.runner import Runner, Settings, open_session

# The batch axis of `state` is 1, and `gain` has none. `call_sizes` holds each image's batch size at run time.
STATEFUL_MODEL = """<ir_version: 8, opset_import: ["" : 18]>
    stateful (float[n, 3] x, float[2, n, 3] state, float gain)
        => (float[n, 3] y, float[2, n, 3] next, int64[n] call_sizes) {
        y = Mul(x, gain)
        next = Add(state, x)
        size = Shape <end = 1> (x)
        call_sizes = Expand(size, size)
    }"""
LOOKUP_MODEL = """<ir_version: 8, opset_import: ["" : 18]>
    look_up (int64[n] x) => (float[n] y) <float[3] table = {10, 20, 30}> { y = Gather(table, x) }"""
STATEFUL_SETTINGS = Settings(1, input_axes={"x": 0, "state": 1}, output_axes={"y": 0, "next": 1, "call_sizes": 0})
TILED_SETTINGS = Settings(1, streams=2, tile=2, input_axes={"x": 0}, output_axes={"y": 0})


def save_model(directory, text):
    onnx.save(onnx.parser.parse_model(text), directory / "model.onnx")
    return directory / "model.onnx"


def create_feeds(batch_size, seed=0):
    rng = np.random.default_rng(seed)
    x, state = rng.random((batch_size, 3), np.float32), rng.random((2, batch_size, 3), np.float32)
    return {"x": x, "state": state, "gain": np.array(2, np.float32)}


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    ("overrides", "expected_call_sizes"),
    [
        ({}, [11] * 11),
        ({"tile": 4}, [4] * 8 + [3] * 3),
        ({"tile": 8, "multiple": 2}, [8] * 8 + [4] * 3),
        ({"multiple": 4}, [12] * 11),
        ({"tile": 5, "fixed": True}, [5] * 11),
        ({"tile": 32, "fixed": True, "arena": False, "spinning": False, "memory_pattern": False}, [32] * 11),
    ],
)
def test_batch_is_tiled_per_settings_and_outputs_keep_order(tmp_path, overrides, expected_call_sizes, streams):
    feeds = create_feeds(11)
    y, state, call_sizes = Runner(
        save_model(tmp_path, STATEFUL_MODEL), replace(STATEFUL_SETTINGS, streams=streams, **overrides)
    ).run(feeds)
    np.testing.assert_array_equal(y, feeds["x"] * 2, strict=True)
    np.testing.assert_array_equal(state, feeds["state"] + feeds["x"], strict=True)
    assert call_sizes.tolist() == expected_call_sizes


def test_fixed_tile_overrides_batch_dimension(tmp_path):
    session = open_session(save_model(tmp_path, STATEFUL_MODEL), replace(STATEFUL_SETTINGS, tile=5, fixed=True))
    assert [model_input.shape for model_input in session.get_inputs()] == [[5, 3], [2, 5, 3], []]


@pytest.mark.parametrize("batch_size", [4, 40])
def test_outputs_are_not_overwritten_by_later_or_concurrent_calls(tmp_path, batch_size):
    runner = Runner(save_model(tmp_path, STATEFUL_MODEL), replace(STATEFUL_SETTINGS, tile=4, streams=2))
    all_feeds = [create_feeds(batch_size, seed) for seed in range(20)]
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(runner.run, all_feeds))
    for feeds, result in zip(all_feeds, results, strict=True):
        np.testing.assert_array_equal(result[0], feeds["x"] * 2)


def test_tile_error_propagates_and_runner_remains_usable(tmp_path):
    runner = Runner(save_model(tmp_path, LOOKUP_MODEL), TILED_SETTINGS)
    for invalid_index in range(40):
        with pytest.raises(Exception, match="out of data bounds"):
            runner(np.where(np.arange(40) == invalid_index, 9, 0))
    assert runner(np.array([2, 1, 0])).tolist() == [30, 20, 10]


def test_mismatched_batch_sizes_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="one batch size"):
        Runner(save_model(tmp_path, STATEFUL_MODEL), replace(STATEFUL_SETTINGS, tile=4)).run(
            create_feeds(8) | {"x": create_feeds(4)["x"]}
        )


@pytest.mark.parametrize("overrides", [{"tile": 6, "multiple": 4}, {"fixed": True}, {"streams": 0}, {"tile": -1}])
def test_invalid_settings_are_rejected(overrides):
    with pytest.raises(ValueError, match="tile"):
        replace(STATEFUL_SETTINGS, **overrides)


def test_missing_provider_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"CUDAExecutionProvider.*it has .*CPUExecutionProvider"):
        Runner(
            save_model(tmp_path, LOOKUP_MODEL), Settings(1, providers=("CUDAExecutionProvider", "CPUExecutionProvider"))
        )


def test_default_settings_equal_onnxruntime_defaults(tmp_path):
    options = open_session(save_model(tmp_path, LOOKUP_MODEL), Settings(2)).get_session_options()
    defaults = onnxruntime.SessionOptions()
    names = [name for name, member in vars(type(defaults)).items() if isinstance(member, property)]
    changed = {name for name in names if getattr(options, name) != getattr(defaults, name)}
    assert changed == {"intra_op_num_threads", "log_severity_level"}


def test_copied_script_runs_from_any_working_directory(tmp_path):
    save_model(tmp_path, LOOKUP_MODEL)
    (tmp_path / "settings.json").write_text(json.dumps(asdict(TILED_SETTINGS)))
    np.save(tmp_path / "input.npy", np.array([2, 0, 1]))
    command = [sys.executable, "-I", shutil.copy(runner_module.__file__, tmp_path / "run.py")]
    assert Runner.load(tmp_path).settings == TILED_SETTINGS

    def run_script(*arguments):
        process = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path.parent)
        return process.returncode, (process.stdout + process.stderr).splitlines()

    assert run_script() == (0, ["y: shape (1,)", "[10.]"])
    assert run_script(tmp_path / "input.npy") == (0, ["y: shape (3,)", "[30. 10. 20.]"])
    assert run_script("absent.npy") == (1, ["error: [Errno 2] No such file or directory: 'absent.npy'"])


def test_settings_keys_match_stored_format():
    assert set(asdict(Settings(1))) == {
        *("threads", "streams", "tile", "multiple", "fixed", "spinning", "arena", "memory_pattern"),
        *("providers", "input_axes", "output_axes"),
    }
