"""The exceptions of the Python API. Their messages are those of the `bench` command."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_bench.results import CheckResults, RunResults


class BenchError(Exception):
    """The base class of the API's exceptions."""


class InvalidArgumentError(BenchError, ValueError):
    """An option, the inventory or a file is invalid. The command would exit with code 2."""


class InvalidModelError(InvalidArgumentError):
    """A model, its inputs or its weights are invalid."""


class MeasurementError(BenchError):
    """A model or a device failed. `results` holds the rows or verdicts, if the command produced any."""

    def __init__(self, message: str, results: "RunResults | CheckResults | None" = None) -> None:
        super().__init__(message)
        self.results = results
