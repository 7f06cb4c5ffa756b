"""Sends a resolved call to our operator, or to stock operators where ours must not appear.

Those are recorded graphs, which have to run without this library, and tensor subclasses, which
know only stock operators. Convolutions add the dtypes and devices that we have no kernels for,
and the layers on which cuDNN is ahead.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._reference import pad as pad_reference
from .._reference import stock
from .._spec import checks
from .._spec.geometry import (
    Geometry,
    PaddedGeometry,
    output_size,
    padded_output_size,
    padded_widths,
)
from .._spec.layout import memory_format
from . import cuda
from .autograd import ConvTranspose, Pad, PaddedConv, call, call_eager
from .internals import PLAIN_TYPES, is_plain_eager, is_recording

Fill = tuple[float, float, int | None] | tuple[()]


def pad(input: Tensor, widths: list[int], modes: list[int], fill: Fill = ()) -> Tensor:
    if is_plain_eager((input,)) and input is not None:
        return call_eager(Pad, (input,), (widths, modes, *fill))
    recording = is_recording()
    if type(input) in PLAIN_TYPES and not recording:
        return Pad.op(input, widths, modes, *fill)
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    if recording:  # A check of a dynamic size would tie the graph to it.
        checks.pad_lists(input.dim(), widths, modes)
        checks.fill(input, *fill)
    else:
        checks.pad(input, widths, modes, *fill)
    output = pad_reference.padded(input, widths, modes, pad_reference.scalar(input, *fill))
    return output if recording else output.contiguous(memory_format=memory_format(input))


def runs_our_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | PaddedGeometry
) -> bool:
    """Whether `conv_transpose` or `conv`, as `geometry` says, hands this call to our operator."""
    return (
        type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and not is_recording()
        and input.dtype in checks.KERNEL_DTYPES
        and not input.is_mkldnn
        and (
            input.is_cpu
            or input.is_meta
            or (input.is_cuda and not _to_cudnn(input, weight, geometry))
        )
    )


def _to_cudnn(input: Tensor, weight: Tensor, geometry: Geometry | PaddedGeometry) -> bool:
    if isinstance(geometry, PaddedGeometry):
        return not cuda.fuses_pad(weight, geometry.groups, geometry.modes)
    return cuda.prefers_cudnn(input, weight, geometry.stride, geometry.dilation, geometry.groups)


def operator_arguments(
    input: Tensor, weight: Tensor, geometry: Geometry
) -> tuple[list[int], list[int], list[int], list[int], int, list[int]]:
    """The operator's `output_size, stride, offset, dilation, groups, modes`. It can be scripted."""
    stride, before, after, dilation, groups, modes = geometry
    shape = input.shape
    size = output_size(shape, weight.shape, geometry)  # type: ignore[arg-type]
    for a, outputs in enumerate(size):
        if outputs < 0:
            raise RuntimeError(
                f"padding crops {before} and {after} outputs, which leaves {size} for an input of "
                f"shape {list(shape)}"
            )
        if shape[a + 2] == 0 and outputs > 0 and shape[0] > 0:
            raise RuntimeError(f"input must not have an empty spatial axis, got {list(shape)}")
    return size, stride, before, dilation, groups, modes


def conv_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    """Takes a batched input."""
    if runs_our_kernels(input, weight, bias, geometry):
        arguments = operator_arguments(input, weight, geometry)
        return call(ConvTranspose, (input, weight, bias), arguments)
    _check_bias_type(bias)
    if input.is_complex():
        return _complex(conv_transpose, input, weight, bias, geometry)
    kernel = [operator.index(taps) for taps in weight.shape[2:]]
    if is_recording():
        return stock.conv_transpose(input, weight, bias, kernel, geometry)
    checks.forward_shape(True, input, weight, bias, *operator_arguments(input, weight, geometry))
    output = stock.conv_transpose(input, weight, bias, kernel, geometry, pad)
    return output.contiguous(memory_format=memory_format(input, weight))


def padded_arguments(
    input: Tensor, weight: Tensor, geometry: PaddedGeometry
) -> tuple[list[int], list[int], list[int], list[int], int, list[int]]:
    """`operator_arguments`, for `padded_conv`."""
    stride, before, after, dilation, groups, modes, name = geometry
    shape, kernel = input.size(), weight.size()
    size = padded_output_size(shape, kernel, geometry)  # type: ignore[arg-type]
    if name == "same":
        before, after = padded_widths(shape, kernel, geometry)  # type: ignore[arg-type]
    for a, outputs in enumerate(size):
        # "same" and "causal" promise a number of outputs for every size, and it may be 0.
        if name != "same" and name != "causal" and outputs < 1:
            raise RuntimeError(
                f"kernel of size {list(kernel[2:])} and dilation {dilation} does not fit an input "
                f"of shape {list(shape)}, padded by {before} and {after}"
            )
        if shape[a + 2] == 0 and outputs > 0 and shape[0] > 0:
            raise RuntimeError(f"input must not have an empty spatial axis, got {list(shape)}")
    return size, stride, before, dilation, groups, modes


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry) -> Tensor:
    """Takes a batched input."""
    if runs_our_kernels(input, weight, bias, geometry):
        return call(PaddedConv, (input, weight, bias), padded_arguments(input, weight, geometry))
    _check_bias_type(bias)
    if input.is_complex():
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
    output = stock.conv(input, weight, bias, kernel, geometry, pad)
    return output.contiguous(memory_format=memory_format(input, weight))


def pads_a_copy(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
) -> bool:
    """Whether the backward pass of `conv` is sure to read a padded copy, and not `input`."""
    on_stock = not (input.is_complex() or runs_our_kernels(input, weight, bias, geometry))
    return on_stock and any(geometry.modes)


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
    real_bias = imag_bias = None
    if bias is not None:
        checks.matches("bias", bias, input)
        real_bias, imag_bias = bias.real, bias.imag
    # Autocast leaves complex tensors alone, so it must not lower their parts either.
    with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
        real = convolve(input.real, weight.real, real_bias, geometry)
        real = real - convolve(input.imag, weight.imag, None, geometry)
        imag = convolve(input.real, weight.imag, imag_bias, geometry)
        imag = imag + convolve(input.imag, weight.real, None, geometry)
    return torch.complex(real, imag)
