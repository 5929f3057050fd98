"""Approximate cost of a convolution in onnxruntime's blocked layout, in peak-rate multiply-adds per image.

The estimate only guides choices within a recipe; the speed of a recipe is measured on the device. The constants come
from timing single layers on one AVX-512 core.
"""

from math import prod

from exporters.rewrites.filters import Filter, Pair

MIN_BLOCK_SIZE = 8  # with a smaller block, onnxruntime may have no blocked kernels at all
WRITE_COST = 5  # cost of writing one element
DEPTHWISE_MAC_COST = 1.7  # every multiply-add needs its own load
SINGLE_BLOCK_FACTOR = 1.3  # with one block of outputs, each loaded input is used only once
ROW_PADDING_PIXELS = 3  # overhead per padded row, whose ends are computed one pixel at a time
ROW_OVERHEAD_PIXELS = 1  # overhead of starting a row


def round_up_to_block(channels: int, block_size: int) -> int:
    return -(-channels // block_size) * block_size


def estimate_dense_cost(
    input_channels: int, output_channels: int, kernel: Pair, output_size: Pair, block_size: int, padded: bool
) -> float:
    """Return the cost of an ungrouped convolution. `padded` is True if it has left or right padding."""
    output_channels = round_up_to_block(output_channels, block_size)
    # An input narrower than a block is not padded.
    input_channels = input_channels if input_channels < block_size else round_up_to_block(input_channels, block_size)
    pixel_count = output_size[0] * (output_size[1] + ROW_OVERHEAD_PIXELS + ROW_PADDING_PIXELS * padded)
    return (
        pixel_count
        * output_channels
        * (input_channels * prod(kernel) * (SINGLE_BLOCK_FACTOR if output_channels == block_size else 1) + WRITE_COST)
    )


def estimate_depthwise_cost(channels: int, kernel: Pair, output_size: Pair, block_size: int) -> float:
    return (
        prod(output_size) * round_up_to_block(channels, block_size) * (prod(kernel) * DEPTHWISE_MAC_COST + WRITE_COST)
    )


def estimate_conv_cost(conv_filter: Filter, output_size: Pair, block_size: int) -> float:
    if conv_filter.depthwise:
        return estimate_depthwise_cost(conv_filter.outputs, conv_filter.kernel, output_size, block_size)
    group_count = conv_filter.count_groups(block_size)
    input_channels, output_channels = conv_filter.inputs // group_count, conv_filter.outputs // group_count
    return group_count * estimate_dense_cost(
        input_channels, output_channels, conv_filter.kernel, output_size, block_size, any(conv_filter.pads[1::2])
    )
