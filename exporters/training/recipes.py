"""The training hyperparameters of each paper."""

import math
from dataclasses import dataclass, replace
from typing import Literal

MOMENTUM = 0.9  # Nesterov momentum, as in the MUNet paper; the IoTNet paper specifies none
FINE_TUNING_RATE_FACTOR = 0.1  # the full learning rate would overwrite the pretrained features
# The one-cycle schedule rises from 1/25 of the learning rate during the warmup, then decays to zero.
WARMUP_FRACTION, INITIAL_RATE_FACTOR = 0.3, 1 / 25


@dataclass(frozen=True)
class TrainingRecipe:
    name: str
    epochs: int
    rate: float
    weight_decay: float  # on convolution and linear weights, not on biases or batch normalisation
    optimiser: Literal["sgd", "adam"] = "sgd"
    batch: int = 128
    schedule: Literal["steps", "one-cycle"] = "steps"
    drops: tuple[float, ...] = ()  # fractions of the training at which the rate is multiplied by `drop`
    drop: float = 1.0
    shift: int = 0  # maximum random translation, in pixels
    padding: Literal["reflect", "constant"] = "reflect"  # fill mode for shifted images; constant is black
    flip: bool = False
    he_weights: bool = False  # use He initialization instead of PyTorch's default

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, a fraction of the training, whatever the epoch count."""
        if self.schedule == "steps":
            return self.rate * self.drop ** sum(progress >= milestone for milestone in self.drops)
        if progress < WARMUP_FRACTION:
            cosine_ramp = 1 - math.cos(math.pi * progress / WARMUP_FRACTION)
            return self.rate * (INITIAL_RATE_FACTOR + (1 - INITIAL_RATE_FACTOR) * cosine_ramp / 2)
        return self.rate * (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2


# Section 3.1.4: 200 epochs, with drops at 60, 120 and 160. It specifies no weight decay or batch size.
IOTNET = TrainingRecipe("IoTNet", 200, 0.1, 5e-4, drops=(60 / 200, 120 / 200, 160 / 200), drop=0.2, shift=4)
IOTNET_SVHN = TrainingRecipe("IoTNet", 200, 0.001, 0.0, optimiser="adam")
# Section 4.1 specifies no learning rate; 0.1 is conventional for 300 epochs of CIFAR.
MUNET = TrainingRecipe(
    "MUNet", 300, 0.1, 1e-4, drops=(0.5, 0.75), drop=0.1, shift=4, padding="constant", he_weights=True
)
# The image search paper specifies no recipe. Its networks are too small to benefit from shifts.
ONE_CYCLE = TrainingRecipe("one-cycle", 20, 0.1, 5e-4, schedule="one-cycle")


def get_default_recipe(architecture: str | None, dataset_kind: str | None) -> TrainingRecipe:
    """Return the recipe for `architecture` on `dataset_kind`. A baseline uses that of the paper that evaluates it.

    Only CIFAR is flipped: mirroring changes the meaning of digits and road signs, and possibly of a user's images.
    """
    flip = dataset_kind in ("CIFAR-10", "CIFAR-100")
    if architecture in ("gapcnn", "classic-cnn"):
        return replace(ONE_CYCLE, flip=flip)
    if architecture and (architecture.startswith("munet") or architecture.endswith("-1x")):
        return replace(MUNET, flip=flip)
    if dataset_kind == "SVHN":
        return IOTNET_SVHN
    if dataset_kind == "GTSRB":
        return replace(IOTNET, shift=0)
    return replace(IOTNET, flip=flip)
