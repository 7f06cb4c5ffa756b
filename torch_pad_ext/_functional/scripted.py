"""The twins that TorchScript compiles in place of the functions whose Python it cannot follow.

A twin takes the spellings that TorchScript's types can express, and shares the arithmetic.
"""

# TorchScript knows `BroadcastingList1` by that name: a list that one int converts to.
# mypy: disable-error-code="valid-type"

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import route
from .._ops.torch_private import BroadcastingList1
from .._reference.stock_pad import one_call
from .._spec import symbolic
from .._spec.geometry import Geometry, PaddedGeometry, padded_widths
from .._spec.operands import operator_arguments, padded_arguments
from . import conv as plain
from . import conv_arguments as shared
from . import conv_transpose as convs
from . import pad as pads
from .arguments import repeated

Number = int | float | None
Twin = TypeVar("Twin", bound=Callable[..., Any])


def _twin_of(function: Any) -> Callable[[Twin], Twin]:
    def attach(twin: Twin) -> Twin:
        function.__prepare_scriptable__ = lambda: twin
        return twin

    return attach


def _modes(mode: Any, count: int) -> list[int]:
    names: list[str] = []
    if isinstance(mode, str):
        names = [mode] * count
    elif torch.jit.isinstance(mode, list[str]):
        names = mode
    if len(names) != count:
        raise ValueError(f"mode must be a string or a list of {count} strings, got {mode}")
    known = {"constant": 0, "reflect": 1, "symmetric": 2, "replicate": 3, "circular": 4}
    known.update({"zeros": 0, "edge": 3, "wrap": 4})
    for name in names:
        if name not in known:
            raise ValueError(f"mode must be one of {known.keys()}, got '{name}'")
    return [known[name] for name in names]


def _fill(value: Number) -> tuple[float, int | None]:
    if value is None:
        return 0.0, None
    if isinstance(value, int):
        return float(value), value
    return value, None


def _run(input: Tensor, widths: list[int], modes: list[int], value: Number) -> Tensor:
    real, exact = _fill(value)
    if real != 0:
        pads.check_value_is_used(real, modes)
        if len(widths) == 0 or max(widths) <= 0:  # It is never written, so it need not fit.
            real, exact = 0.0, None
    if not (input.is_cpu or input.is_meta) and input.is_floating_point() and input.is_contiguous():
        stocks, mode = one_call(input, widths, modes)
        if mode == "constant":
            return F.pad(input, stocks, mode, real)
        # Stock's mirroring pads would save their input for the backward pass.
        if mode == "circular" or (
            mode != "" and not input.requires_grad and input.element_size() > 1
        ):
            return F.pad(input, stocks, mode)
    return torch.ops.torch_pad_ext.pad(input, widths, modes, real, 0.0, exact)


@_twin_of(pads.pad)
def _pad(input: Tensor, pad: list[int], mode: Any = "constant", value: Number = None) -> Tensor:
    return _run(input, pad, _modes(mode, len(pad) // 2), value)


def _axis_pairs(widths: Any, rank: int) -> tuple[list[int], list[tuple[int, int]]]:
    if torch.jit.isinstance(widths, dict[int, tuple[int, int]]):
        return list(widths.keys()), list(widths.values())
    if torch.jit.isinstance(widths, list[tuple[int, int]]):
        pads.check_pair_count(rank, widths)
        return list(range(rank)), widths
    raise TypeError(f"widths must be a list or a dict of tuples, got {widths}")


@_twin_of(pads.pad_axes)
def _pad_axes(input: Tensor, widths: Any, mode: Any = "constant", value: Number = None) -> Tensor:
    axes, pairs = _axis_pairs(widths, input.dim())
    if torch.jit.isinstance(mode, dict[int, str]):
        modes = _modes([mode[axis] for axis in axes], len(mode))
    else:
        modes = _modes(mode, len(axes))
    flat, modes = pads.last_axis_first(input.dim(), axes, pairs, modes)
    return _run(input, flat, modes, value)


@_twin_of(pads.pad_to_multiple)
def _pad_to_multiple(
    input: Tensor,
    multiple: BroadcastingList1[int],
    dims: BroadcastingList1[int] = -1,
    mode: Any = "constant",
    value: Number = None,
    side: str = "after",
) -> Tensor:
    multiples = repeated("multiple", multiple, len(dims))
    pads.check_multiples(multiples, side)
    pairs = pads.missing_widths(list(input.shape), dims, multiples, side)
    flat, modes = pads.last_axis_first(input.dim(), dims, pairs, _modes(mode, len(dims)))
    return _run(input, flat, modes, value)


def _even_padding(padding: Any) -> list[int]:
    if isinstance(padding, int):
        return [padding]
    if torch.jit.isinstance(padding, list[int]):
        return padding
    if torch.jit.isinstance(padding, tuple[int]):
        return list(padding)
    if torch.jit.isinstance(padding, tuple[int, int]):
        return list(padding)
    if torch.jit.isinstance(padding, tuple[int, int, int]):
        return list(padding)
    raise TypeError(f"padding must be a string, ints or a list of tuples, got {padding}")


def _padding_pairs(padding: Any, rank: int) -> tuple[list[int], list[int]]:
    if torch.jit.isinstance(padding, list[tuple[int, int]]):
        return shared.checked_pairs([p[0] for p in padding], [p[1] for p in padding], rank)
    both = _even_padding(padding)
    return shared.checked_pairs(both, both, rank)


@_twin_of(convs.resolve_layer)
def _resolve(
    weight: Tensor,
    stride: list[int],
    padding: Any,
    output_padding: list[int],
    groups: int,
    dilation: list[int],
    padding_mode: Any,
) -> Geometry:
    rank = shared.spatial_rank(list(weight.shape))
    stride, dilation = repeated("stride", stride, rank), repeated("dilation", dilation, rank)
    extra = repeated("output_padding", output_padding, rank)
    if isinstance(padding, str):
        before, after = convs.named_crops(padding, list(weight.shape[2:]), stride, dilation, extra)
    else:
        before, after = _padding_pairs(padding, rank)
    after = convs.after_output_padding(after, extra, stride, dilation)
    return Geometry(stride, before, after, dilation, groups, _modes(padding_mode, rank))


@_twin_of(route.conv_transpose)
def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    arguments = operator_arguments(input, weight, geometry)
    stride, before, after, dilation, groups, modes = geometry
    rank, extra = len(stride), [first - after[a] for a, first in enumerate(before)]
    in_stock = not (input.is_cpu or input.is_meta) and rank <= 3 and weight.numel() > 0
    for a, outputs in enumerate(arguments[0]):
        fits = 0 <= extra[a] and extra[a] < max(stride[a], dilation[a])  # noqa: SIM300
        in_stock = in_stock and fits and modes[a] == 0 and outputs > 0
    if not in_stock:
        return torch.ops.torch_pad_ext.conv_transpose(input, weight, bias, *arguments)
    if rank == 1:
        return torch.conv_transpose1d(input, weight, bias, stride, before, extra, groups, dilation)
    if rank == 2:
        return torch.conv_transpose2d(input, weight, bias, stride, before, extra, groups, dilation)
    return torch.conv_transpose3d(input, weight, bias, stride, before, extra, groups, dilation)


def _holding(rank: int) -> Any:
    """TorchScript captures an int only from a module. A rank of 0 takes any."""
    constants: Any = ModuleType("constants")
    constants.rank = rank
    return constants


def _conv_transpose_twin(rank: int) -> Callable[..., Tensor]:
    constants = _holding(rank)

    def twin(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: BroadcastingList1[int] = 1,
        padding: Any = 0,
        output_padding: BroadcastingList1[int] = 0,
        groups: int = 1,
        dilation: BroadcastingList1[int] = 1,
        padding_mode: Any = "zeros",
    ) -> Tensor:
        if constants.rank > 0:
            shared.check_rank(weight, constants.rank)
        geometry = _resolve(weight, stride, padding, output_padding, groups, dilation, padding_mode)
        if shared.is_batched(input, weight):
            return _convolve(input, weight, bias, geometry)
        return _convolve(input.unsqueeze(0), weight, bias, geometry).squeeze(0)

    return twin


@_twin_of(symbolic.holds)
def _holds(condition: bool) -> bool:
    return condition


@_twin_of(symbolic.larger)
def _larger(size: int, least: int) -> int:
    return max(size, least)


@_twin_of(plain.resolve_layer)
def _resolve_plain(
    weight: Tensor,
    stride: BroadcastingList1[int],
    padding: Any,
    dilation: BroadcastingList1[int],
    groups: int,
    padding_mode: Any,
    widths: list[int] | None,
) -> PaddedGeometry:
    rank = shared.spatial_rank(list(weight.shape))
    stride, dilation = repeated("stride", stride, rank), repeated("dilation", dilation, rank)
    shared.check_steps(stride, dilation)
    if isinstance(padding, str):
        name = padding
        before, after = plain.named_widths(name, list(weight.shape[2:]), stride, dilation)
    else:
        name = ""
        before, after = _padding_pairs(padding, rank) if widths is None else ([0], [0])
    modes = _modes(padding_mode, rank)
    geometry = PaddedGeometry(stride, before, after, dilation, groups, modes, name)
    return geometry if widths is None else plain.with_widths(geometry, widths)


@_twin_of(route.conv)
def _convolve_plain(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
) -> Tensor:
    size, stride, offset, dilation, groups, modes = padded_arguments(input, weight, geometry)
    rank = len(size)
    if rank > 3 or (input.is_cpu and input.is_floating_point() and not input.is_mkldnn):
        return torch.ops.torch_pad_ext.padded_conv(
            input, weight, bias, size, stride, offset, dilation, groups, modes
        )
    before, after = padded_widths(list(input.shape), list(weight.shape), geometry)
    padding = before
    if before != after or max(modes) > 0:
        widths = plain.flat_widths(before, after)
        input, padding = _run(input, widths, modes[::-1], None), [0] * rank
    if rank == 1:
        return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)
    if rank == 2:
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return torch.conv3d(input, weight, bias, stride, padding, dilation, groups)


def _conv_twin(rank: int) -> Callable[..., Tensor]:
    constants = _holding(rank)

    def twin(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: BroadcastingList1[int] = 1,
        padding: Any = 0,
        dilation: BroadcastingList1[int] = 1,
        groups: int = 1,
        padding_mode: Any = "zeros",
    ) -> Tensor:
        if constants.rank > 0:
            shared.check_rank(weight, constants.rank)
        geometry = _resolve_plain(weight, stride, padding, dilation, groups, padding_mode, None)
        if shared.is_batched(input, weight):
            return _convolve_plain(input, weight, bias, geometry)
        return _convolve_plain(input.unsqueeze(0), weight, bias, geometry).squeeze(0)

    return twin


for _rank, _suffix in enumerate(["", "1d", "2d", "3d"]):
    _twin_of(getattr(convs, f"conv_transpose{_suffix}"))(_conv_transpose_twin(_rank))
    _twin_of(getattr(plain, f"conv{_suffix}"))(_conv_twin(_rank))
