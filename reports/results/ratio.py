"""The confidence interval of the ratio of two times that were measured independently."""

import math

from reports.results.records import Row


def compute_ratio_interval(numerator: Row, denominator: Row) -> tuple[float, float] | None:
    """Return the 95% interval of the ratio of the rows' `ms_per_image`, or None if a row has no interval.

    The errors are independent, so their logarithms add in quadrature. The lower and upper bounds are computed
    separately because the rows' intervals can be asymmetric (the MOVER method of Zou and Donner).
    """
    numerator_errors, denominator_errors = _get_log_errors(numerator), _get_log_errors(denominator)
    if not (numerator_errors and denominator_errors and numerator.ms_per_image and denominator.ms_per_image):
        return None
    ratio = numerator.ms_per_image / denominator.ms_per_image
    lower_error = math.hypot(numerator_errors[0], denominator_errors[1])
    upper_error = math.hypot(numerator_errors[1], denominator_errors[0])
    return ratio * math.exp(-lower_error), ratio * math.exp(upper_error)


def _get_log_errors(row: Row) -> tuple[float, float] | None:
    """Return the log distances from `row.ms_per_image` to its lower and upper bounds."""
    if not (row.ms_per_image and row.ms_low and row.ms_high):
        return None
    return math.log(row.ms_per_image / row.ms_low), math.log(row.ms_high / row.ms_per_image)
