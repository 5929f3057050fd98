"""The values that the Python API returns. Their fields are the keys of the commands' JSON output."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from edge_bench._command import CommandReply, run_command

if TYPE_CHECKING:
    import pandas


class _JsonRecord(dict[str, Any]):
    """A JSON object whose keys are also attributes. Subclasses annotate the main keys."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}; its fields are {', '.join(self)}")
        return _JsonRecord(self[name]) if isinstance(self[name], dict) else self[name]

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self]


class ResultRow(_JsonRecord):
    """One case on one device, with the keys of `bench report --format json`."""

    model: str
    device: str
    runtime: str
    batch: int | None
    threads: int | None
    status: Literal["ok", "failed"]
    message: str | None
    warnings: list[str]
    spoiled: list[str]
    macs: int | None
    flops: int | None
    params: int | None
    ms_per_image: float | None
    ms_low: float | None
    ms_high: float | None
    memory_mb: float | None
    accuracy: float | None


class CheckVerdict(_JsonRecord):
    """One model on one device, with the keys of `bench check --format json`. Changes are percentages."""

    model: str
    device: str
    verdict: str
    change: float | None
    change_low: float | None
    change_high: float | None
    reasons: list[str]
    warnings: list[str]


class _CommandOutput:
    """Shows a command's tables, as text or in Jupyter."""

    def __init__(self, reply: CommandReply) -> None:
        self._reply = reply

    def __repr__(self) -> str:
        return self._reply.stdout.rstrip("\n")

    def _repr_html_(self) -> str | None:
        return self._reply.html or None


class RunResults(_CommandOutput):
    """The rows of `run` or `load_results`."""

    def __init__(self, reply: CommandReply, paths: Sequence[Path]) -> None:
        super().__init__(reply)
        self.rows = list(map(ResultRow, reply.records))
        self.paths = list(paths)  # the results files or directories

    def __iter__(self) -> Iterator[ResultRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return one row per case. Nested keys become columns such as `machine_cpu`."""
        return _create_data_frame(self.rows)

    def render_report(self, format: str, **options: Any) -> str:
        """Return the output of `bench report --format FORMAT` for `paths`."""
        return run_command("report", self.paths, options | {"format": format}, quiet=True).stdout


class CheckResults(_CommandOutput):
    """The verdicts of `check`. It is true only if the check passed."""

    def __init__(self, reply: CommandReply) -> None:
        super().__init__(reply)
        self.verdicts = list(map(CheckVerdict, reply.records))
        self.exit_code = reply.exit_code
        self.passed = reply.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed

    def to_pandas(self) -> "pandas.DataFrame":
        """Return one row per verdict. Nested keys become columns such as `new_memory_mb`."""
        return _create_data_frame(self.verdicts)


class TuningSummary(_CommandOutput):
    """The outcome of `tune`. It is path-like, so `run` and `check` accept it as a model."""

    def __init__(self, reply: CommandReply, result: dict[str, Any], path: Path) -> None:
        super().__init__(reply)
        self.path = path
        self.result = _JsonRecord(result)  # the `result` object of tuning.json
        self.speedup: float | None = result["speedup"]

    def __fspath__(self) -> str:
        return str(self.path)


def _create_data_frame(records: Iterable[_JsonRecord]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas; run `pip install pandas`") from error
    return pandas.json_normalize(list(map(dict, records)), sep="_")
