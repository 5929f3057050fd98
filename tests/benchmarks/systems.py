"""Functional checks on emulated boards that are too slow for the test suite. Arguments select checks by name.

These are not measurements: an emulator's times and memory sizes do not predict those of a Pi.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests import device_fixtures, onnx_models
from tests.benchmarks.common import print_row, time_bench
from tests.sshd import find_free_port

SHORT_RUN_OPTIONS = ("--device", "pi3", "--batch", "2", "--max-time", "1")


def check_table14(directory, board):
    _, result = time_bench("run", *SHORT_RUN_OPTIONS, cwd=directory)
    rows = device_fixtures.read_report_rows(directory)
    assert len(rows) == 5 and "pi3 (emulated)" in result.stdout
    machine = rows[0]["machine"]
    return f"Python {machine['python']}, {machine['bits']}-bit, onnxruntime {rows[0]['runtime_version']}"


def check_whole_zoo(directory, board):
    time_bench("run", "--suite", "all", "--device", "pi3", "--batch", "1", "--max-time", "1", cwd=directory)
    return f"{len(device_fixtures.read_report_rows(directory))} rows"


def check_out_of_memory(directory, board):
    onnx_models.create_high_memory_model(directory / "wide.onnx", 16)
    onnx_models.create_high_memory_model(directory / "huge.onnx", 1500)
    onnx_models.create_conv_chain(directory / "small.onnx")
    time_bench(
        "run",
        "wide.onnx",
        "huge.onnx",
        "small.onnx",
        "--device",
        "pi3",
        "--max-time",
        "1",
        cwd=directory,
        exit_codes=(3,),
    )
    wide_row, huge_row, small_row = device_fixtures.read_report_rows(directory)
    assert (
        "out of memory" in wide_row["message"]
        and "out of memory" in huge_row["message"]
        and small_row["status"] == "ok"
    )
    return f"{wide_row['message']} / {huge_row['message']}"


def check_cooldown(directory, board):
    onnx_models.create_conv_chain(directory / "net.onnx")
    board.set_sensors("20002", celsius=82)
    with device_fixtures.start_bench(
        "run", "net.onnx", "--device", "pi3", "--batch", "2", "--max-time", "30", cwd=directory
    ) as process:
        device_fixtures.wait_until(lambda: "cool" in process.log.read_text(), 300)
        board.set_sensors("20000", celsius=55)
        assert process.wait(300) == 0
    (row,) = device_fixtures.read_report_rows(directory)
    assert row["spoiled"] == [] and row["health"]["temp_c"] == 55
    return "clean after cooling"


def check_tuning(directory, board):
    time_bench(
        "tune",
        "iotnet-3-2-k0.18-gtsrb",
        "--device",
        "pi3",
        "--batch",
        "4",
        "--max-time",
        "1",
        "--out",
        "t",
        cwd=directory,
    )
    ssh_command = ["ssh", "-F", board.entry["ssh_config"], "pi"]
    archive = subprocess.check_output(["tar", "-cC", directory / "t", "model.onnx", "settings.json", "run.py"])
    runtime_directory = "$(dirname ~/.cache/edge-bench/store/*/onnxruntime | head -n 1)"
    command = f"cd $(mktemp -d) && tar -x && PYTHONPATH={runtime_directory} python3 run.py && rm -r $PWD"
    return subprocess.check_output([*ssh_command, command], input=archive).decode().splitlines()[0]


def check_search(directory, board):
    from PIL import Image

    for index in range(6):
        (directory / "images").mkdir(exist_ok=True)
        Image.effect_noise((32, 32), 20 * index + 10).convert("RGB").save(directory / f"images/{index}.png")
    time_bench("index", "gapcnn", "--data", "images", cwd=directory)
    _, result = time_bench("search", "images/3.png", "--device", "pi3", cwd=directory)
    top_hit = next(line for line in result.stdout.splitlines() if "1.0000" in line)
    assert top_hit.split()[:3] == ["1", "4", "3.png"], result.stdout
    return "the query is its own top hit"


# By name: the check, and the emulator's settings.
CHECKS = {
    "bookworm": (check_table14, {}),
    "bullseye": (check_table14, {"SUITE": "bullseye"}),
    "trixie": (check_table14, {"SUITE": "trixie"}),
    "armhf": (check_table14, {"SUITE": "trixie", "ARCH": "armhf", "EXTRA": "python3-onnxruntime"}),
    "memory": (check_out_of_memory, {}),
    "heat": (check_cooldown, {}),
    "tune": (check_tuning, {}),
    "tune-bullseye": (check_tuning, {"SUITE": "bullseye"}),
    "search": (check_search, {}),
    "search-bullseye": (check_search, {"SUITE": "bullseye"}),
    "zoo": (check_whole_zoo, {}),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        check, settings = CHECKS[name]
        with (
            tempfile.TemporaryDirectory() as temp_directory,
            device_fixtures.StandIn(find_free_port(), MEM="1G", **settings) as board,
        ):
            device_fixtures.write_inventory(Path(temp_directory), pi3=board.entry)
            print_row(name, check(Path(temp_directory), board))
