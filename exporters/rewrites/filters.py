"""Convolution weights and geometry. Normalizations and average pools are also represented as convolutions."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

Array = np.ndarray[Any, Any]
Pair = tuple[int, ...]  # rows, columns


@dataclass(frozen=True, eq=False)
class Filter:
    """Convolution parameters, stored in float64 so that a sequence of rewrites rounds only once."""

    # Shape (outputs, inputs, rows, columns); inputs is 1 if depthwise, and other groups are expanded with zeros.
    weight: Array
    bias: Array
    depthwise: bool = False
    strides: Pair = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    dilations: Pair = (1, 1)

    @classmethod
    def from_affine(cls, scale: Array, offset: Array) -> Self:
        """Return the filter that computes scale * x + offset per channel."""
        return cls(np.asarray(scale, float).reshape(-1, 1, 1, 1), np.asarray(offset, float), depthwise=True)

    @classmethod
    def from_matrix(cls, matrix: Array) -> Self:
        """Return the filter that computes matrix @ x per pixel."""
        return cls(matrix[:, :, None, None], np.zeros(len(matrix)))

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[0 if self.depthwise else 1])

    @property
    def kernel(self) -> Pair:
        return tuple(self.weight.shape[2:])

    @property
    def geometry(self) -> tuple[tuple[int, ...], ...]:
        return self.kernel, self.strides, self.pads, self.dilations

    @property
    def is_pointwise(self) -> bool:
        return self.preserves_axis(0) and self.preserves_axis(1)

    @property
    def is_affine(self) -> bool:
        return self.depthwise and self.is_pointwise

    def preserves_axis(self, axis: int) -> bool:
        """Return True if every output pixel reads only the input at the same index along `axis`."""
        return self.kernel[axis] == self.strides[axis] == 1 and not any(self.pads[axis::2])

    def compute_output_size(self, size: Pair) -> Pair:
        extents = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(self.kernel, self.dilations, strict=True)]
        return tuple(
            (size[axis] + sum(self.pads[axis::2]) - extents[axis]) // self.strides[axis] + 1 for axis in (0, 1)
        )

    def to_dense(self) -> Self:
        if not self.depthwise:
            return self
        return replace(self, weight=self.weight * np.eye(self.outputs)[:, :, None, None], depthwise=False)

    def count_groups(self, block_size: int) -> int:
        """Return the largest group count for which groups are multiples of `block_size` and omit only zero weights."""
        if self.depthwise:
            return self.outputs
        common_divisor = int(np.gcd(self.outputs, self.inputs))
        for group_count in range(common_divisor // block_size, 1, -1):
            if common_divisor % (group_count * block_size) == 0:
                group_weights = self.weight.reshape(group_count, self.outputs // group_count, group_count, -1)
                if not any(
                    group_weights[i, :, j].any() for i in range(group_count) for j in range(group_count) if i != j
                ):
                    return group_count
        return 1
