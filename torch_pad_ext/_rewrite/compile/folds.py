"""Folds a neighbouring pad or slice into a call. Nothing here changes the graph.

A fold returns the call that does the work of both, or raises `Unfit` with the reason.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ..._spec.geometry import CONSTANT, REPLICATE
from ..._spec.symbolic import holds
from .calls import Conv, Pad, Pool, Unfit, example, is_size
from .effects import Effects
from .steps import Crop, Scale, read_step


def _only_serves(user: Node, dropped: Node | None) -> bool:
    """Whether `user` is a size that nothing needs once `dropped` is gone."""
    return is_size(user) and all(
        each is dropped or _only_serves(each, dropped) for each in user.users
    )


def check_only_user(value: Node, user: Node, dropped: Node | None = None) -> None:
    for other in value.users:
        if other is not user and not _only_serves(other, dropped):
            raise Unfit(f"{other.name} uses {value.name} too")


def _padded_axes(pad: Pad) -> Iterator[tuple[int, int, int, int]]:
    """The place from the last axis, widths and mode of each axis that `pad` changes."""
    if any(isinstance(each, Node) for each in (*pad.widths, pad.value)):
        raise Unfit("its widths or its value vary at run time")
    for place, mode in enumerate(pad.modes):
        before, after = pad.widths[2 * place : 2 * place + 2]
        if before or after:
            yield place, before, after, mode


def _spatial_axes(pad: Pad, rank: int) -> Iterator[tuple[int, int, int, int]]:
    """The same, with the index of the spatial axis."""
    for place, before, after, mode in _padded_axes(pad):
        if place >= rank:
            raise Unfit("it pads the batch or the channels")
        if before < 0 or after < 0:
            raise Unfit("it crops")
        if not holds(example(pad.input).shape[-1 - place] > 0):
            raise Unfit("its input is empty")
        yield rank - 1 - place, before, after, mode


def _check_fill(pad: Pad, mode: int, neutral: float) -> None:
    if mode != CONSTANT or pad.value != neutral:
        raise Unfit(f"it does not fill with {neutral:g}")


def _adds_up(inner: int, outer: int) -> bool:
    """Whether two pads of one axis, in these modes, are one pad by the sum of their widths."""
    return inner == outer and inner in (CONSTANT, REPLICATE)


def pad_into_conv(pad: Pad, conv: Conv) -> Conv:
    before, after = list(conv.geometry.before), list(conv.geometry.after)
    modes = list(conv.geometry.modes)
    for axis, first, last, mode in _spatial_axes(pad, len(conv.kernel)):
        if mode == CONSTANT:
            _check_fill(pad, mode, 0)
        if max(before[axis], after[axis]) > 0 and not _adds_up(mode, modes[axis]):
            raise Unfit("one pad of that axis would give other values")
        before[axis] += first
        after[axis] += last
        modes[axis] = mode
    geometry = conv.geometry._replace(before=before, after=after, modes=modes)
    return conv._replace(input=pad.input, geometry=geometry)


def pad_into_conv_transpose(pad: Pad, conv: Conv) -> Conv:
    stride, dilation = conv.geometry.stride, conv.geometry.dilation
    before, after = list(conv.geometry.before), list(conv.geometry.after)
    modes = list(conv.geometry.modes)
    for axis, first, last, mode in _spatial_axes(pad, len(conv.kernel)):
        if modes[axis] != CONSTANT:
            raise Unfit("another pad extends that axis")
        # So many outputs at each end would get a tap from an input beyond the pad.
        partial = (conv.kernel[axis] - 1) * dilation[axis] + 1 - stride[axis]
        if mode == CONSTANT:
            _check_fill(pad, mode, 0)
        elif min(before[axis], after[axis]) < partial:
            raise Unfit("some kept outputs would get taps from beyond the pad")
        before[axis] -= first * stride[axis]
        after[axis] -= last * stride[axis]
        modes[axis] = mode
    geometry = conv.geometry._replace(before=before, after=after, modes=modes)
    return conv._replace(input=pad.input, geometry=geometry)


def pad_into_pool(pad: Pad, pool: Pool, needs_gradient: bool) -> Pool:
    if pool.neutral is None:
        raise Unfit("the pool's options treat its own padding differently")
    rank, padding = len(pool.kernel), list(pool.padding)
    for axis, first, last, mode in _spatial_axes(pad, rank):
        _check_fill(pad, mode, pool.neutral)
        padding[axis] += first
        if first != last or padding[axis] > pool.kernel[axis] // 2:
            raise Unfit("a pool pads both ends alike, by at most half its kernel")
        if not holds(example(pad.input).shape[axis - rank] >= pool.kernel[axis]):
            raise Unfit("its input is smaller than the pool's kernel")  # avg_pool3d refuses that.
    if needs_gradient and pool.neutral != 0:
        raise Unfit("where the pad ties for a maximum, it takes the gradient from the input")
    return pool._replace(input=pad.input, padding=padding)


def pad_into_pad(inner: Pad, outer: Pad) -> Pad:
    count = max(len(inner.modes), len(outer.modes))
    widths, modes = [0] * (2 * count), [CONSTANT] * count
    fills: dict[str, Any] = {}  # By their text, which tells -0.0 from 0.0.
    for pad in (inner, outer):
        for place, before, after, mode in _padded_axes(pad):
            pair = widths[2 * place : 2 * place + 2]
            if any(pair) and not (_adds_up(modes[place], mode) and min(*pair, before, after) >= 0):
                raise Unfit("one pad of that axis would give other values")
            widths[2 * place : 2 * place + 2] = pair[0] + before, pair[1] + after
            modes[place] = mode
            if mode == CONSTANT:
                fills[repr(pad.value)] = pad.value
    if len(fills) > 1:
        raise Unfit("the pads fill with different values")
    return Pad(inner.input, widths, modes, next(iter(fills.values()), 0.0))


def next_crop(value: Node, effects: Effects) -> tuple[list[Node], Crop] | None:
    """The nodes from `value`, through any scalar multiplies, to a slice of it."""
    if effects.reshaper(value, after=value):
        return None
    for user in value.users:
        call = read_step(user) if user in effects else None
        if isinstance(call, Crop) and call.input is value:
            return [value, user], call
        if isinstance(call, Scale) and call.input is value and (rest := next_crop(user, effects)):
            return [value, *rest[0]], rest[1]
    return None


def crop_into_conv_transpose(crop: Crop, conv: Conv) -> Conv:
    if crop.pairs is None:
        raise Unfit("it does not cut a fixed number of outputs off the ends")
    rank = len(conv.kernel)
    if any(pair != (0, 0) for pair in crop.pairs[:-rank]):
        raise Unfit("it cuts the batch or the channels")
    pairs, geometry = crop.pairs[-rank:], conv.geometry
    before = [cut + pair[0] for cut, pair in zip(geometry.before, pairs, strict=True)]
    after = [cut + pair[1] for cut, pair in zip(geometry.after, pairs, strict=True)]
    return conv._replace(geometry=geometry._replace(before=before, after=after))


def without_crop(crop: Crop, conv: Conv) -> Conv:
    """Undoes `crop_into_conv_transpose`, for a slice that stays in the graph."""
    pairs = [(-before, -after) for before, after in crop.pairs or []]
    return crop_into_conv_transpose(crop._replace(pairs=pairs), conv)
