"""The rule that picks an output's layout. It mirrors csrc/plan/layout.cpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .symbolic import holds


def _innermost_first(rank: int) -> list[int]:
    """The axes of a channels-last tensor."""
    return [1, *range(rank - 1, 1, -1), 0]


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() not in (4, 5):
        return False
    sizes, strides = tensor.shape, tensor.stride()
    covered = 0
    for axis in _innermost_first(tensor.dim()):
        if not holds(strides[axis] >= covered):
            return False
        # With only the batch left, nothing so far has told the two layouts apart.
        if axis == 0 and holds(covered == strides[1]):
            return False
        covered = strides[axis] * sizes[axis]
    return not holds(strides[1] == 0) and not holds(tensor.numel() == 0)


def allocate(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """An uninitialised tensor with the strides that the kernels give."""
    if not channels_last:
        return like.new_empty(shape)
    strides = [0] * len(shape)
    stride: Any = 1  # It may be symbolic.
    for axis in _innermost_first(len(shape)):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)
    return like.new_empty_strided(shape, strides)


def memory_format(*operands: Tensor) -> torch.memory_format:
    """The format of an operator's output."""
    if not any(is_channels_last(operand) for operand in operands):
        return torch.contiguous_format
    return torch.channels_last if operands[0].dim() == 4 else torch.channels_last_3d
