"""Says which CUDA calls our kernels take.

None of them has been timed, so they get only what stock cannot express, and calls on which they
save whole passes over memory.
"""

import math

import torch
from torch import Tensor

from .._reference.stock_pad import COMMON_DTYPES, has_gradient, usable_call
from .._spec.geometry import CONSTANT, REPLICATE, Geometry, PaddedGeometry
from .._spec.layout import is_channels_last
from .._spec.symbolic import is_static
from . import library, settings, unlaunchable  # noqa: F401 (the first loads the CUDA library)

# Below this many input elements a layer's time is the host's, where stock's autograd is ahead.
LARGE = 2**21
# Our tuned convolutions and stock's mirroring pads index with 32 bits.
MOST_ELEMENTS = 2**31 - 1
# Stock's mirroring pads spread the batch and the channels over a grid's second and third axes.
MOST_PLANES = 2**16 - 1

_IS_LOADED = hasattr(torch.ops._torch_pad_ext, "force_cuda")


def has_kernels(input: Tensor) -> bool:
    """Whether our CUDA library can run on the device of `input`."""
    return input.is_cuda and _IS_LOADED and input.device.index not in unlaunchable.DEVICES


def takes_pad(input: Tensor, widths: list[int], modes: list[int], keeps_layout: bool) -> bool:
    """`keeps_layout` says whether a channels-last input must give a channels-last result."""
    if settings.forces_ours() or not (input.dtype in COMMON_DTYPES or input.dtype is torch.bool):
        return True
    stocks, mode = usable_call(input, widths, modes)
    if not mode:
        return True
    if mode == "constant" or torch.compiler.is_compiling():  # Inductor fuses stock's pads.
        return False
    grown = input.numel()
    for pair in range(len(stocks) // 2):
        size = input.shape[-1 - pair]
        grown = grown // size * max(size, size + stocks[2 * pair] + stocks[2 * pair + 1])
    if grown > MOST_ELEMENTS or max(input.shape[: -len(stocks) // 2]) > MOST_PLANES:
        return True
    if is_channels_last(input):  # Stock's would be transposed there and back.
        return keeps_layout
    return mode == "circular"  # Stock's is a copy for the middle and one for each border.


def may_take(input: Tensor, weight: Tensor, geometry: Geometry | PaddedGeometry) -> bool:
    """The part of `takes_convolution` that follows from the shapes."""
    if settings.forces_ours() or weight.dim() > 5:  # Stock has no such rank.
        return True
    if not torch.backends.cudnn.enabled:  # Stock would unfold each sample into a buffer.
        return _has_tuned_kernel(input, geometry)
    groups, count = geometry.groups, input.numel()
    is_depthwise = groups > 1 and weight.shape[0] == groups and weight.shape[1] == 1
    is_large = is_static(count) and count >= LARGE
    return is_depthwise and is_large and _has_tuned_kernel(input, geometry)


def takes_convolution(input: Tensor, weight: Tensor, geometry: Geometry | PaddedGeometry) -> bool:
    if not may_take(input, weight, geometry):
        return False
    if settings.forces_ours() or weight.dim() > 5 or not torch.backends.cudnn.enabled:
        return True
    # A depthwise layer has no matrix for TF32, but cuDNN has kernels for half and channels-last.
    is_half = input.dtype.itemsize < 4 or torch.is_autocast_enabled(input.device.type)
    if is_half or not input.is_contiguous():
        return False
    if isinstance(geometry, Geometry):  # We sum only the taps of an output's own phase.
        return math.prod(geometry.stride) > 1
    # We save the padded copy, unless Inductor would too, or a gradient needs a copy anyway.
    needs_copy = any(geometry.modes) or geometry.before != geometry.after
    is_training = has_gradient(input) or has_gradient(weight)
    return needs_copy and not is_training and not torch.compiler.is_compiling()


def _has_tuned_kernel(input: Tensor, geometry: Geometry | PaddedGeometry) -> bool:
    """Whether no pass of the layer would be left to our general kernel, which is much slower."""
    if any(s > 1 and d > 1 for s, d in zip(geometry.stride, geometry.dilation, strict=True)):
        return False
    rank, is_transposed = len(geometry.modes), isinstance(geometry, Geometry)
    for a, mode in enumerate(geometry.modes):
        size, width = input.shape[a - rank], max(geometry.before[a], geometry.after[a])
        if mode not in (CONSTANT, REPLICATE) and is_static(size) and width >= size:
            return False
    count = input.numel() * (math.prod(geometry.stride) if is_transposed else 1)
    return not is_static(count) or count <= MOST_ELEMENTS
