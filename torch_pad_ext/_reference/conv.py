"""The three convolution operators as direct sums, one matrix product for each tap.

On each axis, element i of x and tap k of w meet element `i * stride + k * dilation - offset` of y.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._spec import checks
from .._spec.geometry import CONSTANT
from .._spec.layout import memory_format
from .pad import pad_adjoint, padded

Index = tuple[Any, ...]


class _Sum:
    """The terms of the sum, over an x that is extended until every element of y has its taps."""

    def __init__(
        self, x_shape: Sequence[int], w_shape: Sequence[int], y_shape: Sequence[int], *geometry: Any
    ) -> None:
        stride, offset, dilation, self.groups, modes = geometry
        self.widths: list[int] = []
        self.modes = list(modes)[::-1]
        self.x_shape = list(x_shape)
        self.axes = []
        for a, mode in enumerate(modes):
            size, taps, outputs, step = x_shape[a + 2], w_shape[a + 2], y_shape[a + 2], stride[a]
            before = after = 0
            if mode != CONSTANT:
                before = max(((taps - 1) * dilation[a] - offset[a]) // step, 0)
                after = max((offset[a] + outputs - 1) // step + 1 - size, 0)
            self.widths[:0] = before, after
            self.x_shape[a + 2] = size = before + size + after
            live = []
            for k in range(taps):
                shift = k * dilation[a] - offset[a] - before * step
                first, end = max(-(shift // step), 0), min((outputs - 1 - shift) // step + 1, size)
                if first < end:
                    met = slice(first * step + shift, (end - 1) * step + shift + 1, step)
                    live.append((slice(first, end), k, met))
            self.axes.append(live)

    def __iter__(self) -> Iterator[tuple[Index, Index, Index]]:
        """For each tap, the indices of the parts of x, w and y that meet."""
        for term in itertools.product(*self.axes):
            x, w, y = zip(*term, strict=True)
            yield (..., *x), (..., *w), (..., *y)

    def grouped(self, tensor: Tensor, axis: int) -> Tensor:
        return _widened(tensor).unflatten(axis, (self.groups, tensor.shape[axis] // self.groups))

    def extended(self, x: Tensor) -> Tensor:
        return self.grouped(padded(x, self.widths, self.modes), 1)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rounded(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return total.to(first.dtype, memory_format=memory_format(first, second), copy=True)


def conv_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: Sequence[int], *geometry: Any
) -> Tensor:
    shape = checks.conv_transpose(input, weight, bias, size, *geometry)
    checks.kernel_dtype(input)
    terms = _Sum(input.shape, weight.shape, shape, *geometry)
    x, w = terms.extended(input), terms.grouped(weight, 0)
    y = terms.grouped(input.new_zeros(shape), 1)
    if bias is not None:
        y += bias.reshape(terms.groups, -1, *[1] * len(size))
    for in_x, in_w, in_y in terms:
        y[in_y] += torch.einsum("ngi...,gio->ngo...", x[in_x], w[in_w])
    return _rounded(y.flatten(1, 2), input, weight)


def conv(input: Tensor, weight: Tensor, size: Sequence[int], *geometry: Any) -> Tensor:
    shape = checks.conv(input, weight, size, *geometry)
    checks.kernel_dtype(input)
    terms = _Sum(shape, weight.shape, input.shape, *geometry)
    y, w = terms.grouped(input, 1), terms.grouped(weight, 0)
    x = terms.grouped(input.new_zeros(terms.x_shape), 1)
    for in_x, in_w, in_y in terms:
        x[in_x] += torch.einsum("ngo...,gio->ngi...", y[in_y], w[in_w])
    return _rounded(pad_adjoint(x.flatten(1, 2), terms.widths, terms.modes), input, weight)


def conv_weight(
    input: Tensor, grad: Tensor, bias: bool, size: Sequence[int], *geometry: Any
) -> tuple[Tensor, Tensor]:
    shape = checks.conv_weight(input, grad, size, *geometry)
    checks.kernel_dtype(input)
    terms = _Sum(input.shape, shape, grad.shape, *geometry)
    x, y = terms.extended(input), terms.grouped(grad, 1)
    w = terms.grouped(input.new_zeros(shape), 0)
    for in_x, in_w, in_y in terms:
        w[in_w] = torch.einsum("ngip,ngop->gio", x[in_x].flatten(3), y[in_y].flatten(3))
    sums = grad.sum([0, *range(2, grad.dim())]) if bias else grad.new_empty(0)
    return _rounded(w.flatten(0, 1), input, grad), sums
