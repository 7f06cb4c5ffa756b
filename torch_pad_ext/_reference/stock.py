"""The transposed convolution as stock's, between a pad and a crop.

It serves wherever the graph must hold only stock operators. A layer that stock can express
becomes exactly stock's call, and nothing here branches on a dynamic size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._spec.geometry import CONSTANT, Geometry, output_size
from .._spec.symbolic import is_static, larger
from .pad import padded


def _stock(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    functions = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d
    return functions[weight.dim() - 3](input, weight, *arguments)


def _full(
    input: Tensor, weight: Tensor, kernel: list[int], stride: Any, dilation: Any, groups: int
) -> Tensor:
    """The uncropped result, without the bias, for any rank."""
    rank = len(kernel)
    if rank <= 3:
        return _stock(input, weight, None, stride, [0] * rank, [0] * rank, groups, dilation)
    # The first axis joins the batch. Each of its taps is then spread out and shifted into place.
    rows, inner = input.movedim(2, 1).flatten(0, 1), [0, 0] * rank
    total = None
    for k in range(kernel[0]):
        part = _full(rows, weight.select(2, k), kernel[1:], stride[1:], dilation[1:], groups)
        part = part.reshape(input.shape[0], input.shape[2], 1, *part.shape[1:])
        part = torch.constant_pad_nd(part, [*inner, 0, stride[0] - 1]).flatten(1, 2)
        shift = [k * dilation[0], (kernel[0] - 1 - k) * dilation[0] + 1 - stride[0]]
        part = torch.constant_pad_nd(part, inner + shift)
        total = part if total is None else total + part
    assert total is not None
    return total.movedim(1, 2)


def _cropped(full: Tensor, before: list[Any], after: list[Any]) -> Tensor:
    for a, (start, end) in enumerate(zip(before, after, strict=True)):
        inner = [0, 0] * (len(before) - 1 - a)
        if not is_static(end) or end < 0:
            full, end = torch.constant_pad_nd(full, [*inner, 0, -end]), 0
        if start > 0 or end > 0:
            full = full[(slice(None),) * (a + 2) + (slice(start, -end if end > 0 else None),)]
    return full


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    geometry: Geometry,
    pad: Callable[[Tensor, list[int], list[int]], Tensor] = padded,
) -> Tensor:
    """Takes a batched input, and crops before the output that are not negative."""
    stride, before, after, dilation, groups, modes = geometry
    sizes = output_size(list(input.shape), [0, 0, *kernel], geometry)
    if any(modes):
        before, after = list(before), list(after)
        widths: list[int] = []
        for a, mode in enumerate(modes):
            span = (kernel[a] - 1) * dilation[a]
            left = 0 if mode == CONSTANT else larger(span - before[a], 0) // stride[a]
            right = 0 if mode == CONSTANT else larger(span - after[a], 0) // stride[a]
            before[a], after[a] = before[a] + left * stride[a], after[a] + right * stride[a]
            widths = [left, right, *widths]
        input = pad(input, widths, modes[::-1])

    # Stock has no rank above 3, and refuses an empty output.
    if len(kernel) > 3 or any(is_static(size) and size == 0 for size in sizes):
        full = _full(input, weight, kernel, stride, dilation, groups)
    else:
        # Stock crops `padding` before and `padding - extra` after. It does as much as it can.
        padding, extra = [0] * len(kernel), [0] * len(kernel)
        for a in range(len(kernel)):
            if is_static(after[a]) and after[a] + stride[a] > 0:
                padding[a] = min(before[a], after[a] + stride[a] - 1)
                extra[a] = max(padding[a] - after[a], 0)
        before = [crop - done for crop, done in zip(before, padding, strict=True)]
        after = [after[a] - padding[a] + extra[a] for a in range(len(kernel))]
        only_crops = all(is_static(crop) and crop >= 0 for crop in after)
        fused, bias = (bias, None) if only_crops else (None, bias)
        full = _stock(input, weight, fused, stride, padding, extra, groups, dilation)

    output = _cropped(full, before, after)
    if bias is not None:
        return output + bias.to(output.dtype).reshape(-1, *[1] * len(kernel))
    return output if output is full else output.clone()
