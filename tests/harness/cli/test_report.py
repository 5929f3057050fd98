import json

import pytest

from tests.reports.row_fixtures import (
    SPECIAL_CHARACTER_NAMES,
    add_samples,
    create_row,
    create_sustained_row,
    create_table14_rows,
    write_results,
)
from tests.support import run_bench


@pytest.fixture
def project_directory(tmp_path):
    write_results(tmp_path / "results" / "run.json", [*map(add_samples, create_table14_rows()), create_sustained_row()])
    return tmp_path


def test_report_to_pipe_keeps_full_width_and_escapes_names(project_directory):
    write_results(
        project_directory / "results" / "more.json",
        [create_row(name, warnings=[name]) for name in SPECIAL_CHARACTER_NAMES],
    )
    (project_directory / "results" / "cut.json").write_text("{")
    process = run_bench("report", cwd=project_directory, env={"COLUMNS": "40"})
    (line,) = (line for line in process.stdout.splitlines() if line.startswith("IoTNet-3-4"))
    assert "84.2 ±2.0%" in line and "0.187 ±2.0%" in line
    assert "\x1b" not in process.stdout and all(
        name.replace("\x1b", r"\x1b") in process.stdout for name in SPECIAL_CHARACTER_NAMES
    )
    assert "cut.json" in process.stderr


def test_report_prints_table_on_ascii_console(project_directory):
    assert "9360.8" in run_bench("report", cwd=project_directory, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_report_infers_format_from_suffix_and_overwrites_only_with_force(project_directory):
    output_path = project_directory / "table.JSON"
    output_path.write_text("mine")
    assert "--force" in run_bench("report", "--out", output_path, cwd=project_directory, code=2).stderr
    assert output_path.read_text() == "mine"
    run_bench("report", "--out", output_path, "--force", cwd=project_directory)
    assert len(json.loads(output_path.read_text())) == 11


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["report", "--out", "results/run.json", "--force"], "is a results file"),
        (["report", "--out", "table.docx"], "Add --format"),
        (["report", "typo.json"], "cannot read typo.json"),
        (["compare", "--out", "chart.gif"], ".png, .svg, .pdf"),
    ],
)
def test_invalid_argument_prints_one_line(project_directory, args, message):
    (line,) = run_bench(*args, cwd=project_directory, code=2).stderr.splitlines()
    assert message in line


def test_report_without_results_suggests_bench_run(tmp_path):
    assert "bench run" in run_bench("report", cwd=tmp_path, code=2).stderr


def test_compare_prints_tables_and_writes_chart(project_directory):
    text = run_bench("compare", "--by", "macs", "--out", "chart.png", cwd=project_directory).stdout
    assert all(part in text for part in ("Latency against MACs on board", "(Spearman) 1.00", "board / pc", " 450 "))
    assert (project_directory / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_trend_shows_runs_by_commit_and_sustained_load(project_directory):
    for day, ms in ((2, 1.0), (3, 1.25)):
        write_results(project_directory / "results" / f"{day}.json", [create_row(ms=ms, day=day, commit=str(day) * 40)])
    text = run_bench("trend", "--out", "trend.svg", cwd=project_directory).stdout
    assert "+25.0%" in text and "Temperature" in text
    assert all(part in (project_directory / "trend.svg").read_text("utf-8") for part in ("33333333", "(MHz)"))
