"""Sends a resolved call to our operator, or to stock operators where ours must not appear.

Those are recorded graphs, which have to run without this library, and tensor subclasses, which
know only stock operators. Convolutions add the dtypes and devices that we have no kernels for,
and the layers on which cuDNN is ahead.
"""

import operator

import torch
from torch import Tensor

from .._reference import pad as pad_reference
from .._reference import stock
from .._spec import checks
from .._spec.geometry import Geometry, output_size
from .._spec.layout import memory_format
from . import cuda
from .autograd import ConvTranspose, Pad, call, call_eager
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
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> bool:
    """Whether `conv_transpose` hands this call to our operator."""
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


def _to_cudnn(input: Tensor, weight: Tensor, geometry: Geometry) -> bool:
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
    if not (bias is None or isinstance(bias, Tensor)):
        raise TypeError(f"bias must be a Tensor or None, got {type(bias).__name__}")
    if input.is_complex():
        return _complex(input, weight, bias, geometry)
    kernel = [operator.index(taps) for taps in weight.shape[2:]]
    if is_recording():
        return stock.conv_transpose(input, weight, bias, kernel, geometry)
    checks.conv_transpose_shape(input, weight, bias, *operator_arguments(input, weight, geometry))
    output = stock.conv_transpose(input, weight, bias, kernel, geometry, pad)
    return output.contiguous(memory_format=memory_format(input, weight))


def _complex(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Four real products. Stock's three lose a small part that stands beside a large one."""
    checks.matches("weight", weight, input)
    real_bias = imag_bias = None
    if bias is not None:
        checks.matches("bias", bias, input)
        real_bias, imag_bias = bias.real, bias.imag
    # Autocast leaves complex tensors alone, so it must not lower their parts either.
    with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
        real = conv_transpose(input.real, weight.real, real_bias, geometry)
        real = real - conv_transpose(input.imag, weight.imag, None, geometry)
        imag = conv_transpose(input.real, weight.imag, imag_bias, geometry)
        imag = imag + conv_transpose(input.imag, weight.real, None, geometry)
    return torch.complex(real, imag)
