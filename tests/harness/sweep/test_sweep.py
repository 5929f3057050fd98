import json
from decimal import Decimal

from harness.sweep import grid, latency
from tests.support import run_bench

RANGES = grid.SizeRanges(["iotnet"], [2, 3], [1, 2, 3], Decimal("0.1"), Decimal(2))


def test_flop_budget_of_paper_lists_candidate_of_paper(tmp_path):
    candidates = json.loads(
        run_bench(
            "sweep", "--flops", "11.1M", "--list", "--resume", "--family", "both", "--format", "json", cwd=tmp_path
        ).stdout
    )
    by_name = {candidate["model"]: candidate for candidate in candidates}
    assert by_name["iotnet-3-2-k1.08"]["widths"] == [17, 34, 69] and by_name["iotnet-3-2-k1.08"]["flops"] == 10_968_818
    assert all(5.55e6 <= candidate["flops"] <= 11.1e6 for candidate in candidates)
    assert len(candidates) == 60 and any(name.startswith("iotnet3x3-") for name in by_name)
    assert list(tmp_path.iterdir()) == []


def test_latency_search_finds_faster_wide_network_with_bounded_measurements():
    def simulate_latency(size):
        return 0.02 + size.flops / 1e7 * (0.5 if size.widths[0] % 16 == 0 else 1)

    measured_sizes = []

    def measure_sizes(sizes):
        measured_sizes.extend(sizes)
        return {size: simulate_latency(size) for size in sizes}

    depths = list(grid.enumerate_sizes(RANGES, "cifar10", 10).values())
    selected_sizes = grid.select_extremes(depths, latency.search_latencies(depths, 0.6, measure_sizes), 0.6)
    assert len(measured_sizes) == len(set(measured_sizes)) <= 8 * len(depths)
    assert all(0.3 <= simulate_latency(size) <= 0.6 for size in selected_sizes) and len(selected_sizes) == 2 * len(
        depths
    )
    (wide_size,) = (size for size in selected_sizes if size.name == "iotnet-3-2-k1")
    assert any(simulate_latency(size) > 0.6 for size in depths[4] if size.k < wide_size.k)
