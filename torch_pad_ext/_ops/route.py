"""Sends a resolved call to our operator, or to stock operators where ours must not appear.

Those are recorded graphs, which have to run without this library, tensor subclasses, which know
only stock operators, and the calls that `select` leaves to stock. An eager call on plain tensors
follows its remembered shortcut instead.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._reference import pad as pad_reference
from .._reference import stock, stock_pad
from .._spec import checks
from .._spec.geometry import Geometry, PaddedGeometry
from .._spec.layout import memory_format
from .._spec.operands import operator_arguments, padded_arguments
from . import cuda, eager, shortcuts
from .rules.autograd import ConvTranspose, Pad, PaddedConv, call
from .select import keeps_to_our_operator, runs_our_kernels, runs_our_pad
from .shortcuts import Made, Shortcut
from .torch_private import PLAIN_TYPES, is_recording, is_shallow

Fill = tuple[float, float, int | None] | tuple[()]


def _shortcut_of_pad(input: Tensor, _weight: None, _bias: None, *arguments: Any) -> Shortcut:
    return eager.pad(input, *arguments)


def pad(input: Tensor, widths: list[int], modes: list[int], fill: Fill = ()) -> Tensor:
    shortcut = shortcuts.find(_shortcut_of_pad, (widths, modes, fill), input)
    if shortcut is not None:
        return shortcut(input)
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    if is_recording():  # A check of a dynamic size would tie the graph to it.
        checks.pad_lists(input.dim(), widths, modes)
        checks.fill(input, *fill)
        return pad_reference.padded(input, widths, modes, pad_reference.scalar(input, *fill))
    is_plain = type(input) in PLAIN_TYPES
    if is_plain and keeps_to_our_operator(input):
        return Pad.op(input, widths, modes, *fill)
    checks.pad(input, widths, modes, *fill)
    if is_plain and runs_our_pad(input, widths, modes):
        return Pad.op(input, widths, modes, *fill)
    padded = stock_pad.padded if is_plain or is_shallow(input) else pad_reference.padded
    output = padded(input, widths, modes, pad_reference.scalar(input, *fill) if fill else 0)
    if is_plain and not cuda.has_kernels(input):
        return output
    return output.contiguous(memory_format=memory_format(input))


def _shortcut_of_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, *fields: Any
) -> Made:
    kind: Any = Geometry if len(fields) == len(Geometry._fields) else PaddedGeometry
    found = eager.convolution(input, weight, bias, kind(*fields))
    return None if found is None else found.shortcut


def conv_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    """Takes a batched input."""
    shortcut = shortcuts.find(_shortcut_of_convolution, (*geometry,), input, weight, bias)
    if shortcut is not None:
        return shortcut(input, weight, bias)
    if runs_our_kernels(input, weight, bias, geometry):
        arguments = operator_arguments(input, weight, geometry)
        return call(ConvTranspose, (input, weight, bias), arguments)
    _check_bias_type(bias)
    if _takes_four_products(input):
        return _complex(conv_transpose, input, weight, bias, geometry)
    kernel = [operator.index(taps) for taps in weight.shape[2:]]
    if is_recording():
        return stock.conv_transpose(input, weight, bias, kernel, geometry)
    checks.forward_shape(True, input, weight, bias, *operator_arguments(input, weight, geometry))
    output = stock.conv_transpose(input, weight, bias, kernel, geometry, pad, is_portable=False)
    return _laid_out(output, input, weight)


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry) -> Tensor:
    """Takes a batched input."""
    shortcut = shortcuts.find(_shortcut_of_convolution, (*geometry,), input, weight, bias)
    if shortcut is not None:
        return shortcut(input, weight, bias)
    if runs_our_kernels(input, weight, bias, geometry):
        return call(PaddedConv, (input, weight, bias), padded_arguments(input, weight, geometry))
    _check_bias_type(bias)
    if _takes_four_products(input):
        return _complex(conv, input, weight, bias, geometry)
    kernel = [operator.index(taps) for taps in weight.shape[2:]]
    if is_recording():
        return stock.conv(input, weight, bias, kernel, geometry)
    stride, before, after, dilation, groups, modes, name = geometry
    if len(kernel) <= 3 and not any(modes) and weight.numel() > 0:
        # A layer that stock can express costs no more than stock's own, which checks it.
        if name == "same" and max(stride) == 1:
            padding = before if before == after else name
            return stock.plain(input, weight, bias, stride, padding, dilation, groups)
        if name != "same" and name != "causal" and before == after:
            return stock.plain(input, weight, bias, stride, before, dilation, groups)
    checks.forward_shape(False, input, weight, bias, *padded_arguments(input, weight, geometry))
    return _laid_out(stock.conv(input, weight, bias, kernel, geometry, pad), input, weight)


def _laid_out(output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """Stock's result, in our operator's layout on the devices that have one."""
    if input.is_cpu or input.is_meta or cuda.has_kernels(input):
        return output.contiguous(memory_format=memory_format(input, weight))
    return output


def pads_a_copy(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
) -> bool:
    """Whether the backward pass of `conv` is sure to read a padded copy, and not `input`."""
    on_stock = not (_takes_four_products(input) or runs_our_kernels(input, weight, bias, geometry))
    return on_stock and any(geometry.modes)


def opaque_copy(input: Tensor) -> Tensor:
    """A copy that a compiler keeps. It would drop a `clone`."""
    if type(input) in PLAIN_TYPES and not is_recording():
        return Pad.op(input, [], [])
    return pad(input, [], [])


def _takes_four_products(input: Tensor) -> bool:
    return input.is_complex() and (is_recording() or keeps_to_our_operator(input))


def _check_bias_type(bias: Any) -> None:
    if not (bias is None or isinstance(bias, Tensor)):
        raise TypeError(f"bias must be a Tensor or None, got {type(bias).__name__}")


def _complex(
    convolve: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Any,
) -> Tensor:
    """Four real products. Stock's three lose a small part that stands beside a large one."""
    checks.matches("weight", weight, input)
    if bias is not None:
        checks.matches("bias", bias, input)
    if not is_recording():  # Or the errors would name a batch of twice the size.
        transposed = isinstance(geometry, Geometry)
        arguments = (operator_arguments if transposed else padded_arguments)(
            input, weight, geometry
        )
        checks.forward_shape(transposed, input, weight, bias, *arguments)
    # Both parts of the input are one batch, so each part of the weight is read once.
    parts, halves = torch.cat([input.real, input.imag]), (2, input.shape[0])
    # Autocast leaves complex tensors alone, so it must not lower their parts either.
    with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
        by_real, by_imag = (
            convolve(parts, part.clone(), None, geometry).unflatten(0, halves).unbind()
            for part in (weight.real, weight.imag)
        )
    output = torch.complex(by_real[0] - by_imag[1], by_real[1] + by_imag[0])
    return output if bias is None else output + bias.view(-1, *[1] * (input.dim() - 2))
