"""Shapes, strides and errors of the operators on fake and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from .._spec import checks
from .._spec.layout import allocate, is_channels_last
from . import library


def _pad(input: Tensor, widths: list[int], modes: list[int], *fill: Any) -> Tensor:
    return allocate(input, checks.pad(input, widths, modes, *fill), is_channels_last(input))


def _pad_adjoint(grad: Tensor, widths: list[int], modes: list[int]) -> Tensor:
    return allocate(grad, checks.pad_adjoint(grad, widths, modes), is_channels_last(grad))


def _product(shape: list[int], first: Tensor, second: Tensor) -> Tensor:
    checks.kernel_dtype(first)
    return allocate(first, shape, is_channels_last(first) or is_channels_last(second))


def conv_transpose(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return _product(checks.conv_transpose(input, weight, *arguments), input, weight)


def _conv(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return _product(checks.conv(input, weight, *arguments), input, weight)


def _conv_weight(input: Tensor, grad: Tensor, bias: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    weight = _product(checks.conv_weight(input, grad, *arguments), input, grad)
    return weight, input.new_empty(grad.shape[1] if bias else 0)


for _op, _fake in (
    (library.pad, _pad),
    (library.pad_adjoint, _pad_adjoint),
    (library.conv_transpose, conv_transpose),
    (library.conv, _conv),
    (library.conv_weight, _conv_weight),
):
    torch.library.register_fake(_op, _fake, lib=library.registry)
