from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from harness.cli import app
from harness.cli.options import parse_chart_size
from harness.errors import UsageError
from tests.reports.charts.chart_fixtures import create_runtime_rows
from tests.reports.row_fixtures import create_row, write_results


@pytest.mark.parametrize("text", ["3.3x2.5", "3.30X2.5", " 3.3 x 2.5 ", "3.3\u00d72.5"])
def test_size_is_parsed_in_inches(text):
    assert parse_chart_size(text, Path("chart.png")) == (3.3, 2.5)


@pytest.mark.parametrize("text", ["", "3.3", "3,3x2,5", "8cmx6cm", "800x600", "1x1", "4x0", "nanx2", "-4x3"])
def test_invalid_size_is_rejected(text):
    with pytest.raises(UsageError, match=r"--size .* inches"):
        parse_chart_size(text, Path("chart.png"))


@pytest.mark.parametrize(
    "args", [["compare", "--chart", "runtimes", "--device", "board"], ["compare", "--chart", "energy"], ["trend"]]
)
def test_chart_file_has_requested_size(tmp_path, args):
    rows = [create_row()] + (create_runtime_rows() if args[0] == "compare" else [])
    results_path, chart_path = write_results(tmp_path / "run.json", rows), tmp_path / "chart.png"
    options = [str(results_path), "--size", "3.3x2.5", "--out", str(chart_path)]
    CliRunner().invoke(app, args + options, catch_exceptions=False)
    with Image.open(chart_path) as image:
        assert [pixels / image.info["dpi"][0] for pixels in image.size] == pytest.approx([3.3, 2.5], abs=0.005)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--size", "4x3"], "Add --out"),
        (["--chart", "energy"], "Add --out"),
        (["--chart", "energy", "--out", "chart.png"], "bench run --power"),
    ],
)
def test_chart_option_without_chart_is_rejected(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path / "run.json", [create_row()])
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, ["compare", "run.json", *args], catch_exceptions=False)
    assert not (tmp_path / "chart.png").exists()
