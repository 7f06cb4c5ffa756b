"""The boundary modes, and the placement of a convolution's output."""

from typing import NamedTuple

from .symbolic import larger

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


class PaddedGeometry(NamedTuple):
    """A plain convolution, for inputs of any size. Each list starts at the first spatial axis.

    The input is padded by `before` and `after`, which are not negative. `name` is the padding's,
    or "" if it was given in numbers. The widths of "same" are those for an input whose size is a
    multiple of the stride, and `padded_widths` gives them for any other.
    """

    stride: list[int]
    before: list[int]
    after: list[int]
    dilation: list[int]
    groups: int
    modes: list[int]
    name: str


def padded_widths(
    input_shape: list[int], weight_shape: list[int], geometry: PaddedGeometry
) -> tuple[list[int], list[int]]:
    """The pad before and after each axis of a batched input."""
    stride, before, after, dilation, _, _, name = geometry
    if name != "same" or max(stride) == 1:
        return before, after
    before, after = list(before), list(after)
    for a, step in enumerate(stride):
        if step > 1:
            # The last window starts this many elements before the input's last.
            inside = (input_shape[a + 2] + step - 1) % step
            span = (weight_shape[a + 2] - 1) * dilation[a]
            total = span - inside if span >= step - 1 else larger(span - inside, 0)
            before[a], after[a] = total // 2, (total + 1) // 2
    return before, after


def padded_output_size(
    input_shape: list[int], weight_shape: list[int], geometry: PaddedGeometry
) -> list[int]:
    """The result's spatial size for a batched input, below 1 where the kernel does not fit."""
    stride, before, after, dilation, _, _, name = geometry
    if name == "same":
        return [(input_shape[a + 2] + step - 1) // step for a, step in enumerate(stride)]
    return [
        (
            input_shape[a + 2]
            + before[a]
            + after[a]
            + step
            - 1
            - (weight_shape[a + 2] - 1) * dilation[a]
        )
        // step
        for a, step in enumerate(stride)
    ]
