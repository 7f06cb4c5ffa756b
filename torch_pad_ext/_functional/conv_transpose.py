"""Transposed convolution: from its arguments to its geometry."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._ops import route, shortcuts
from .._ops.torch_private import is_capturing
from .._spec.geometry import Geometry, output_size
from . import subclasses
from .arguments import Ints, Modes, padding_modes, per_axis
from .conv_arguments import (
    Padding,
    check_padding_name,
    check_rank,
    check_steps,
    checked_groups,
    is_batched,
    maker,
    named_for_rank,
    padding_pairs,
    spatial_rank,
    weight_shape,
    with_any_batch,
)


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
    attributes = None, stride, padding, output_padding, groups, dilation, padding_mode
    shortcut = shortcuts.find(_make_shortcut, attributes, input, weight, bias)
    if shortcut is not None:
        return shortcut(input, weight, bias)
    if isinstance(input, Proxy) or isinstance(weight, Proxy):
        arguments = input, weight, bias, stride, padding, output_padding, groups, dilation
        return handle_torch_function(
            conv_transpose, (input, weight), *arguments, padding_mode=padding_mode
        )
    geometry = resolve(weight, stride, padding, output_padding, groups, dilation, padding_mode)
    return subclasses.call(with_any_batch, input, weight, bias, route.conv_transpose, geometry)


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
        attributes = rank, stride, padding, output_padding, groups, dilation, padding_mode
        shortcut = shortcuts.find(_make_shortcut, attributes, input, weight, bias)
        if shortcut is not None:
            return shortcut(input, weight, bias)
        arguments = input, weight, bias, stride, padding, output_padding, groups, dilation
        if isinstance(input, Proxy) or isinstance(weight, Proxy):
            return handle_torch_function(
                function, (input, weight), *arguments, padding_mode=padding_mode
            )
        if isinstance(weight, Tensor):
            check_rank(weight, rank)
        return conv_transpose(*arguments, padding_mode=padding_mode)

    return named_for_rank(function, "conv_transpose", rank)


conv_transpose1d = _with_rank(1)
conv_transpose2d = _with_rank(2)
conv_transpose3d = _with_rank(3)
subclasses.NAMESAKES |= {
    torch.conv_transpose1d: conv_transpose1d,
    torch.conv_transpose2d: conv_transpose2d,
    torch.conv_transpose3d: conv_transpose3d,
}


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
    attributes = stride, padding, output_padding, groups, dilation, padding_mode
    return _geometry(weight_shape(weight), *attributes)


def resolve_layer(weight: Tensor, *attributes: Any) -> Geometry:
    """`resolve` for a layer, which asks the same at each call. The result is shared."""
    if not is_capturing():
        try:
            return _remembered_geometry(weight.shape, *attributes)
        except TypeError:
            pass  # An attribute is a list, or is wrong and fails again below.
    return _geometry(weight.shape, *attributes)


def _geometry(
    shape: Any,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    padding_mode: Modes,
) -> Geometry:
    rank = spatial_rank(shape)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    extra = per_axis("output_padding", output_padding, rank)
    if isinstance(padding, str):
        kernel = list(shape[2:])
        if torch.jit.is_tracing():
            kernel = [operator.index(taps) for taps in kernel]
        before, after = named_crops(padding, kernel, strides, dilations, extra)
    else:
        before, after = padding_pairs(padding, rank)
    after = after_output_padding(after, extra, strides, dilations)
    modes = padding_modes(padding_mode, rank)
    return Geometry(strides, before, after, dilations, checked_groups(groups), modes)


_remembered_geometry = functools.lru_cache(maxsize=256)(_geometry)
_make_shortcut = maker(_geometry)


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


def named_crops(
    name: str, kernel: list[int], stride: list[int], dilation: list[int], extra: list[int]
) -> tuple[list[int], list[int]]:
    check_padding_name(name)
    rank = len(kernel)
    if name == "valid":
        return [0] * rank, [0] * rank
    if extra != [0] * rank:
        raise ValueError(f"padding '{name}' fixes the output's size, got output_padding {extra}")
    totals = [dilation[a] * (kernel[a] - 1) + 1 - stride[a] for a in range(rank)]
    before = [max(total, 0) // 2 if name == "same" else 0 for total in totals]
    return before, [totals[a] - before[a] for a in range(rank)]


def after_output_padding(
    after: list[int], extra: list[int], stride: list[int], dilation: list[int]
) -> list[int]:
    check_steps(stride, dilation)
    result: list[int] = []
    for a, added in enumerate(extra):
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
