"""Runs the zoo and the reference ONNX files on ncnn and LiteRT, and prints which convert with correct outputs."""

import json
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.common import print_row, time_bench
from tests.support import get_reference_path

OPTIONS_BY_FILE = {
    "silero_vad.onnx": ("--shape", "input=1x576", "--shape", "state=2x1x128", "--input", "sr=16000"),
    "ppocrv3_det.onnx": ("--shape", "1x3x160x160"),
    "magika_int32.onnx": ("--input", "0..255"),
}


def run_models(directory, *arguments):
    """Return the rows of one short run on both runtimes, or the error that prevented it."""
    (directory / "r.json").unlink(missing_ok=True)
    options = ("--runtime", "ncnn,litert", "--threads", "1", "--max-time", "0.1", "--out", "r.json")
    _, process = time_bench("run", *arguments, *options, cwd=directory, exit_codes=(0, 2, 3))
    return process.stderr.strip() if process.returncode == 2 else json.loads((directory / "r.json").read_text())["rows"]


def report_zoo(directory):
    rows = run_models(directory, "--suite", "all", "--batch", "2")
    for runtime in ("ncnn", "litert"):
        statuses = [row["status"] for row in rows if row["runtime"] == runtime]
        print_row(runtime, f"{statuses.count('ok')} of {len(statuses)} zoo models are correct")
    for row in rows:
        if row["status"] != "ok":
            print_row(row["model"], row["runtime"], row["message"])


def report_files(directory):
    for path in sorted(get_reference_path("onnx").rglob("*.onnx")):
        batch = () if "logreg" in path.name else ("--batch", "1")
        rows = run_models(directory, path, *batch, *OPTIONS_BY_FILE.get(path.name, ()))
        print_row(path.name, *([rows] if isinstance(rows, str) else (row["message"] or "yes" for row in rows)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in sys.argv[1:] or ["files", "zoo"]:
            {"files": report_files, "zoo": report_zoo}[name](Path(temp_directory))
