"""The boundary modes, and the placement of a transposed convolution's output."""

from typing import NamedTuple

# The `modes` argument of the operators.
CONSTANT, REFLECT, SYMMETRIC, REPLICATE, CIRCULAR = range(5)


class Geometry(NamedTuple):
    """A transposed convolution, for inputs of any size. Each list starts at the first spatial axis.

    `before` and `after` outputs are cropped from the full result. A negative crop extends it.
    """

    stride: list[int]
    before: list[int]
    after: list[int]
    dilation: list[int]
    groups: int
    modes: list[int]


def output_size(input_shape: list[int], weight_shape: list[int], geometry: Geometry) -> list[int]:
    """The spatial size of the result, for a batched input."""
    stride, before, after, dilation, _, _ = geometry
    return [
        (input_shape[a + 2] - 1) * stride[a]
        + (weight_shape[a + 2] - 1) * dilation[a]
        + (1 - before[a] - after[a])
        for a in range(len(stride))
    ]
