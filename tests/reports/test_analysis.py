import math
import random
from itertools import permutations

import pytest
from scipy import stats

from reports.analysis import compare_rows
from reports.views.comparison import build_comparison_tables
from tests.reports.row_fixtures import create_board_row, create_failed_row, create_row, create_sustained_row


def compute_series(rows, **options):
    ((series,),) = compare_rows(rows, **options).series.values()
    return series


def find_reversal_names(rows, **options):
    return [(pair.slower.name, pair.faster.name) for pair in compute_series(rows, **options).reversals]


def test_fit_recovers_power_law_and_ignores_spoiled_row():
    rows = [create_row(f"n{index}", 3 * index**0.5, flops=index, macs=index * index) for index in (1, 4, 9, 100)]
    rows.append(create_row("hot", 900, flops=2, spoiled=["throttling"]))
    result = compute_series(rows)
    assert (result.fit.count, result.fit.spearman, result.fit.exponent, result.fit.predict_ms(16)) == pytest.approx(
        (4, 1, 0.5, 12)
    )
    assert result.reversal_count == 0 and len(result.points) == 5
    assert compute_series(rows, cost_metric="macs").fit.exponent == pytest.approx(0.25)


def test_fit_statistics_match_manual_calculation():
    # In powers of ten: x = 0, 1, 2, 3 and y = 0, 2, 1, 3. Slope 4/5, residual squares 1.8, t(2) = 4.303.
    fit = compute_series([create_row(f"n{x}", 10**y, flops=10**x) for x, y in enumerate((0, 2, 1, 3))]).fit
    assert (fit.exponent, fit.r_squared, fit.spearman) == pytest.approx((0.8, 0.64, 0.8))
    assert fit.exponent_error == pytest.approx(4.303 * (1.8 / 2 / 5) ** 0.5, rel=1e-3)


@pytest.mark.parametrize("costs", [(1, 2), (5, 5, 5)])
def test_fit_is_none_with_too_few_distinct_costs(costs):
    assert (
        compute_series([create_row(f"n{index}", index + 1, flops=cost) for index, cost in enumerate(costs)]).fit is None
    )


def test_series_are_split_by_settings():
    rows = [
        create_row(),
        create_row(batch=1),
        create_row(threads=1),
        create_row(variant="int8"),
        create_row(runtime="openvino"),
    ]
    assert [len(series.points) for series in compare_rows(rows).series["pc"]] == [1] * 5


def test_throughput_is_reported_as_fraction_of_peak():
    (point,) = compute_series([create_row(ms=0.5, macs=10_000_000, peak_gmacs=200)]).points
    assert (point.gmacs, point.share_of_peak) == pytest.approx((20, 0.1))


@pytest.mark.parametrize(("comparison_id", "expected"), [("same", [("small", "big")]), ("another", []), (None, [])])
def test_drift_corrected_error_applies_only_to_interleaved_rows(comparison_id, expected):
    small = create_row("small", 1.03, flops=1, levelled_error=0.005, comparison=comparison_id and "same")
    assert (
        find_reversal_names([small, create_row("big", 1.0, flops=2, levelled_error=0.005, comparison=comparison_id)])
        == expected
    )


def test_reversals_exclude_row_without_interval():
    rows = [create_row("small", 9, flops=1, ms_low=None, ms_high=None), create_row("big", flops=2)]
    assert find_reversal_names(rows) == []
    assert "1 of 2 rows have no interval" in " ".join(build_comparison_tables(compare_rows(rows))[0].notes)


def test_reversals_match_brute_force_and_long_list_keeps_worst_per_model():
    rng = random.Random(1)
    rows = [create_row(f"n{index}", rng.uniform(1, 2), flops=rng.randint(1, 10)) for index in range(30)]
    pair_count = sum(first.flops < second.flops for first, second in permutations(rows, 2))
    standard_error = math.sqrt(2) * math.log(1.02 / 0.98) / 2 / stats.t.isf(0.025, 2)
    min_ratio = math.exp(stats.t.isf(0.025 / pair_count, 4) * standard_error)
    assert min_ratio > 1.1  # stricter than non-overlapping intervals
    expected = {
        (first.model, second.model)
        for first, second in permutations(rows, 2)
        if first.flops < second.flops and first.ms_per_image > min_ratio * second.ms_per_image
    }
    assert set(find_reversal_names(rows, all_pairs=True)) == expected
    assert compute_series(rows).reversal_count == len(expected) > 30
    ms = {row.model: row.ms_per_image for row in rows}
    assert dict(find_reversal_names(rows)) == dict(sorted(expected, key=lambda pair: -ms[pair[1]]))


def test_ratio_requires_same_file_same_batch_and_clean_rows():
    rows = [create_row(name, 2) for name in "abcd"]
    rows += [
        create_board_row("a", 60),
        create_board_row("b", batch=1),
        create_board_row("c", model_hash="x"),
        create_board_row("d", spoiled=["hot"]),
    ]
    (ratio,) = compare_rows(rows).ratios
    assert (ratio.name, ratio.device, ratio.reference, ratio.value) == ("a", "board", "pc", 30)
    assert ratio.interval == pytest.approx((30 / 1.028693, 30 * 1.028693), rel=1e-5)  # exp(hypot(ln 0.98, ln 1.02))


def test_frontier_contains_pareto_optimal_models_per_dataset():
    measurements = {"fast": (1, 70), "beaten": (2, 65), "tie": (3, 70), "good": (4, 90)}
    rows = [
        create_row(name, ms, accuracy=accuracy, accuracy_data="cifar") for name, (ms, accuracy) in measurements.items()
    ]
    rows += [
        create_row("digits", 0.1, accuracy=99, accuracy_data="svhn"),
        create_row("raw", 0.1, accuracy=99, trained=False),
    ]
    assert [
        [point.name for point in frontier.models if point.is_optimal] for frontier in compare_rows(rows).frontiers
    ] == [
        ["fast", "good"],
        ["digits"],
    ]


def test_excluded_rows_are_listed_in_notes():
    comparison = compare_rows(
        [create_row(), create_row("loop", flops=None), create_failed_row("broken"), create_sustained_row()]
    )
    assert [point.name for series in comparison.series["pc"] for point in series.points] == ["net"]
    assert [any(word in note for note in comparison.exclusion_notes) for word in ("loop", "broken", "sustained")] == [
        True
    ] * 3


@pytest.mark.parametrize(
    ("flops", "expected"),
    [(9_360_824, ("kFLOPs", "9360.8")), (20_017_800, ("MFLOPs", "20.0")), (1_822_151_700, ("GFLOPs", "1.82"))],
)
def test_cost_unit_scales_with_count(flops, expected):
    (table,) = build_comparison_tables(compare_rows([create_row(flops=flops)]))
    assert (table.columns[1].header, table.rows[0][1]) == expected
