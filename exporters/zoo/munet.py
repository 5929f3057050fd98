"""MUNet (Kim, Lee and Song, CVPR Workshops 2018).

The branches are not merged, because the paper evaluates the latency of many small convolutions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from exporters.zoo.catalog import ZooSpec
from exporters.zoo.layers import Classifier, Size, chain_layers, create_conv, create_global_pool

_FILTER_COUNT = 4
_BANK_COUNTS = {"munet-u1": 1, "munet-u3": 3}  # the paper's U, which is otherwise 2


def _create_conv_unit(in_channels: int, out_channels: int, kernel: Size) -> nn.Module:
    return chain_layers(
        conv=create_conv(in_channels, out_channels, kernel, bias=True), elu=nn.ELU(), bn=nn.BatchNorm2d(out_channels)
    )


class _OnePathUnit(nn.Module):
    def __init__(self, in_channels: int, filter_count: int) -> None:
        super().__init__()
        self.square = _create_conv_unit(in_channels, filter_count, 3)
        self.row = _create_conv_unit(filter_count, filter_count, (1, 3))
        self.column = _create_conv_unit(filter_count, filter_count, (3, 1))

    def forward(self, x: Tensor) -> Tensor:
        square = self.square(x)
        total: Tensor = self.row(square) + self.column(square)
        return total


class _TwoPathUnit(_OnePathUnit):
    def __init__(self, in_channels: int, filter_count: int, repeat_count: int) -> None:
        super().__init__(in_channels, filter_count)
        self.repeat_count = repeat_count

    def forward(self, x: Tensor) -> Tensor:
        square = self.square(x)
        return torch.cat([square + self.row(square), square + self.column(square)] * self.repeat_count, 1)


class _HalfUnit(nn.Module):
    def __init__(self, in_channels: int, kernel: Size) -> None:
        super().__init__()
        self.square = _create_conv_unit(in_channels, _FILTER_COUNT, 3)
        self.arm = _create_conv_unit(_FILTER_COUNT, _FILTER_COUNT, kernel)

    def forward(self, x: Tensor) -> Tensor:
        square = self.square(x)
        total: Tensor = square + self.arm(square)
        return total


class _Bank(nn.Module):
    """Applies `units` to one input and concatenates their outputs, then again the outputs indexed by `repeats`."""

    def __init__(self, units: Sequence[nn.Module], repeats: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.repeats = repeats
        for number, unit in enumerate(units, 1):
            self.add_module(f"branch{number}", unit)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [unit(x) for unit in self.children()]
        return torch.cat(outputs + [outputs[index] for index in self.repeats], 1)


def _create_half_bank(in_channels: int, unit_count: int) -> _Bank:
    return _Bank([_HalfUnit(in_channels, (3, 1) if index % 2 else (1, 3)) for index in range(unit_count)])


def _create_downsampling_bank(in_channels: int, filter_count: int, unit_count: int, repeats: tuple[int, ...]) -> _Bank:
    """Return the last bank of a stage, which reduces and pools each branch before the concatenation."""
    branches = [
        chain_layers(
            unit=_OnePathUnit(in_channels, filter_count),
            reduce=_create_conv_unit(filter_count, _FILTER_COUNT, 1),
            pool=nn.MaxPool2d(2),
        )
        for _ in range(unit_count)
    ]
    return _Bank(branches, repeats)


def build_munet(spec: ZooSpec, class_count: int) -> Classifier:
    bank_count = _BANK_COUNTS.get(spec.architecture, 2)
    filter_count, repeats = (6, ()) if spec.architecture == "munet-wide" else (_FILTER_COUNT, (1, 3))
    stage1_banks = {
        f"bank{number}": _Bank([_OnePathUnit(24, filter_count) for _ in range(4)], repeats)
        for number in range(1, bank_count)
    }
    stage1_banks[f"bank{bank_count}"] = _create_downsampling_bank(24, filter_count, 4, repeats=(1, 3))
    stage2_banks = {
        f"bank{number}": _Bank([_OnePathUnit(32, _FILTER_COUNT) for _ in range(8)]) for number in range(1, bank_count)
    }
    stage2_banks[f"bank{bank_count}"] = _create_downsampling_bank(32, _FILTER_COUNT, 8, repeats=(0, 1))
    stage3_bank = _Bank([_OnePathUnit(64, _FILTER_COUNT) for _ in range(16)])
    body = chain_layers(
        stage1=chain_layers(stem=_TwoPathUnit(3, 6, repeat_count=2), dropout=nn.Dropout(0.2), **stage1_banks),
        stage2=chain_layers(halves=_create_half_bank(24, 8), dropout=nn.Dropout(0.5), **stage2_banks),
        stage3=chain_layers(halves=_create_half_bank(40, 16), dropout=nn.Dropout(0.5), bank1=stage3_bank),
        **create_global_pool(),
    )
    return Classifier(body, 64, class_count)


def build_munet_single(spec: ZooSpec, class_count: int) -> Classifier:
    def create_stage(filter_count: int) -> nn.Module:
        return chain_layers(
            unit1=_OnePathUnit(64, filter_count),
            unit2=_OnePathUnit(filter_count, filter_count),
            reduce=_create_conv_unit(filter_count, filter_count, 1),
            pool=nn.MaxPool2d(2),
            unit3=_TwoPathUnit(filter_count, filter_count, repeat_count=1),
        )

    stages = {
        "stem": _TwoPathUnit(3, 16, repeat_count=2),
        "stage1": create_stage(32),
        "stage2": create_stage(64),
        "stage3": _OnePathUnit(128, 128),
    }
    return Classifier(chain_layers(**stages, **create_global_pool()), 128, class_count)
