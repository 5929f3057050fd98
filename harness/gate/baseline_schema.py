"""The schema of baseline.json. Field names are stored keys: renaming or removing one requires a migration."""

from typing import Literal

from pydantic import BaseModel

from harness.cases.snapshot import RelativePath, Snapshot


class BaselineRequest(BaseModel):
    """The arguments that rebuild a model from the checkout. Paths are relative to the working directory."""

    source: str
    name: str | None = None
    batch: int | None = None
    shapes: dict[str, tuple[int, ...]] = {}
    values: dict[str, str] = {}
    weights: str | None = None


class BaselineBudget(BaseModel):
    ms_per_image: float | None = None
    memory_mb: float | None = None
    call_ms_p99: float | None = None
    load_ms: float | None = None
    file_mb: float | None = None


class BaselineRuntime(BaseModel):
    name: str = "onnxruntime"
    version: str | None = None  # the exact version, if --runtime specified it
    ceiling: str | None = None  # the maximum version, which applies if `version` is None
    precision: str = "f32"


class BaselineModel(BaseModel):
    name: str
    plain: Snapshot
    tuned: RelativePath | None = None  # a copy of the tuned directory, which contains `plain`
    tuned_sha256: str | None = None
    request: BaselineRequest
    in_suite: bool
    threshold: float | None = None
    budgets: dict[str, BaselineBudget] = {}  # by device name, or "*" for all devices


class BaselineManifest(BaseModel):
    format: Literal["edge-bench-baseline"] = "edge-bench-baseline"
    version: Literal[1] = 1
    commit: str | None
    suite_file: str | None  # reloaded by every check
    whole_suite: bool  # if True, a model that was added to the suite later fails the check
    batch: int | None
    threads: int | None
    runtime: BaselineRuntime
    models: list[BaselineModel]
