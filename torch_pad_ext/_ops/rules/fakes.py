"""Shapes, strides and errors of the operators on fake and meta tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._spec import checks
from ..._spec.layout import allocate, is_channels_last
from .. import cache_key, library
from ..torch_private import FakeTensor


def _result(like: Tensor, shape: list[int], channels_last: bool) -> Tensor:
    if type(like) is FakeTensor:
        cache_key.add_version()
    return allocate(like, shape, channels_last)


def _pad(input: Tensor, widths: list[int], modes: list[int], *fill: Any) -> Tensor:
    return _result(input, checks.pad(input, widths, modes, *fill), is_channels_last(input))


def _pad_adjoint(grad: Tensor, widths: list[int], modes: list[int]) -> Tensor:
    return _result(grad, checks.pad_adjoint(grad, widths, modes), is_channels_last(grad))


def _product(shape: list[int], first: Tensor, second: Tensor) -> Tensor:
    checks.kernel_dtype(first)
    return _result(first, shape, is_channels_last(first) or is_channels_last(second))


def forward(transposed: bool, input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return _product(checks.forward(transposed, input, weight, *arguments), input, weight)


def _input_gradient(transposed: bool, grad: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return _product(checks.input_gradient(transposed, grad, weight, *arguments), grad, weight)


def _weight_gradient(
    transposed: bool, input: Tensor, grad: Tensor, bias: bool, *arguments: Any
) -> tuple[Tensor, Tensor]:
    weight = _product(checks.weight_gradient(transposed, input, grad, *arguments), input, grad)
    return weight, input.new_empty(grad.shape[1] if bias else 0)


torch.library.register_fake(library.pad, _pad, lib=library.registry)
torch.library.register_fake(library.pad_adjoint, _pad_adjoint, lib=library.registry)
for _family in library.FAMILIES:
    for _op, _fake in (
        (_family.forward, forward),
        (_family.input, _input_gradient),
        (_family.weight, _weight_gradient),
    ):
        torch.library.register_fake(_op, partial(_fake, _family.transposed), lib=library.registry)
