"""Says which CUDA calls reach our operators, and connects `enable` to the CUDA library.

No kernel of ours has earned a default there. So a call that stock can express is stock's, unless
`tune()` is on, and then the selector checks and times ours against it.
"""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from .._reference.stock_pad import COMMON_DTYPES, has_gradient, usable_call
from .._spec.checks import KERNEL_DTYPES
from .._spec.geometry import Geometry, PaddedGeometry
from .._spec.layout import is_channels_last
from .._spec.symbolic import holds
from . import settings, torch_private

# Stock's mirroring pads index with 32 bits, and spread the batch and the channels over a grid's
# second and third axes.
MOST_ELEMENTS, MOST_PLANES = 2**31 - 1, 2**16 - 1
# Our epilogue indexes with 32 bits too.
MOST_FUSED = 2**30

_ops = torch.ops._torch_pad_ext
IS_LOADED = hasattr(_ops, "cuda_obstacle")


def has_kernels(input: Tensor) -> bool:
    """Whether our CUDA library can run on the device of `input`."""
    return input.is_cuda and IS_LOADED and _can_run(input.device.index)


@torch_private.constant_in_dynamo
def _can_run(index: int) -> bool:
    return not _obstacle(index)


@functools.cache
def _obstacle(index: int) -> str:
    if index >= torch.cuda.device_count():  # Only a fake tensor can be there.
        return ""
    with torch_private.without_modes():
        obstacle = bytes(_ops.cuda_obstacle(index)).decode()
    if obstacle:
        warnings.warn(
            f"torch_pad_ext cannot run its CUDA kernels on cuda:{index} ({obstacle}), so stock "
            "operators do the work there. To get the kernels, update the driver, or build "
            "torch_pad_ext from source with an nvcc that suits this driver and GPU.",
            stacklevel=2,
        )
    return obstacle


def _follow_settings(_: bool) -> None:
    if IS_LOADED and settings.ENABLED.value and settings.TUNES.value:
        _ops.cuda_register_kernels()


settings.ENABLED.listeners.append(_follow_settings)
settings.TUNES.listeners.append(_follow_settings)


def _is_tuned(*tensors: Tensor) -> bool:
    """Whether a call that stock can express goes to our operator, to be timed.

    One with gradients does not, since our autograd is written in Python, and a timing would not see
    what that costs. It stays stock's call, whose passes `enable` can reach.
    """
    return settings.TUNES.value and not any(
        has_gradient(tensor) or is_channels_last(tensor) for tensor in tensors
    )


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
    if is_channels_last(input):  # Stock's result would be contiguous.
        return keeps_layout
    # These are the pads that csrc/bindings/cuda/pads.cpp can time.
    is_plain = stocks == list(widths) and min(widths) >= 0 and len({*modes}) == 1
    return is_plain and input.dtype in KERNEL_DTYPES and _is_tuned(input)


def may_take(weight: Tensor) -> bool:
    """The part of `takes_convolution` that follows from the shapes and the settings."""
    return settings.forces_ours() or weight.dim() > 5 or settings.TUNES.value


def takes_convolution(input: Tensor, weight: Tensor, geometry: Geometry | PaddedGeometry) -> bool:
    if settings.forces_ours() or weight.dim() > 5:  # Stock has no such rank.
        return True
    if input.dtype is torch.float64 or not _is_tuned(input, weight):
        return False
    # Inductor makes a graph's 2-D layers channels-last, and ours would break that chain.
    if weight.dim() == 4 and torch.compiler.is_compiling():
        return False
    # With any other widths, the selector might have no call of stock's to compare with.
    rank = weight.dim() - 2
    for a in range(rank):
        before, after, size = geometry.before[a], geometry.after[a], input.shape[a - rank]
        least = 1 - geometry.stride[a] if isinstance(geometry, Geometry) else 0
        if not (holds(before >= 0) and holds(after >= least)):
            return False
        if not (holds(before <= size) and holds(after <= size)):
            return False
    return True


def may_fuse(input: Tensor) -> bool:
    """Whether a frozen layer may take in its norm and activation. Inductor fuses those itself."""
    return settings.TUNES.value and not torch.compiler.is_compiling() and has_kernels(input)


def fuses(input: Tensor, weight: Tensor, geometry: Any, arguments: Any) -> bool:
    """The rest of `may_fuse`, with the result of `arguments_for`."""
    transposed, (size, *_) = arguments
    channels = weight.shape[1] * geometry.groups if transposed else weight.shape[0]
    count = input.shape[0] * channels * math.prod(size)
    fits = input.numel() > 0 and 0 < count <= MOST_FUSED and input.dtype is not torch.float64
    return fits and takes_convolution(input, weight, geometry)
