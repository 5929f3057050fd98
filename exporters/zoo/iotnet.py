"""IoTNet (Lawrence and Zhang, Sensors 2019) and its counterpart with 3x3 convolutions."""

from torch import nn

from exporters.zoo.catalog import ZooSpec
from exporters.zoo.iotnet_counts import compute_widths
from exporters.zoo.layers import Classifier, Residual, chain_layers, create_conv, create_global_pool


def build_iotnet(spec: ZooSpec, class_count: int) -> Classifier:
    channels = compute_widths(spec.k)[0]
    layers: dict[str, nn.Module] = {"stem": create_conv(3, channels, 3)}
    for group, width in enumerate(compute_widths(spec.k)[: spec.groups], 1):
        blocks = {}
        for block in range(1, spec.blocks + 1):
            downsample = group > 1 and block == 1
            blocks[f"block{block}"] = _create_block(
                channels, width, downsample, square=spec.architecture == "iotnet3x3"
            )
            channels = width
        layers[f"group{group}"] = chain_layers(**blocks)
    return Classifier(
        chain_layers(**layers, bn=nn.BatchNorm2d(channels), relu=nn.ReLU(), **create_global_pool()),
        channels,
        class_count,
    )


def _create_block(in_channels: int, out_channels: int, downsample: bool, square: bool) -> Residual:
    filters: dict[str, nn.Module]
    if square:
        filters = {"conv3x3": create_conv(in_channels, out_channels, 3)}
    else:
        filters = {"conv1x3": create_conv(in_channels, out_channels, (1, 3)), "relu2": nn.ReLU()}
        filters["conv3x1"] = create_conv(out_channels, out_channels, (3, 1))
    main = chain_layers(
        bn=nn.BatchNorm2d(in_channels), relu=nn.ReLU(), pool=nn.AvgPool2d(2) if downsample else None, **filters
    )
    return Residual(
        main,
        chain_layers(pool=nn.AvgPool2d(2), conv1x1=create_conv(in_channels, out_channels, 1)) if downsample else None,
    )
