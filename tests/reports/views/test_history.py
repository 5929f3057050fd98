from reports.results.records import Process, Results, Slice
from reports.views.history import build_trend_table, collect_trends
from tests.reports.row_fixtures import create_row
from tests.reports.views.test_table14 import get_columns


def test_best_column_is_the_median_of_the_fastest_valid_slice_per_image():
    slices = [
        Slice(round=0, at=0, samples=[0.040, 0.040, 0.040]),
        Slice(round=1, at=1, samples=[0.004, 0.020, 0.090]),
        Slice(round=2, at=2, samples=[0.001], dropped="under-voltage"),
    ]
    rows = [
        create_row(ms=8, batch=4, processes=[Process(slices=slices)]),
        create_row(ms=8, batch=4, day=2),
        create_row(batch=4, day=3, status="failed", ms_best=1),
    ]
    (trend,) = collect_trends([Results(tool_version="0.1.0", rows=[row]) for row in rows])
    assert get_columns(build_trend_table(trend))["Best (ms/image)"] == ["5.00", "unknown", "-"]
