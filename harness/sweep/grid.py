"""Steps 1 to 3: count the FLOPs of all sizes, filter by the budget, and select the extreme widths per depth."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from exporters.zoo import catalog, iotnet_counts

WIDTH_STEP = Decimal("0.01")
MIN_BUDGET_FRACTION = 0.5

Depth = tuple[str, int, int]  # family, groups and blocks


@dataclass(frozen=True)
class NetworkSize:
    family: str  # iotnet or iotnet3x3
    groups: int
    blocks: int
    k: Decimal
    dataset: str
    flops: int
    params: int

    @property
    def name(self) -> str:
        suffix = "" if self.dataset == catalog.DEFAULT_DATASET else f"-{self.dataset}"
        return f"{self.family}-{self.groups}-{self.blocks}-k{self.k.normalize():f}{suffix}"

    @property
    def widths(self) -> tuple[int, ...]:
        return iotnet_counts.compute_widths(self.k)[: self.groups]


@dataclass(frozen=True)
class SizeRanges:
    families: Sequence[str]
    groups: Sequence[int]
    blocks: Sequence[int]
    min_k: Decimal
    max_k: Decimal


def enumerate_sizes(ranges: SizeRanges, dataset: str, class_count: int) -> dict[Depth, list[NetworkSize]]:
    """Return the sizes by depth, in ascending width. Of widening factors with equal widths, the smallest is kept."""
    factors = [ranges.min_k + step * WIDTH_STEP for step in range(int((ranges.max_k - ranges.min_k) / WIDTH_STEP) + 1)]
    sizes_by_depth = {}
    for depth in (
        (family, groups, blocks) for family in ranges.families for groups in ranges.groups for blocks in ranges.blocks
    ):
        size_by_widths: dict[tuple[int, ...], NetworkSize] = {}
        for k in factors:
            counts = iotnet_counts.compute_counts(*depth[1:], k, class_count, square=depth[0] == "iotnet3x3")
            assert counts.flops and counts.params
            size = NetworkSize(*depth, k, dataset, counts.flops, counts.params)
            size_by_widths.setdefault(size.widths, size)
        sizes_by_depth[depth] = list(size_by_widths.values())
    return sizes_by_depth


def select_extremes(
    depths: Iterable[Sequence[NetworkSize]], costs: Mapping[NetworkSize, float], budget: float
) -> list[NetworkSize]:
    """Return the narrowest and the widest size per depth whose cost is between half of `budget` and `budget`."""
    selected_sizes: list[NetworkSize] = []
    for depth in depths:
        eligible_sizes = [
            size for size in depth if size in costs and MIN_BUDGET_FRACTION * budget <= costs[size] <= budget
        ]
        selected_sizes += dict.fromkeys(eligible_sizes[:1] + eligible_sizes[-1:])
    return selected_sizes
