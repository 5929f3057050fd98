import csv
import dataclasses
import io
import itertools
import json
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from exporters.zoo.catalog import SUITES, get_zoo_spec
from reports.formats import render_rows
from reports.results.records import Published
from reports.views.table14.options import TableOptions
from tests.reports.row_fixtures import (
    BOARD,
    SPECIAL_CHARACTER_NAMES,
    add_samples,
    create_board_row,
    create_failed_row,
    create_row,
    create_table14_rows,
)

REQUIRED_KEYS = {
    *("model", "device", "runtime", "variant", "batch", "threads", "status", "message", "warnings", "macs"),
    *("flops", "params", "ms_per_image", "ms_low", "ms_high", "memory_mb", "accuracy"),
}


def create_special_character_rows():
    return [add_samples(create_row(name, device=name, warnings=[name]), 1, 1) for name in SPECIAL_CHARACTER_NAMES]


@pytest.mark.parametrize("output_format", ["table", "md", "csv", "json", "latex", "html", "pytest-benchmark"])
def test_spoiled_and_emulated_rows_are_flagged_in_every_format(output_format):
    clean_text = render_rows([add_samples(create_board_row())], output_format)
    flagged_row = create_board_row(spoiled=["brown-out"], machine=BOARD.model_copy(update={"emulated": True}))
    text = render_rows([add_samples(flagged_row)], output_format)
    for expected_text in ("spoiled by brown-out", "say nothing about the real board"):
        assert expected_text in text.lower() and expected_text not in clean_text.lower()


def test_json_has_required_keys_null_for_unknown_and_no_samples():
    ok_row, failed_row = json.loads(
        render_rows([add_samples(create_row(accuracy=10, trained=False)), create_failed_row("b")], "json")
    )
    assert set(ok_row) == set(failed_row) >= REQUIRED_KEYS and "processes" not in ok_row
    assert (ok_row["ms_per_image"], ok_row["accuracy"]) == (1, None)
    assert [failed_row[key] for key in ("ms_per_image", "macs", "memory_mb", "threads")] == [None] * 4


def test_csv_escapes_formula_prefixes():
    names = ["=1+1", " @SUM(A1)", "\t-2+3", "+1", 'a,"b"\nc']
    records = list(csv.DictReader(io.StringIO(render_rows([create_failed_row("x"), *map(create_row, names)], "csv"))))
    assert [record["model"] for record in records[1:]] == ["'=1+1", "' @SUM(A1)", "' -2+3", "'+1", 'a,"b" c']
    assert [(record["ms_per_image"], record["machine_cpu"]) for record in records[:2]] == [
        ("", ""),
        ("1.0", "Test CPU"),
    ]


def test_markdown_escapes_special_characters():
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(render_rows(create_special_character_rows(), "md"))
    )
    inline_tokens = [inline_token for token in tokens if token.type == "inline" for inline_token in token.children]
    assert {inline_token.type for inline_token in inline_tokens} == {"text", "strong_open", "strong_close"}
    assert {name.replace("\x1b", r"\x1b") for name in SPECIAL_CHARACTER_NAMES} <= {
        inline_token.content for inline_token in inline_tokens
    }


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_latex_compiles_within_margins_for_any_name_and_row_count(tmp_path, layout):
    special_rows = [
        create_row(name) for name in (*SPECIAL_CHARACTER_NAMES, "[1pt]", "*", r"\input{missing}", 'ąðǘ ü`"--')
    ]
    tables = [
        render_rows(create_table14_rows(), "latex", include_published=True),
        render_rows(special_rows, "latex"),
        render_rows([create_row(f"net-{index}") for index in range(150)], "latex"),
    ]
    paper = create_table14_rows()[0].published
    long_rows = [
        create(f"net-{index}", published=paper) for create in (create_board_row, create_row) for index in range(44)
    ]
    tables += [
        render_rows(rows, "latex", published) for rows in (long_rows, long_rows[:44]) for published in (False, True)
    ]
    assert all(text.count("\\label{") == 1 and "\\begin{table*}" in text for text in tables)
    body = "\n".join(tables) + "\\hfuzz=1000pt\n" + render_rows(create_special_character_rows(), "latex")
    assert_latex_fits(tmp_path, layout, body)


def test_latex_keeps_both_devices_of_table14_in_one_tabular():
    rows = [row.model_copy(update={"warnings": ["busy"]}) for row in create_table14_rows()]
    first_tabular = render_rows(rows, "latex").partition("\\bottomrule")[0]
    assert "84.2" in first_tabular and "0.187" in first_tabular


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_latex_of_the_zoo_compiles_within_margins(tmp_path, layout):
    assert (len(SUITES["table14"]), len(SUITES["all"])) == (5, 44)
    tables = []
    for suite, device_count, include_published, (batch, note_level) in itertools.product(
        ("table14", "all"), (1, 2), (False, True), ((128, "short"), (128, "full"), (1, "short"))
    ):
        rows = [
            create_zoo_row(create, name, batch)
            for create in (create_board_row, create_row)[:device_count]
            for name in SUITES[suite]
        ]
        options = TableOptions(label=f"tab:{len(tables)}", note_level=note_level)
        tables.append(render_rows(rows, "latex", include_published, options=options))
    assert_latex_fits(tmp_path, layout, "\\clearpage\n".join(tables))


def create_zoo_row(create, name, batch):
    """Return a row with the metadata of the zoo model `name`, and synthetic values for every figure."""
    metadata = get_zoo_spec(name).metadata
    fields = {key: getattr(metadata, key) for key in ("family", "width", "dataset", "fidelity")}
    flops = metadata.published.flops or 5_000_000
    ms = flops / (1e5 if create is create_board_row else 5e7)
    fields |= {"published": Published(**dataclasses.asdict(metadata.published)), "flops": flops, "macs": flops // 2}
    fields |= dict.fromkeys(("call_ms_p50", "call_ms_p95", "call_ms_p99", "load_ms", "first_call_ms", "file_mb"), ms)
    return create(name, ms, batch=batch, trained=False, comparison="run", steady_call_count=500, **fields)


def assert_latex_fits(directory, layout, body):
    source = (
        f"\\documentclass[{layout}]" + "{article}\\usepackage{booktabs}\\begin{document}\n" + body + "\\end{document}"
    )
    (directory / "paper.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", timeout=120).stdout
    assert "Output written on paper.pdf" in log and "Overfull" not in log and "too large" not in log, log


def test_pytest_benchmark_output_is_comparable_and_omits_dropped_slices(tmp_path):
    for name, ms in (("old", 1), ("new", 2)):
        row = add_samples(create_row(ms=ms))
        row.processes[0].slices[0].samples, row.processes[0].slices[0].dropped = [99.0], "hot"
        (tmp_path / f"{name}.json").write_text(render_rows([row, create_failed_row("b")], "pytest-benchmark"))
    command = [sys.executable, "-m", "pytest_benchmark", "compare", "old.json", "new.json", "--csv", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=120)
    records = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [record["name"] for record in records] == ["net[pc-batch128-threads2]"] * 2
    assert sorted(float(record["median"]) for record in records) == pytest.approx([0.128, 0.256], rel=0.02)
    assert max(float(record["max"]) for record in records) < 1
