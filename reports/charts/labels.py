"""Placement of scatter plot labels so that they overlap neither each other nor a marker."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import NDArray

from reports.charts.canvas import MUTED_COLOUR, is_compact, measure_text_width, shorten_label

Array = NDArray[np.float64]
Points = Sequence[tuple[float, float]]

FONT_SIZE, COMPACT_FONT_SIZE = 7.0, 6.0  # all lengths in this module are in typographic points
MARKER_HALF_SIZE = 4.0  # half the side of the square reserved for a marker
LABEL_HALF_HEIGHT = 0.62 * FONT_SIZE
MAX_LABELS = 60
AREA_PER_LABEL = 2000.0  # with less, labels and leader lines hide the points
REDUCED_LABEL_COUNT = 12  # labels, if there are too many to show all
NEIGHBOUR_DISTANCE = 45.0  # markers within this distance compete for label positions
LABEL_CROSSING_COST = 150.0  # cost of a leader line through a label, as an equivalent length
MARKER_CROSSING_COST = 12.0  # cost of a leader line over another marker

_ANGLES, _LEADER_LENGTHS = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0, 2 * np.pi, 32, endpoint=False), np.geomspace(6, 230, 24))
)
_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}  # hides grid and fit lines behind a label
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def label_points(axes: Axes, points: Points, names: Mapping[int, str], step_vertices: Points = ()) -> None:
    """Label the `points` whose indices are in `names`, avoiding the step line through `step_vertices`.

    If there is no room for all `names`, the first ones are used. The limits of `axes` must be final, and the figure
    must be at 72 dpi.
    """
    positions, corners = (
        axes.transData.transform(np.reshape(coordinates, (-1, 2))) for coordinates in (points, step_vertices)
    )
    step_boxes = np.hstack([np.minimum(corners[:-1], corners[1:]) - 1, np.maximum(corners[:-1], corners[1:]) + 1])
    obstacles = np.vstack([np.hstack([positions - MARKER_HALF_SIZE, positions + MARKER_HALF_SIZE]), step_boxes])
    font_size = COMPACT_FONT_SIZE if is_compact(axes) else FONT_SIZE
    max_count = min(MAX_LABELS, int(axes.bbox.width * axes.bbox.height / AREA_PER_LABEL))
    indices = list(names)[: max_count if len(names) <= max_count else min(max_count, REDUCED_LABEL_COUNT)]
    texts = {index: shorten_label(names[index], axes) for index in indices}
    widths = {index: measure_text_width(text, font_size) for index, text in texts.items()}
    count_note = axes.text(1, 0.01, f"{len(indices)} of {len(points)} points are labelled", size=font_size)
    count_note.set(ha="right", va="bottom", transform=axes.transAxes)
    if len(indices) < len(points):
        obstacles = np.vstack([obstacles, count_note.get_window_extent().extents])
    placements = _place_labels(positions, obstacles, widths, np.array(axes.bbox.extents))
    to_data = axes.transData.inverted().transform
    for index, (box, _) in placements.items():
        x, y = to_data((box[:2] + box[2:]) / 2)
        axes.text(x, y, texts[index], size=font_size, ha="center", va="center", bbox=_LABEL_BACKGROUND, zorder=2.5)
    leaders = [to_data([positions[index], end]) for index, (_, end) in placements.items()]
    axes.add_collection(LineCollection(leaders, colors=MUTED_COLOUR, linewidths=0.4, zorder=2.6), autolim=False)
    if len(placements) < len(points):
        count_note.set_text(f"{len(placements)} of {len(points)} points are labelled")
    else:
        count_note.remove()


def _place_labels(
    positions: Array, obstacles: Array, widths: Mapping[int, float], bounds: Array
) -> dict[int, tuple[Array, Array]]:
    """Return each label's box and leader line end. Greedy, densest point first, followed by two refinement passes."""
    candidates = {
        index: _list_candidate_positions(index, positions, obstacles, width, bounds) for index, width in widths.items()
    }
    order = sorted(widths, key=lambda index: -np.sum(np.hypot(*(positions - positions[index]).T) < NEIGHBOUR_DISTANCE))
    placements: dict[int, tuple[Array, Array]] = {}
    for index in order * 3:
        placements.pop(index, None)
        boxes, ends, cost = candidates[index]
        if placements:
            placed_boxes, placed_ends = (np.array(column) for column in zip(*placements.values(), strict=True))
            is_free = ~_compute_overlaps(boxes, placed_boxes).any(axis=1)
            boxes, ends, cost = boxes[is_free], ends[is_free], cost[is_free]
            crossings = _compute_intersections(positions[index], ends, placed_boxes).sum(axis=1)
            cost = cost + LABEL_CROSSING_COST * (
                crossings + _compute_intersections(positions[list(placements)], placed_ends, boxes).sum(axis=0)
            )
        if len(cost):
            placements[index] = boxes[cost.argmin()], ends[cost.argmin()]
    return placements


def _list_candidate_positions(
    index: int, positions: Array, obstacles: Array, width: float, bounds: Array
) -> tuple[Array, Array, Array]:
    """Return the boxes, leader line ends and costs of the label positions within `bounds` that avoid `obstacles`."""
    half_size = np.array([width / 2 + 1.5, LABEL_HALF_HEIGHT])
    ends = positions[index] + _DIRECTIONS * _LEADER_LENGTHS[:, None]
    # A leader line attaches to the label's nearest end, or to its middle if the line is vertical.
    direction_x, direction_y = np.round(_DIRECTIONS, 6).T
    centres = ends + half_size * np.column_stack([np.sign(direction_x), np.where(direction_x == 0, direction_y, 0)])
    boxes = np.hstack([centres - half_size, centres + half_size])
    is_inside = (boxes[:, :2] >= bounds[:2]).all(axis=1) & (boxes[:, 2:] <= bounds[2:]).all(axis=1)
    is_valid = is_inside & ~_compute_overlaps(boxes, obstacles).any(axis=1)
    boxes, ends = boxes[is_valid], ends[is_valid]
    return (
        boxes,
        ends,
        _LEADER_LENGTHS[is_valid]
        + MARKER_CROSSING_COST * _compute_intersections(positions[index], ends, obstacles).sum(axis=1),
    )


def _compute_overlaps(first_boxes: Array, second_boxes: Array) -> NDArray[np.bool_]:
    first, second = first_boxes.T[:, :, None], second_boxes.T[:, None, :]
    return np.asarray((first[0] < second[2]) & (second[0] < first[2]) & (first[1] < second[3]) & (second[1] < first[3]))


def _compute_intersections(starts: Array, ends: Array, boxes: Array) -> NDArray[np.bool_]:
    """Return a line-by-box matrix that is True where the extents overlap and the box has corners on both sides."""
    starts = np.broadcast_to(starts, ends.shape)
    extents_overlap = _compute_overlaps(np.hstack([np.minimum(starts, ends), np.maximum(starts, ends)]), boxes)
    (dx, dy), (x, y) = (ends - starts).T[:, :, None], starts.T[:, :, None]
    (mid_x, mid_y), (half_x, half_y) = (boxes[:, :2] + boxes[:, 2:]).T / 2, (boxes[:, 2:] - boxes[:, :2]).T / 2
    return np.asarray(
        extents_overlap & (abs(dx * (mid_y - y) - dy * (mid_x - x)) < abs(dx) * half_y + abs(dy) * half_x)
    )
