"""The baseline networks of the IoTNet and MUNet papers."""

from collections.abc import Callable
from functools import partial
from math import gcd, prod

import torch
from torch import Tensor, nn

from exporters.zoo.catalog import IMAGE_SHAPE, ZooSpec
from exporters.zoo.layers import (
    Classifier,
    Residual,
    Size,
    chain_layers,
    create_conv,
    create_conv_bn,
    create_global_pool,
)

_WIDTHS = {"cifar10": (64, 128, 256), "cifar100": (64, 128, 256), "svhn": (12, 24, 48), "gtsrb": (8, 16, 32)}
_LARGE_CONFIGS = {  # widths, strides
    "effnet-v1-large": ((128, 128, 128, 512, 1024), (1, 2, 2, 2, 2)),
    "mobilenet-large": ((64, 64, 128, 128, 512), (2, 1, 2, 1, 2)),
    "shufflenet-large": ((64, 64, 256, 512, 512), (2, 1, 2, 1, 2)),
}
_MIN_BOTTLENECK_CHANNELS = 6  # the minimum in the EffNet paper


def _create_conv_pool_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return chain_layers(conv3x3=create_conv_bn(in_channels, out_channels, 3), pool=nn.MaxPool2d(stride))


def _create_mobilenet_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return chain_layers(
        depthwise=create_conv_bn(in_channels, in_channels, 3, stride, groups=in_channels),
        pointwise=create_conv_bn(in_channels, out_channels, 1),
    )


def _create_mobilenetv2_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return chain_layers(
        expand=create_conv_bn(in_channels, 2 * in_channels, 1),
        depthwise=create_conv_bn(2 * in_channels, 2 * in_channels, 3, stride, groups=2 * in_channels),
        project=create_conv_bn(2 * in_channels, out_channels, 1, relu=False),
    )


def _create_shufflenet_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    bottleneck_channels = max(_MIN_BOTTLENECK_CHANNELS, out_channels // 4)
    groups = gcd(4, in_channels, bottleneck_channels, out_channels)
    return chain_layers(
        reduce=create_conv_bn(in_channels, bottleneck_channels, 1, groups=groups),
        shuffle=nn.ChannelShuffle(groups),
        depthwise=create_conv_bn(
            bottleneck_channels, bottleneck_channels, 3, stride, groups=bottleneck_channels, relu=False
        ),
        expand=create_conv_bn(bottleneck_channels, out_channels, 1, groups=groups),
    )


def _create_effnet_block(in_channels: int, out_channels: int, stride: int, is_v2: bool = False) -> nn.Module:
    def create_conv_unit(
        in_channels: int,
        out_channels: int,
        kernel: Size,
        conv_stride: Size = 1,
        groups: int = 1,
        is_leaky: bool = False,
    ) -> nn.Module:
        relu = nn.LeakyReLU() if is_leaky else nn.ReLU()
        return chain_layers(
            conv=create_conv(in_channels, out_channels, kernel, conv_stride, groups),
            relu=relu,
            bn=nn.BatchNorm2d(out_channels),
        )

    bottleneck_channels = max(_MIN_BOTTLENECK_CHANNELS, out_channels // 2)
    depthwise_channels = 2 * bottleneck_channels if is_v2 else bottleneck_channels
    return chain_layers(
        reduce=create_conv_unit(in_channels, bottleneck_channels, 1, is_leaky=is_v2),
        depthwise1x3=create_conv_unit(bottleneck_channels, depthwise_channels, (1, 3), groups=bottleneck_channels),
        pool=nn.MaxPool2d((1, stride)) if stride > 1 else None,
        depthwise3x1=create_conv_unit(depthwise_channels, depthwise_channels, (3, 1), groups=depthwise_channels),
        expand=create_conv_unit(depthwise_channels, out_channels, (stride, 1), (stride, 1)),
    )


_BLOCK_FACTORIES: dict[str, Callable[[int, int, int], nn.Module]] = {
    "mobilenet": _create_mobilenet_block,
    "mobilenetv2": _create_mobilenetv2_block,
    "shufflenet": _create_shufflenet_block,
    "effnet-v1": _create_effnet_block,
    "effnet-v2": partial(_create_effnet_block, is_v2=True),
}


def build_staged_baseline(spec: ZooSpec, class_count: int) -> Classifier:
    """Build a baseline of the IoTNet paper (after Freeman et al., EffNet, 2018): stages, then one linear layer."""
    block_type = spec.architecture.removesuffix("-large")
    widths, strides = _LARGE_CONFIGS.get(spec.architecture, (_WIDTHS[spec.dataset], (2, 2, 2)))
    starts_with_block = block_type == "effnet-v1" or (block_type == "effnet-v2" and spec.dataset.startswith("cifar"))
    channels, image_size, _ = IMAGE_SHAPE
    stages = {}
    for number, (width, stride) in enumerate(zip(widths, strides, strict=True), 1):
        create_block = _BLOCK_FACTORIES[block_type] if number > 1 or starts_with_block else _create_conv_pool_block
        stages[f"stage{number}"] = create_block(channels, width, stride)
        channels = width
    return Classifier(
        chain_layers(**stages, flatten=nn.Flatten()), channels * (image_size // prod(strides)) ** 2, class_count
    )


def build_mobilenet_1x(spec: ZooSpec, class_count: int) -> Classifier:
    channels = 32
    layers: dict[str, nn.Module] = {"stem": create_conv_bn(3, channels, 3)}
    block_configs = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (1024, 2), (1024, 1))
    for number, (width, stride) in enumerate(block_configs, 1):
        layers[f"block{number}"] = _create_mobilenet_block(channels, width, stride)
        channels = width
    return Classifier(chain_layers(**layers, **create_global_pool()), channels, class_count)


class _ConcatUnit(nn.Module):
    """Concatenates the input, pooled if `stride` > 1, with the output of `main`."""

    def __init__(self, main: nn.Module, stride: int) -> None:
        super().__init__()
        self.main = main
        self.shortcut = nn.AvgPool2d(3, stride, 1) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.shortcut(x), self.main(x)], 1)


def _create_bottleneck(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    bottleneck_channels = out_channels // 4
    return chain_layers(
        reduce=create_conv_bn(in_channels, bottleneck_channels, 1),
        depthwise=create_conv_bn(
            bottleneck_channels, bottleneck_channels, 3, stride, groups=bottleneck_channels, relu=False
        ),
        expand=create_conv_bn(bottleneck_channels, out_channels, 1, relu=False),
    )


def build_shufflenet_1x(spec: ZooSpec, class_count: int) -> Classifier:
    channels = 24
    layers: dict[str, nn.Module] = {"stem": _create_conv_pool_block(3, channels, 2)}
    for stage, (width, unit_count, stride) in enumerate(((144, 2, 1), (288, 5, 2), (576, 2, 2)), 1):
        units: dict[str, nn.Module] = {}
        for unit in range(1, unit_count + 1):
            if unit == 1:
                units["unit1"] = _ConcatUnit(_create_bottleneck(channels, width - channels, stride), stride)
            else:
                units[f"unit{unit}"] = Residual(_create_bottleneck(width, width, 1))
            units[f"relu{unit}"] = nn.ReLU()
        layers[f"stage{stage}"] = chain_layers(**units)
        channels = width
    return Classifier(chain_layers(**layers, **create_global_pool()), channels, class_count)
