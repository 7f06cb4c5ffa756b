"""The arguments that plain and transposed convolutions have in common."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import eager
from .._ops.shortcuts import Made, Maker
from .arguments import Ints, as_int, as_ints, as_pair, is_sequence

Padding = str | Ints | Sequence[Ints]


def named_for_rank(function: Any, name: str, rank: int) -> Any:
    """Makes a closure the public form of `name` for one rank."""
    function.__name__ = function.__qualname__ = f"{name}{rank}d"
    function.__doc__ = f"`{name}`, for a weight whose spatial rank must be {rank}."
    # Dynamo counts recompilations for each code object, so each rank gets its own.
    function.__code__ = function.__code__.replace(co_name=function.__name__)
    return function


def maker(geometry: Callable[..., Any]) -> Maker:
    """For a function whose attributes `geometry` resolves. They follow the rank that it demands."""

    def shortcut(
        input: Tensor, weight: Tensor, bias: Tensor | None, rank: int | None, *attributes: Any
    ) -> Made:
        if rank is not None:
            check_rank(weight, rank)
        found = eager.convolution(input, weight, bias, geometry(weight.shape, *attributes))
        return None if found is None else found.shortcut

    return shortcut


def weight_shape(weight: Tensor) -> Any:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a Tensor, got {type(weight).__name__}")
    return weight.shape


def with_any_batch(
    input: Tensor, weight: Tensor, bias: Tensor | None, convolve: Any, geometry: Any
) -> Tensor:
    """Calls `convolve`, which needs a batch axis, on an input that may lack it."""
    if is_batched(input, weight):
        return convolve(input, weight, bias, geometry)
    return convolve(input.unsqueeze(0), weight, bias, geometry).squeeze(0)


def literal(value: Any) -> Any:
    """An attribute in Python's own types, since an FX graph cannot hold NumPy's."""
    if is_sequence(value):
        return tuple(map(literal, value))
    return value if isinstance(value, str) else operator.index(value)


def kernel_rank(kernel_size: Any) -> int:
    """The spatial rank of a layer that takes any."""
    rank = len(as_ints("kernel_size", kernel_size)) if is_sequence(kernel_size) else 0
    if rank == 0:
        raise ValueError(f"kernel_size must hold a size for each axis, got {kernel_size!r}")
    return rank


def checked_groups(groups: Any) -> int:
    groups = as_int("groups", groups)
    if groups < 1:
        raise RuntimeError(f"groups must be at least 1, got {groups}")
    return groups


def padding_pairs(padding: Any, rank: int) -> tuple[list[int], list[int]]:
    """What a `padding` of numbers gives before and after each axis."""
    before, after = [], []
    for item in padding if is_sequence(padding) else (padding,):
        if type(item) is int:
            first = last = item
        else:
            first, last = as_pair("padding", item if is_sequence(item) else (item, item))
        before.append(first)
        after.append(last)
    return checked_pairs(before, after, rank)


# TorchScript compiles the functions below too.


def spatial_rank(shape: list[int]) -> int:
    if len(shape) < 3:
        raise RuntimeError(f"weight must have at least 3 axes, got shape {list(shape)}")
    return len(shape) - 2


def check_rank(weight: Tensor, rank: int) -> None:
    if len(weight.shape) != rank + 2:
        raise RuntimeError(f"weight must have {rank + 2} axes, got shape {list(weight.shape)}")


def is_batched(input: Tensor, weight: Tensor) -> bool:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    missing = weight.dim() - input.dim()
    if missing != 0 and missing != 1:
        raise RuntimeError(
            f"input must have {weight.dim()} axes, or {weight.dim() - 1} without the batch, "
            f"got shape {list(input.shape)}"
        )
    return missing == 0


def checked_pairs(before: list[int], after: list[int], rank: int) -> tuple[list[int], list[int]]:
    for width in before + after:
        if width < 0:
            raise RuntimeError(f"padding must not be negative, got {width}")
    if len(before) == rank:
        return before, after
    if len(before) != 1:
        raise RuntimeError(
            f"padding must hold an int or a (before, after) pair for each of {rank} axes, "
            f"got {len(before)} items: {before}"
        )
    return before * rank, after * rank


def check_steps(stride: list[int], dilation: list[int]) -> None:
    for a in range(len(stride)):
        if stride[a] < 1:
            raise RuntimeError(f"stride must be at least 1, got {stride}")
        if dilation[a] < 1:
            raise RuntimeError(f"dilation must be at least 1, got {dilation}")


def check_padding_name(name: str) -> None:
    if name not in ["valid", "same", "causal"]:
        raise ValueError(f"padding must be 'valid', 'same', 'causal' or numbers, got '{name}'")


def stream_frames(chunk: Tensor, state: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """What a streaming step convolves, and the next state: its last `context` frames."""
    shape = chunk.shape
    if len(shape) != 3:
        raise RuntimeError(f"chunk must have 3 axes, got shape {list(shape)}")
    expected = [shape[0], shape[1], context]
    if not torch.jit.is_tracing() and list(state.shape) != expected:
        raise RuntimeError(
            f"state must have shape {expected} for a chunk of shape {list(chunk.shape)}, "
            f"got shape {list(state.shape)}"
        )
    frames = torch.cat([state, chunk], 2)
    return frames, frames[:, :, shape[2] :].clone(memory_format=torch.contiguous_format)
