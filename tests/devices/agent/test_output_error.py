"""The int8 error is measured per channel, over all outputs and batches."""

import numpy as np
import pytest

from devices.agent.output_error import ErrorAccumulator


def compute_error(*batches):
    accumulator = ErrorAccumulator()
    for actual_outputs, expected_outputs in batches:
        accumulator.add_batch(actual_outputs, expected_outputs)
    return accumulator.compute_error()


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 6), 1), ((2, 6, 8, 8), 1), ((2, 8, 8, 6), 3), ((2, 6, 2000), 1), ((2, 2000, 6), 2), ((2, 3, 4, 4, 6), 4)],
)
def test_zeroed_score_channel_in_second_output_gives_error_of_one(shape, axis):
    expected = np.full(shape, 640, np.float32)
    np.moveaxis(expected, axis, 0)[4:] = 0.5
    actual, first_output = np.where(expected < 1, 0, expected), np.ones((2, 3))
    assert compute_error(([first_output, actual], [first_output, expected])) == 1


def test_channel_magnitude_is_maximum_over_all_batches():
    batches = [([np.float32([[value + 1]])], [np.float32([[value]])]) for value in (4, 1)]
    assert compute_error(*batches) == 0.25


def test_zero_channel_uses_magnitude_of_output():
    assert compute_error(([np.float32([[1, 8]])], [np.float32([[0, 8]])])) == 0.125


def test_error_is_unknown_if_shapes_differ():
    assert compute_error(([np.ones((3, 6))], [np.ones((2, 6))])) is None


def test_non_finite_value_is_an_error_only_if_reference_differs():
    output = np.float32([[np.nan, np.inf, 1]])
    assert compute_error(([output], [output])) == 0
    assert not np.isfinite(compute_error(([output], [np.ones((1, 3))])))
