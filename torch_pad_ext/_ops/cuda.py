"""Says which CUDA layers are better left to cuDNN."""

import math
from collections.abc import Sequence

import torch

# Below these sizes a layer is too narrow to fill cuDNN's matrix tiles.
DENSE_CHANNELS = 16
DENSE_POSITIONS = 17


def prefers_cudnn(
    input: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    """Whether a transposed convolution of a batched input should go to ATen's operator."""
    if not input.is_cuda or weight.dim() not in (3, 4, 5) or not torch.backends.cudnn.enabled:
        return False
    # Only our general kernel takes a stride and a dilation on one axis.
    if any(s > 1 and d > 1 for s, d in zip(stride, dilation, strict=True)):
        return True
    if weight.shape[0] // groups < DENSE_CHANNELS or weight.shape[1] < DENSE_CHANNELS:
        return False
    return input.shape[0] * math.prod(input.shape[2:]) >= DENSE_POSITIONS


def fuses_pad(weight: torch.Tensor, groups: int, modes: Sequence[int]) -> bool:
    """Whether a plain convolution on CUDA should run on our kernels, and not on cuDNN.

    They save the padded copy, which is most of the work where the groups are narrow.
    """
    if weight.dim() > 5:  # Stock has no such rank.
        return True
    return (
        any(modes)
        and weight.shape[1] < DENSE_CHANNELS
        and weight.shape[0] // groups < DENSE_CHANNELS
    )
