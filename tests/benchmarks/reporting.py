"""Times the report commands on 1,000 and 10,000 cases with their raw samples."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from harness.cli.console import print_table
from reports.rendering.tables import Column, Table
from tests.benchmarks.common import time_bench
from tests.reports.row_fixtures import add_samples, create_board_row, create_row, write_results

CASES_PER_FILE = 100
REPORT_FORMATS = ("table", "md", "csv", "json", "latex", "html", "pytest-benchmark")
COMMANDS = (*(f"report --format {name}" for name in REPORT_FORMATS), "compare")


def write_synthetic_results(directory, case_count):
    """Write `case_count` cases, split equally between two devices, each with 40 slices of 1 to 25 samples."""
    rng = random.Random(0)
    for first_index in range(0, case_count, CASES_PER_FILE):
        rows = []
        for case_index in range(first_index, min(first_index + CASES_PER_FILE, case_count), 2):
            flops = int(10 ** rng.uniform(5, 8))
            for row_factory, ms_per_image in ((create_row, flops / 5e7), (create_board_row, flops / 1e6)):
                fields = {"flops": flops, "macs": flops, "peak_gmacs": 200, "comparison": str(first_index)}
                row = row_factory(
                    f"model-{case_index}", ms_per_image * rng.lognormvariate(0, 0.4), levelled_error=0.01, **fields
                )
                rows.append(add_samples(row, seed=case_index))
        write_results(directory / "results" / f"{first_index}.json", rows)


def time_command(command, directory):
    return time_bench(*command.split(), cwd=directory)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", dest="case_counts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    table_rows = [[f"bench {command}"] for command in COMMANDS]
    notes = [f"Median wall time of {options.repeats} runs, including start-up."]
    for case_count in options.case_counts:
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = Path(temp_directory)
            write_synthetic_results(directory, case_count)
            size_mb = sum(path.stat().st_size for path in directory.rglob("*.json")) / 1e6
            notes.append(f"{case_count} cases: {size_mb:.0f} MB of JSON.")
            for table_row, command in zip(table_rows, COMMANDS, strict=True):
                durations = [time_command(command, directory) for _ in range(options.repeats)]
                table_row.append(f"{statistics.median(durations):.2f}")
    columns = [Column("Command"), *(Column(f"{case_count} cases", True) for case_count in options.case_counts)]
    print_table(Table("Seconds", columns, table_rows, notes))


if __name__ == "__main__":
    main()
