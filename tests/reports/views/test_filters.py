import pytest

from reports.errors import ResultsError
from reports.views.table14.filters import filter_rows
from tests.reports.row_fixtures import create_board_row, create_row


def test_filters_combine_and_reject_an_unknown_name():
    rows = [create_row("a"), create_row("b"), create_row("c"), create_board_row("a")]
    assert filter_rows(rows, {"model": "A, b", "device": "pc", "runtime": None}) == rows[:2]
    with pytest.raises(ResultsError, match=r"--device .pi. matches no row\. Choose from: pc, board"):
        filter_rows(rows, {"device": "pi"})
