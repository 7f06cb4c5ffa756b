"""Transposed convolution: from its arguments to its geometry."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._ops import route
from .._ops.internals import is_capturing
from .._spec.geometry import Geometry, output_size
from .arguments import Ints, Modes, as_int, as_pair, is_sequence, padding_modes, per_axis

Padding = str | Ints | Sequence[Ints]


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    padding_mode: Modes = "zeros",
) -> Tensor:
    """Transposed convolution over as many spatial axes as `weight` has.

    On each axis, input `i` and tap `k` add to output `i * stride + k * dilation - before`.

    Args:
        input: `(batch, in_channels, *size)`, or the same without the batch.
        weight: `(in_channels, out_channels / groups, *kernel_size)`.
        padding: The outputs to crop: an int, or an int or `(before, after)` pair for each axis.
            "valid" crops none. "same" and "causal" keep `size * stride` outputs: "same" the
            middle ones, as TensorFlow does, and "causal" the first.
        output_padding: Outputs to add at the end of each axis.
        padding_mode: How the input continues, so that every kept output has all its taps:
            "zeros" or a mode of `pad`, or one of them for each axis.
    """
    if isinstance(input, Proxy) or isinstance(weight, Proxy):
        arguments = input, weight, bias, stride, padding, output_padding, groups, dilation
        return handle_torch_function(
            conv_transpose, (input, weight), *arguments, padding_mode=padding_mode
        )
    geometry = resolve(weight, stride, padding, output_padding, groups, dilation, padding_mode)
    if is_batched(input, weight):
        return route.conv_transpose(input, weight, bias, geometry)
    return route.conv_transpose(input.unsqueeze(0), weight, bias, geometry).squeeze(0)


def _with_rank(rank: int) -> Any:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        padding_mode: Modes = "zeros",
    ) -> Tensor:
        arguments = input, weight, bias, stride, padding, output_padding, groups, dilation
        if isinstance(input, Proxy) or isinstance(weight, Proxy):
            return handle_torch_function(
                function, (input, weight), *arguments, padding_mode=padding_mode
            )
        if isinstance(weight, Tensor):
            check_rank(weight, rank)
        return conv_transpose(*arguments, padding_mode=padding_mode)

    function.__name__ = function.__qualname__ = f"conv_transpose{rank}d"
    function.__doc__ = f"`conv_transpose`, for a weight whose spatial rank must be {rank}."
    # Dynamo counts recompilations for each code object, so each rank gets its own.
    function.__code__ = function.__code__.replace(co_name=function.__name__)
    return function


conv_transpose1d = _with_rank(1)
conv_transpose2d = _with_rank(2)
conv_transpose3d = _with_rank(3)


def resolve(
    weight: Tensor,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    padding_mode: Modes,
) -> Geometry:
    """The geometry that the arguments of `conv_transpose`, or a layer's attributes, describe."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a Tensor, got {type(weight).__name__}")
    attributes = stride, padding, output_padding, groups, dilation, padding_mode
    return _geometry(weight.shape, *attributes)


def resolve_layer(weight: Tensor, *attributes: Any) -> Geometry:
    """`resolve` for a layer, which asks the same at each call. The result is shared."""
    if not is_capturing():
        try:
            return _remembered_geometry(weight.shape, *attributes)
        except TypeError:
            pass  # An attribute is a list, or is wrong and fails again below.
    return _geometry(weight.shape, *attributes)


def _geometry(
    weight_shape: Any,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    padding_mode: Modes,
) -> Geometry:
    rank = spatial_rank(weight_shape)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    extra = per_axis("output_padding", output_padding, rank)
    if isinstance(padding, str):
        kernel = list(weight_shape[2:])
        if torch.jit.is_tracing():
            kernel = [operator.index(taps) for taps in kernel]
        before, after = named_crops(padding, kernel, strides, dilations, extra)
    else:
        before, after = crops(padding, rank)
    after = after_output_padding(after, extra, strides, dilations)
    modes = padding_modes(padding_mode, rank)
    groups = as_int("groups", groups)
    if groups < 1:
        raise RuntimeError(f"groups must be at least 1, got {groups}")
    return Geometry(strides, before, after, dilations, groups, modes)


_remembered_geometry = functools.lru_cache(maxsize=256)(_geometry)


def crops(padding: Any, rank: int) -> tuple[list[int], list[int]]:
    """The outputs that a `padding` of numbers crops before and after each axis."""
    before, after = [], []
    for item in padding if is_sequence(padding) else (padding,):
        if type(item) is int:
            first = last = item
        else:
            first, last = as_pair("padding", item if is_sequence(item) else (item, item))
        before.append(first)
        after.append(last)
    return checked_crops(before, after, rank)


def output_padding_for(
    input: Tensor, weight: Tensor, size: Any, stride: Ints, padding: Padding, dilation: Ints
) -> list[int]:
    """`missing_outputs`, as one node of an FX graph."""
    if isinstance(input, Proxy):
        arguments = input, weight, size, stride, padding, dilation
        return handle_torch_function(output_padding_for, (input,), *arguments)
    geometry = resolve(weight, stride, padding, 0, 1, dilation, "zeros")
    return missing_outputs(input, weight, size, geometry)


# TorchScript compiles the functions below too.


def spatial_rank(weight_shape: list[int]) -> int:
    if len(weight_shape) < 3:
        raise RuntimeError(f"weight must have at least 3 axes, got shape {list(weight_shape)}")
    return len(weight_shape) - 2


def check_rank(weight: Tensor, rank: int) -> None:
    if weight.dim() != rank + 2:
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


def checked_crops(before: list[int], after: list[int], rank: int) -> tuple[list[int], list[int]]:
    for crop in before + after:
        if crop < 0:
            raise RuntimeError(f"padding must not be negative, got {crop}")
    if len(before) == rank:
        return before, after
    if len(before) != 1:
        raise RuntimeError(
            f"padding must hold an int or a (before, after) pair for each of {rank} axes, "
            f"got {len(before)} items: {before}"
        )
    return before * rank, after * rank


def named_crops(
    name: str, kernel: list[int], stride: list[int], dilation: list[int], extra: list[int]
) -> tuple[list[int], list[int]]:
    rank = len(kernel)
    if name == "valid":
        return [0] * rank, [0] * rank
    if name != "same" and name != "causal":
        raise ValueError(f"padding must be 'valid', 'same', 'causal' or numbers, got '{name}'")
    if extra != [0] * rank:
        raise ValueError(f"padding '{name}' fixes the output's size, got output_padding {extra}")
    totals = [dilation[a] * (kernel[a] - 1) + 1 - stride[a] for a in range(rank)]
    before = [max(total, 0) // 2 if name == "same" else 0 for total in totals]
    return before, [totals[a] - before[a] for a in range(rank)]


def after_output_padding(
    after: list[int], extra: list[int], stride: list[int], dilation: list[int]
) -> list[int]:
    result: list[int] = []
    for a, added in enumerate(extra):
        if stride[a] < 1:
            raise RuntimeError(f"stride must be at least 1, got {stride}")
        if dilation[a] < 1:
            raise RuntimeError(f"dilation must be at least 1, got {dilation}")
        if added < 0 or (added >= stride[a] and added >= dilation[a]):
            raise RuntimeError(
                f"output_padding must be at least 0, and less than stride {stride} or "
                f"dilation {dilation}, got {extra}"
            )
        result.append(after[a] - added)
    return result


def missing_outputs(
    input: Tensor, weight: Tensor, size: list[int], geometry: Geometry
) -> list[int]:
    """The `output_padding` that gives an output of `size`, for a geometry without any."""
    rank = len(geometry.stride)
    shape = list(input.shape) if is_batched(input, weight) else [1] + list(input.shape)  # noqa: RUF005
    if len(size) != rank and len(size) != input.dim():
        raise ValueError(f"output_size must hold {rank} or {input.dim()} sizes, got {size}")
    least = output_size(shape, list(weight.shape), geometry)
    extra = [size[len(size) - rank + a] - least[a] for a in range(rank)]
    for a in range(rank):
        if extra[a] < 0 or extra[a] >= geometry.stride[a]:
            most = [least[b] + geometry.stride[b] - 1 for b in range(rank)]
            raise ValueError(f"output_size must be from {least} to {most}, got {size}")
    return extra
