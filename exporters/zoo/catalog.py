"""The zoo's names, suites and published figures."""

import csv
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from exporters.errors import ModelError
from exporters.model import ModelMetadata, PaperFigures
from exporters.spelling import find_closest_match

INPUT_NAME = "image"
IMAGE_SHAPE = (3, 32, 32)

# IoTNet's paper tries up to 5 blocks and K near 1. The largest network allowed here has about 650 MB of weights.
MAX_GROUPS = 3
MAX_BLOCKS = 50
MIN_K = Decimal("0.0625")  # below this the first group has no channel
MAX_K = Decimal(10)

DEFAULT_DATASET = "cifar10"
DATASETS = {"cifar10": ("CIFAR-10", 10), "svhn": ("SVHN", 10), "gtsrb": ("GTSRB", 43), "cifar100": ("CIFAR-100", 100)}

_FAMILIES = {
    "effnet-v1": "EffNet V1",
    "effnet-v2": "EffNet V2",
    "mobilenet": "MobileNet",
    "mobilenetv2": "MobileNetV2",
    "shufflenet": "ShuffleNet",
    "effnet-v1-large": "EffNet V1 large",
    "mobilenet-large": "MobileNet large",
    "shufflenet-large": "ShuffleNet large",
    "munet": "MUNet",
    "munet-wide": "MUNet wide",
    "munet-u1": "MUNet U=1",
    "munet-u3": "MUNet U=3",
    "munet-single": "MUNet single",
    "mobilenet-1x": "MobileNet 1x",
    "shufflenet-1x": "ShuffleNet 1x",
    "gapcnn": "GAP-CNN",
    "classic-cnn": "Classic CNN",
}
_FLOP_UNITS = {"iotnet": "MAC + 2*BN + ReLU + pool inputs", "2mac": "2*MAC", "ops": "mult + add + if"}
_IOTNET_PATTERN = re.compile(r"(iotnet|iotnet3x3)-([0-9]{1,9})-([0-9]{1,9})-k([0-9]{0,9}\.?[0-9]{1,20})")


@dataclass(frozen=True)
class ZooSpec:
    """The parameters that define one zoo network."""

    name: str
    architecture: str  # the name without size and dataset: "iotnet", "iotnet3x3", "munet-wide", "gapcnn"
    classes: int
    dataset: str  # a key of DATASETS; metadata.dataset is the display name
    metadata: ModelMetadata
    groups: int = 0  # groups, blocks and k apply only to IoTNet
    blocks: int = 0
    k: Decimal = Decimal(0)


def _read_published_figures() -> dict[str, tuple[str, PaperFigures]]:
    def parse_number(text: str) -> float | None:
        return float(text) if text else None

    lines = Path(__file__).with_name("published.csv").read_text(encoding="utf-8").splitlines()
    return {
        row["name"]: (
            row["fidelity"],
            PaperFigures(
                row["paper"],
                int(row["flops"]) if row["flops"] else None,
                _FLOP_UNITS.get(row["unit"]),
                *(parse_number(row[key]) for key in ("accuracy", "memory_mb", "pi_ms", "pc_ms")),
            ),
        )
        for row in csv.DictReader(lines)
    }


_PUBLISHED = _read_published_figures()

SUITES: dict[str, tuple[str, ...]] = {
    "table14": (
        "iotnet-3-4-k0.7",
        "iotnet-3-2-k0.68",
        "iotnet-3-5-k0.14-svhn",
        "iotnet-3-2-k0.22-gtsrb",
        "iotnet-3-2-k0.18-gtsrb",
    ),
    "cifar10": (
        "effnet-v1-large",
        "mobilenet-large",
        "shufflenet-large",
        "effnet-v1",
        "effnet-v2",
        "mobilenetv2",
        "iotnet-3-4-k0.7",
        "mobilenet",
        "shufflenet",
        "iotnet-3-2-k0.68",
    ),
    "svhn": (
        "effnet-v2-svhn",
        "mobilenetv2-svhn",
        "effnet-v1-svhn",
        "mobilenet-svhn",
        "shufflenet-svhn",
        "iotnet-3-5-k0.14-svhn",
    ),
    "gtsrb": (
        "effnet-v2-gtsrb",
        "mobilenetv2-gtsrb",
        "mobilenet-gtsrb",
        "shufflenet-gtsrb",
        "iotnet-3-2-k0.22-gtsrb",
        "effnet-v1-gtsrb",
        "iotnet-3-2-k0.18-gtsrb",
    ),
    "munet": ("mobilenet-1x", "shufflenet-1x", "munet", "munet-cifar100"),
    "all": tuple(_PUBLISHED),
}


def get_zoo_spec(name: str) -> ZooSpec:
    """Return the spec of the network `name`, ignoring case. Raise ModelError if there is none."""
    base, dataset = _split_dataset(name.strip().lower())
    if base in _FAMILIES:
        return _create_spec(base, base, dataset, _FAMILIES[base])
    if match := _IOTNET_PATTERN.fullmatch(base):
        return _create_iotnet_spec(name, match, dataset)
    raise ModelError(_describe_unknown_name(name))


def _split_dataset(name: str) -> tuple[str, str]:
    base, _, suffix = name.rpartition("-")
    return (base, suffix) if suffix in DATASETS else (name, DEFAULT_DATASET)


def _create_iotnet_spec(name: str, match: re.Match[str], dataset: str) -> ZooSpec:
    architecture, groups, blocks, k = match[1], int(match[2]), int(match[3]), Decimal(match[4]).normalize()
    if not (1 <= groups <= MAX_GROUPS and 1 <= blocks <= MAX_BLOCKS and MIN_K <= k <= MAX_K):
        raise ModelError(
            f"model {name!r} is out of range: in {architecture}-G-N-kK, G is 1 to {MAX_GROUPS}, "
            f"N is 1 to {MAX_BLOCKS} and K is {MIN_K} to {MAX_K}"
        )
    family = f"{architecture.replace('iotnet', 'IoTNet')}-{groups}-{blocks}"
    return _create_spec(f"{architecture}-{groups}-{blocks}-k{k:f}", architecture, dataset, family, groups, blocks, k)


def _create_spec(
    base: str, architecture: str, dataset: str, family: str, groups: int = 0, blocks: int = 0, k: Decimal = Decimal(0)
) -> ZooSpec:
    name = base if dataset == DEFAULT_DATASET else f"{base}-{dataset}"
    dataset_name, classes = DATASETS[dataset]
    fidelity, published = _PUBLISHED.get(name) or (_get_unpublished_fidelity(architecture), None)
    metadata = ModelMetadata(family, float(k) or None, dataset_name, fidelity, trained=False, published=published)
    return ZooSpec(name, architecture, classes, dataset, metadata, groups, blocks, k)


def _get_unpublished_fidelity(architecture: str) -> str | None:
    """Return the fidelity of a network without published counts: "assumed" if its layers are assumed, else None."""
    is_assumed = architecture == "iotnet3x3" or (
        architecture in _PUBLISHED and _PUBLISHED[architecture][0] == "assumed"
    )
    return "assumed" if is_assumed else None


def _describe_unknown_name(name: str) -> str:
    if name.lower() in SUITES:
        return f"{name!r} is a suite, not a model; use --suite {name.lower()}"
    dataset_variants = [f"{base}-{dataset}" for base in _FAMILIES for dataset in DATASETS if dataset != DEFAULT_DATASET]
    suggestion = find_closest_match(name, [*_PUBLISHED, *_FAMILIES, *dataset_variants])
    return f"unknown model {name!r}; did you mean {suggestion!r}? `bench models` lists the zoo"
