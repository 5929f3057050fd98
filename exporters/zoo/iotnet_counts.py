"""Closed-form costs of IoTNet, for searching thousands of configurations without building them."""

from decimal import Decimal

from exporters.model import Counts
from exporters.zoo.catalog import IMAGE_SHAPE


def compute_widths(k: float | Decimal) -> tuple[int, int, int]:
    """Return floor(16k), floor(32k) and floor(64k), computed from the decimal representation of `k`."""
    decimal_k = Decimal(str(k))
    return int(16 * decimal_k), int(32 * decimal_k), int(64 * decimal_k)


def compute_counts(groups: int, blocks: int, k: float | Decimal, classes: int, square: bool = False) -> Counts:
    """Return the counts that the exported graph has. `square` selects the variant with 3x3 convolutions."""
    image_channels, height, width = IMAGE_SHAPE
    area = height * width
    channels = compute_widths(k)[0]
    params = 9 * image_channels * channels
    macs = params * area
    other_flops = 0  # the FLOPs that are not multiply-adds
    for group, out_channels in enumerate(compute_widths(k)[:groups]):
        for block in range(blocks):
            weight_count = (
                9 * channels * out_channels if square else 3 * channels * out_channels + 3 * out_channels * out_channels
            )
            other_flops += 3 * channels * area  # BN and ReLU
            if group and not block:
                other_flops += 2 * channels * area  # a pool on each path
                area //= 4
                weight_count += channels * out_channels
            other_flops += 0 if square else out_channels * area
            macs += weight_count * area
            params += weight_count + 2 * channels
            channels = out_channels
    other_flops += 3 * channels * area
    macs += channels * classes
    params += 2 * channels + (channels + 1) * classes
    return Counts(macs, macs + other_flops, params)
