"""Padded convolution: from its arguments to its geometry."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._ops import route, shortcuts
from .._ops.torch_private import is_capturing
from .._spec.geometry import PaddedGeometry
from . import subclasses
from .arguments import Ints, Modes, as_ints, padding_modes, per_axis
from .conv_arguments import (
    Padding,
    check_padding_name,
    check_rank,
    check_steps,
    checked_groups,
    maker,
    named_for_rank,
    padding_pairs,
    spatial_rank,
    weight_shape,
    with_any_batch,
)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: Modes = "zeros",
) -> Tensor:
    """A pad and then a convolution, in one pass, over as many spatial axes as `weight` has.

    On each axis, output `i` and tap `k` read input `i * stride + k * dilation - before`.

    Args:
        input: `(batch, in_channels, *size)`, or the same without the batch.
        weight: `(out_channels, in_channels / groups, *kernel_size)`.
        padding: An int, or an int or `(before, after)` pair for each axis. "valid" pads nothing.
            "same" gives `ceil(size / stride)` outputs, as TensorFlow does. "causal" pads only
            before, by the kernel's reach less the stride.
        padding_mode: "zeros" or a mode of `pad`, or one of them for each axis.
    """
    attributes = None, stride, padding, dilation, groups, padding_mode
    shortcut = shortcuts.find(_make_shortcut, attributes, input, weight, bias)
    if shortcut is not None:
        return shortcut(input, weight, bias)
    if isinstance(input, Proxy) or isinstance(weight, Proxy):
        arguments = input, weight, bias, stride, padding, dilation, groups
        return handle_torch_function(conv, (input, weight), *arguments, padding_mode=padding_mode)
    geometry = _geometry(weight_shape(weight), stride, padding, dilation, groups, padding_mode)
    return subclasses.call(with_any_batch, input, weight, bias, route.conv, geometry)


def _with_rank(rank: int) -> Any:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        padding_mode: Modes = "zeros",
    ) -> Tensor:
        attributes = rank, stride, padding, dilation, groups, padding_mode
        shortcut = shortcuts.find(_make_shortcut, attributes, input, weight, bias)
        if shortcut is not None:
            return shortcut(input, weight, bias)
        arguments = input, weight, bias, stride, padding, dilation, groups
        if isinstance(input, Proxy) or isinstance(weight, Proxy):
            return handle_torch_function(
                function, (input, weight), *arguments, padding_mode=padding_mode
            )
        if isinstance(weight, Tensor):
            check_rank(weight, rank)
        return conv(*arguments, padding_mode=padding_mode)

    return named_for_rank(function, "conv", rank)


conv1d = _with_rank(1)
conv2d = _with_rank(2)
conv3d = _with_rank(3)
subclasses.NAMESAKES |= {torch.conv1d: conv1d, torch.conv2d: conv2d, torch.conv3d: conv3d}


def resolve_layer(weight: Tensor, *attributes: Any) -> PaddedGeometry:
    """The geometry of a layer, which asks the same at each call. The result is shared."""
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
    dilation: Ints,
    groups: int,
    padding_mode: Modes,
    widths: Any = None,
) -> PaddedGeometry:
    """A layer's flat `widths`, where it has them, overrule its `padding`."""
    rank = spatial_rank(shape)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    check_steps(strides, dilations)
    if isinstance(padding, str):
        name, kernel = padding, list(shape[2:])
        if torch.jit.is_tracing():
            kernel = [operator.index(taps) for taps in kernel]
        before, after = named_widths(name, kernel, strides, dilations)
    else:
        name = ""
        before, after = padding_pairs(padding, rank) if widths is None else ([], [])
    modes = padding_modes(padding_mode, rank)
    geometry = PaddedGeometry(
        strides, before, after, dilations, checked_groups(groups), modes, name
    )
    return geometry if widths is None else with_widths(geometry, as_ints("padding", widths))


_remembered_geometry = functools.lru_cache(maxsize=1024)(_geometry)
_make_shortcut = maker(_geometry)


# TorchScript compiles the functions below too.


def named_widths(
    name: str, kernel: list[int], stride: list[int], dilation: list[int]
) -> tuple[list[int], list[int]]:
    """Those of "same" are for an input whose size is a multiple of the stride."""
    check_padding_name(name)
    rank = len(kernel)
    if name == "valid":
        return [0] * rank, [0] * rank
    totals = [max(dilation[a] * (kernel[a] - 1) + 1 - stride[a], 0) for a in range(rank)]
    if name == "causal":
        return totals, [0] * rank
    return [total // 2 for total in totals], [(total + 1) // 2 for total in totals]


def flat_widths(before: list[int], after: list[int]) -> list[int]:
    """The widths in the order of `pad`."""
    widths: list[int] = []
    for a in range(len(before) - 1, -1, -1):
        widths += [before[a], after[a]]
    return widths


def with_widths(geometry: PaddedGeometry, widths: list[int]) -> PaddedGeometry:
    """`geometry` with these widths of `pad`. A name stays only if it means the same widths."""
    stride, before, after, dilation, groups, modes, name = geometry
    if name != "" and widths == flat_widths(before, after):
        return geometry
    before, after = widths[0::2][::-1], widths[1::2][::-1]
    return PaddedGeometry(stride, before, after, dilation, groups, modes, "")
