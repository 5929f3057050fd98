"""Batching, augmentation, optimizer steps and evaluation."""

import ctypes
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from exporters.training.planning import DatasetSubset
from exporters.training.recipes import MOMENTUM, TrainingRecipe

# Enough images for the mean and variance to converge, at a small cost relative to an epoch.
BATCH_NORM_SAMPLE_SIZE = 10_000
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


def iter_batches(subset: DatasetSubset, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield uint8 images and labels in batches of nearly equal size; a small batch destabilizes batch norm."""
    for rows in np.array_split(subset.rows, subset.count_batches(batch_size)):
        yield torch.from_numpy(subset.split.images[rows]), torch.from_numpy(subset.split.labels[rows])


class NormalizedNetwork(nn.Module):
    """A network that takes pixel values in [0, 1] and normalizes them with `mean` and `std`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("scale", 1 / torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        scores: Tensor = self.network((image - self.mean) * self.scale)
        return scores


def compute_channel_statistics(subset: DatasetSubset) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the per-channel mean and standard deviation of `subset`, for pixel values in [0, 1]."""
    counts = np.zeros((3, 256))
    for images, _ in iter_batches(subset, 1024):
        counts += [torch.bincount(images[:, channel].flatten(), minlength=256).numpy() for channel in range(3)]
    frequencies, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(axis=1))
    return tuple(mean.tolist()), tuple(np.maximum(std, 1 / 255).tolist())  # a channel may be constant


def augment_images(images: Tensor, recipe: TrainingRecipe) -> Tensor:
    """Apply an independent random shift and flip to every image, using vectorized operations."""
    image_count, _, height, width = images.shape
    if recipe.shift:
        padded = nn.functional.pad(images, [recipe.shift] * 4, mode=recipe.padding)
        row_offsets, column_offsets = torch.randint(2 * recipe.shift + 1, (2, image_count))
        images = padded.unfold(2, height, 1).unfold(3, width, 1)[
            torch.arange(image_count), :, row_offsets, column_offsets
        ]
    if recipe.flip:
        images = torch.where(torch.rand(image_count, 1, 1, 1) < 0.5, images.flip(3), images)
    return images


@dataclass(frozen=True)
class ComputeConfig:
    device: str = "cpu"
    bfloat16: bool = False  # training steps only; weights and evaluation stay in float32
    channels_last: bool = True

    def __str__(self) -> str:
        return f"{self.device} in {'bfloat16' if self.bfloat16 else 'float32'}"

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def prepare_input(self, images: Tensor) -> Tensor:
        return images.to(self.device).contiguous(memory_format=self.layout).float().div_(255)


def select_compute_config(float32: bool, is_user_network: bool, architecture: str = "") -> ComputeConfig:
    """Return the fastest available device, precision and memory format.

    A user-defined network keeps float32 and the contiguous format, which its code (`view`, for example) may require.
    """
    if torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
        return ComputeConfig("cuda", channels_last=not is_user_network)
    if torch.backends.mps.is_available():
        return ComputeConfig("mps", channels_last=False)
    # Without these instructions bfloat16 is emulated, and slower than float32.
    has_native_bfloat16 = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    bfloat16 = has_native_bfloat16 and not (float32 or is_user_network)
    has_odd_channel_counts = architecture.startswith("iotnet") and not bfloat16  # a third slower with channels_last
    return ComputeConfig("cpu", bfloat16, channels_last=not (is_user_network or has_odd_channel_counts))


class TrainingEngine:
    """A model with its optimizer and compute configuration."""

    def __init__(self, model: NormalizedNetwork, recipe: TrainingRecipe, processor: ComputeConfig) -> None:
        _configure_malloc()
        self.recipe = recipe
        self.processor = processor
        self.model = model.to(processor.device, memory_format=processor.layout)  # type: ignore[call-overload]
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {
                "params": [parameter for parameter in trainable_parameters if parameter.ndim > 1],
                "weight_decay": recipe.weight_decay,
            },
            {"params": [parameter for parameter in trainable_parameters if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = (
            torch.optim.Adam(groups, recipe.rate, foreach=True)
            if recipe.optimiser == "adam"
            else torch.optim.SGD(groups, recipe.rate, MOMENTUM, nesterov=True, foreach=True)
        )

    def train_batch(self, images: Tensor, labels: Tensor, learning_rate: float) -> float:
        """Run one optimizer step on a batch of uint8 `images`, and return the loss."""
        if not self.model.training:
            self.model.train()
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate
        with torch.autocast("cpu", torch.bfloat16, enabled=self.processor.bfloat16):
            scores = self.model(self.processor.prepare_input(augment_images(images, self.recipe)))
        loss = nn.functional.cross_entropy(scores.float(), labels.to(self.processor.device))
        self.optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimiser.step()
        return loss.item()

    @torch.no_grad()
    def measure_accuracy(self, subset: DatasetSubset) -> float:
        """Return the top-1 accuracy on `subset` in percent, computed in float32."""
        self.model.eval()
        correct_count = sum(
            int((self.model(self.processor.prepare_input(images)).argmax(1).cpu() == labels).sum())
            for images, labels in iter_batches(subset, self.recipe.batch)
        )
        return 100 * correct_count / len(subset)

    @torch.no_grad()
    def recompute_batch_norm_statistics(self, subset: DatasetSubset, seed: int) -> None:
        """Recompute the batch normalization statistics on `subset` under inference conditions.

        The running statistics lag the weights, especially after few steps, and include dropout and augmentation.
        """
        self.model.eval()
        layers = [layer for layer in self.model.modules() if isinstance(layer, BatchNorm)]
        momenta = [layer.momentum for layer in layers]
        for layer in layers:
            layer.train().reset_running_stats()
            layer.momentum = None  # cumulative average
        for images, _ in (
            iter_batches(subset.shuffle_rows(seed, BATCH_NORM_SAMPLE_SIZE), self.recipe.batch) if layers else ()
        ):
            self.model(self.processor.prepare_input(images))
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval().momentum = momentum

    def move_to_cpu(self) -> None:
        """Move the model to the CPU for the final evaluation; a GPU may compute float32 with lower precision."""
        self.processor = ComputeConfig(channels_last=self.processor.channels_last)
        self.model.cpu()


@cache
def _configure_malloc() -> None:
    """Make glibc retain freed memory; by default every step unmaps its activations and page-faults them again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_threshold, 32 << 20)  # the maximum that glibc accepts
        mallopt(m_trim_threshold, 1 << 30)
