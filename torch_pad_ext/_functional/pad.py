"""The three ways to describe a pad."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._ops import eager, route, shortcuts
from .._ops.route import Fill
from .._ops.shortcuts import Maker, Shortcut
from .._spec import geometry
from .._spec.symbolic import is_static
from . import subclasses
from .arguments import (
    Ints,
    Modes,
    Value,
    as_fill,
    as_int,
    as_ints,
    as_pair,
    is_sequence,
    pad_modes,
    per_axis,
)

AxisWidths = Sequence[Sequence[int]] | Mapping[int, Sequence[int]]
AxisModes = Modes | Mapping[int, str]


def pad(input: Tensor, pad: Sequence[int], mode: Modes = "constant", value: Value = None) -> Tensor:
    """Pads the last axes of `input`, and returns a new tensor.

    Args:
        pad: `(before, after)` for the last axis, then for the one before it, and so on, in one
            flat sequence as for `torch.nn.functional.pad`. A negative width crops.
        mode: How an axis continues, or one mode for each pair of widths. Two steps before
            `1 2 3` lie `v v` in mode "constant", `3 2` in "reflect", `2 1` in "symmetric", `1 1`
            in "replicate" (or "edge") and `2 3` in "circular" (or "wrap"). A pad wider than its
            axis continues periodically. "circular" crops first, and the others pad first.
        value: The constant, 0 by default.
    """
    shortcut = shortcuts.find(shortcut_of_flat, (value, True, pad, mode), input)
    if shortcut is not None:
        return shortcut(input)
    if isinstance(input, Proxy):
        return handle_torch_function(_pad, (input,), input, pad, mode, value)
    return _run(input, *flat_lists(input, pad, mode), value)


_pad = pad  # Within `pad`, its argument hides that name.
subclasses.NAMESAKES[F.pad] = pad


def pad_axes(
    input: Tensor, widths: AxisWidths, mode: AxisModes = "constant", value: Value = None
) -> Tensor:
    """`pad`, with the widths in NumPy's order.

    Args:
        widths: A `(before, after)` pair for every axis, first axis first, or
            `{axis: (before, after)}` for some of them.
        mode: One mode, or one for each pair, in the order or with the keys of `widths`.
    """
    shortcut = shortcuts.find(_shortcut_of_axes, (value, True, widths, mode), input)
    if shortcut is not None:
        return shortcut(input)
    if isinstance(input, Proxy):
        return handle_torch_function(pad_axes, (input,), input, widths, mode, value)
    return _run(input, *lists_of_axes(input, widths, mode), value)


def pad_to_multiple(
    input: Tensor,
    multiple: Ints,
    dims: Ints = -1,
    mode: Modes = "constant",
    value: Value = None,
    side: str = "after",
) -> Tensor:
    """Pads each axis in `dims` by the least amount that makes its size a multiple of `multiple`.

    Args:
        multiple, mode: One for all of `dims`, or one for each.
        side: "after", "before" or "both". With "both", an odd element goes after.
    """
    shortcut = shortcuts.find(
        _shortcut_of_multiple, (value, True, multiple, dims, mode, side), input
    )
    if shortcut is not None:
        return shortcut(input)
    if isinstance(input, Proxy):
        arguments = input, multiple, dims, mode, value, side
        return handle_torch_function(pad_to_multiple, (input,), *arguments)
    return _run(input, *lists_to_multiple(input, multiple, dims, mode, side), value)


# The operator's `widths` and `modes`, from the arguments of each of those functions.
Lists = tuple[list[int], list[int]]


def flat_lists(input: Tensor, pad: Any, mode: Any) -> Lists:
    widths = as_ints("pad", pad)
    return widths, pad_modes(mode, len(widths) // 2)


def lists_of_axes(input: Tensor, widths: Any, mode: Any) -> Lists:
    return axis_lists(_rank(input), widths, mode)


def lists_to_multiple(input: Tensor, multiple: Any, dims: Any, mode: Any, side: str) -> Lists:
    rank = _rank(input)
    axes, multiples = multiple_lists(multiple, dims, side)
    pairs = missing_widths(list(input.shape), axes, multiples, side)
    return last_axis_first(rank, axes, pairs, pad_modes(mode, len(axes)))


def _maker(lists: Callable[..., Lists]) -> Maker:
    def shortcut(
        input: Tensor, _weight: None, _bias: None, value: Value, keeps_layout: bool, *rest: Any
    ) -> Shortcut:
        widths, modes = lists(input, *rest)
        return eager.pad(input, widths, modes, _fill(widths, modes, value), keeps_layout)

    return shortcut


shortcut_of_flat, _shortcut_of_axes = _maker(flat_lists), _maker(lists_of_axes)
_shortcut_of_multiple = _maker(lists_to_multiple)


def _run(input: Tensor, widths: list[int], modes: list[int], value: Value) -> Tensor:
    return subclasses.call(route.pad, input, widths, modes, _fill(widths, modes, value))


def _fill(widths: list[int], modes: list[int], value: Value) -> Fill:
    if value is None:
        return ()
    fill = as_fill(value)
    if value != 0:
        check_value_is_used(value, modes)
        # As in stock, a value that is never written need not fit the dtype.
        for width in widths:
            if not is_static(width) or width > 0:
                break
        else:
            return ()
    return fill


def _rank(input: Tensor) -> int:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    return input.dim()


def axis_pairs(widths: Any, mode: Any) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """The axes that the arguments of `pad_axes` name, with the widths and the mode of each."""
    if isinstance(widths, Mapping):
        keys, pairs = list(widths), list(widths.values())
    elif is_sequence(widths):
        keys, pairs = list(range(len(widths))), list(widths)
    else:
        raise TypeError(f"widths must be a sequence or a dict of pairs, got {widths!r}")
    if isinstance(mode, Mapping):
        if set(mode) != set(keys):
            raise ValueError(f"mode must have the keys of widths, {keys}, got {list(mode)}")
        mode = [mode[key] for key in keys]
    pairs = [as_pair("widths", pair) for pair in pairs]
    return as_ints("widths", keys), pairs, pad_modes(mode, len(keys))


def axis_lists(rank: int, widths: Any, mode: Any) -> tuple[list[int], list[int]]:
    """The operator's `widths` and `modes`, from the arguments of `pad_axes`."""
    axes, pairs, modes = axis_pairs(widths, mode)
    if not isinstance(widths, Mapping):
        check_pair_count(rank, pairs)
    return last_axis_first(rank, axes, pairs, modes)


def multiple_lists(multiple: Any, dims: Any, side: str) -> tuple[list[int], list[int]]:
    axes = as_ints("dims", dims) if is_sequence(dims) else [as_int("dims", dims)]
    multiples = per_axis("multiple", multiple, len(axes))
    check_multiples(multiples, side)
    return axes, multiples


# TorchScript compiles the functions below too.


def check_value_is_used(value: Any, modes: list[int]) -> None:
    if len(modes) > 0 and geometry.CONSTANT not in modes:
        raise RuntimeError(f'value is only for mode "constant", got {value}')


def check_pair_count(rank: int, pairs: list[tuple[int, int]]) -> None:
    if len(pairs) != rank:
        raise ValueError(
            f"widths must hold one (before, after) pair for each of the input's {rank} axes, "
            f"got {len(pairs)}: {pairs}"
        )


def check_multiples(multiples: list[int], side: str) -> None:
    if side not in ["after", "before", "both"]:
        raise ValueError(f"side must be 'after', 'before' or 'both', got '{side}'")
    for multiple in multiples:
        if multiple < 1:
            raise ValueError(f"multiple must be at least 1, got {multiple}")


def _wrapped(axis: int, rank: int) -> int:
    if axis < -rank or axis >= rank:
        raise IndexError(f"axis {axis} is out of range for an input with {rank} axes")
    return axis + rank if axis < 0 else axis


def missing_widths(
    shape: list[int], axes: list[int], multiples: list[int], side: str
) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for a, axis in enumerate(axes):
        size, multiple = shape[_wrapped(axis, len(shape))], multiples[a]
        missing = (multiple - size % multiple) % multiple
        if side == "both":
            pairs.append((missing // 2, (missing + 1) // 2))
        else:
            pairs.append((0, missing) if side == "after" else (missing, 0))
    return pairs


def last_axis_first(
    rank: int, axes: list[int], pairs: list[tuple[int, int]], modes: list[int]
) -> tuple[list[int], list[int]]:
    places = [rank - 1 - _wrapped(axis, rank) for axis in axes]
    count = max(places) + 1 if len(places) > 0 else 0
    # An axis in between is not padded, so any of the modes will do for it.
    widths, codes = [0] * (2 * count), modes[:1] * count
    for a, place in enumerate(places):
        if place in places[:a]:
            raise ValueError(f"each axis can be padded only once, got axes {axes}")
        widths[2 * place] = pairs[a][0]
        widths[2 * place + 1] = pairs[a][1]
        codes[place] = modes[a]
    return widths, codes
