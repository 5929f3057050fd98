import numpy as np
import pytest

from devices.agent.messages import InputSpec
from devices.agent.tensors import create_feeds, pack_output
from devices.errors import WorkerError
from harness.measurement import output_check

EXPECTED_OUTPUT = np.linspace(-10, 10, 50, dtype=np.float32).reshape(5, 10)


def check_output(actual, expected=EXPECTED_OUTPUT, inexact_reason=None):
    return output_check.check_outputs([pack_output(actual)], [pack_output(expected)], inexact_reason)


def test_rounding_error_passes():
    assert check_output(EXPECTED_OUTPUT + 0.005) == []


@pytest.mark.parametrize(
    "actual",
    [
        EXPECTED_OUTPUT + 0.02,
        EXPECTED_OUTPUT[::-1],
        EXPECTED_OUTPUT[:4],
        np.where(EXPECTED_OUTPUT > 9.9, np.nan, EXPECTED_OUTPUT),
    ],
)
def test_wrong_float_output_fails(actual):
    with pytest.raises(WorkerError, match="wrong output"):
        check_output(actual.astype(np.float32))


def test_inexact_output_gives_warning():
    assert "quantised" in check_output(EXPECTED_OUTPUT + 1, inexact_reason="quantised")[0]
    assert "discrete" in check_output(np.arange(5), np.arange(5)[::-1])[0]
    assert (
        "half-precision"
        in check_output((EXPECTED_OUTPUT + 1).astype(np.float16), EXPECTED_OUTPUT.astype(np.float16))[0]
    )


def test_sequence_of_maps_is_compared_by_value():
    with pytest.raises(WorkerError):
        check_output([{"a": 0.1, "b": 0.9}], [{"a": 0.9, "b": 0.1}])


def test_large_output_is_sampled_from_every_image():
    expected = np.ones((128, 100_000), np.float32)
    actual = expected.copy()
    actual[77] = 0
    with pytest.raises(WorkerError):
        check_output(actual, expected)


def test_generated_inputs_differ_per_image_and_stay_in_range():
    spec = InputSpec("x", "int32", [4, 50_000], batch_axis=0, low=3, high=5, file=None)
    values = create_feeds([spec])["x"]
    assert set(np.unique(values)) == {3, 4, 5} and len(np.unique(values, axis=0)) == 4
