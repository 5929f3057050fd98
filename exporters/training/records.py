"""The types for training requests, plans, progress events and results."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporters.training.recipes import TrainingRecipe


@dataclass(frozen=True)
class TrainingOptions:
    """Options that affect the trained weights. None selects the default."""

    epochs: int | None = None
    seed: int | None = None
    weights: Path | None = None  # a weights file or training directory, to fine-tune with a new head
    batch: int | None = None
    rate: float | None = None
    flip: bool | None = None
    float32: bool | None = None  # use float32 even if bfloat16 is faster

    def with_defaults(self, defaults: "TrainingOptions") -> "TrainingOptions":
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class TrainingRequest:
    model: str  # a zoo name or file.py:function
    output_directory: Path
    options: TrainingOptions = field(default_factory=TrainingOptions)
    validate: bool = False  # evaluate on a seeded holdout of the training split, and never read the test split
    resume: bool = False  # options that are None take the values stored in `output_directory`


@dataclass(frozen=True)
class TrainingPlan:
    """A request with every default resolved. Requests with equal plans are the same training."""

    model: str
    code_sha256: str | None  # of a user's file.py
    data_sha256: str
    scored_on: str  # "test", "validation", or "held-out" for a holdout of the training split
    seed: int
    weights_sha256: str | None
    float32: bool
    recipe: TrainingRecipe


@dataclass(frozen=True)
class EpochResult:
    number: int  # from 1
    loss: float
    rate: float  # at its last step
    accuracy: float  # percent
    seconds: float


@dataclass(frozen=True)
class TrainingRecord:
    """The state of a training. It is written first to claim the directory; `accuracy` marks it finished."""

    version: int
    plan: TrainingPlan
    options: TrainingOptions
    data: str
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    training_images: int
    scored_images: int
    processor: str
    torch: str
    history: tuple[EpochResult, ...] = ()
    accuracy: float | None = None


@dataclass(frozen=True)
class TrainingResult:
    directory: Path
    plan: TrainingPlan
    accuracy: float  # percent: top-1 of the final weights, by PyTorch in float32 on the CPU
    image_count: int  # number of evaluated images
    history: tuple[EpochResult, ...]

    @property
    def split(self) -> str:
        return self.plan.scored_on

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.history)


@dataclass(frozen=True)
class TrainingMessage:
    """A message for the user."""

    message: str


@dataclass(frozen=True)
class TrainingProgress:
    """The current epoch and step, and the estimated remaining time."""

    epoch: int
    epoch_count: int
    step: int
    step_count: int
    remaining_seconds: float


TrainingEvent = TrainingMessage | TrainingProgress | EpochResult
ProgressCallback = Callable[[TrainingEvent], None]
