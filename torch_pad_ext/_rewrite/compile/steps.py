"""Reads the calls that may lead from a transposed layer to a slice of its result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._spec.symbolic import holds, is_static
from .calls import by_target, example, is_tensor, read


class Crop(NamedTuple):
    """A `(before, after)` pair for every axis, or None for indexing that is no fixed crop."""

    input: Node
    pairs: list[tuple[int, int]] | None


class Scale(NamedTuple):
    """A product with a scalar, or a quotient by one."""

    input: Node


def _position(index: Any, size: Any, default: Any) -> Any:
    if index is None:
        return default
    if holds(index < 0):
        return index + size if holds(index + size >= 0) else 0
    return size if holds(index > size) else index


def _pair(item: Any, size: Any) -> tuple[int, int] | None:
    """What a slice cuts off an axis, if that is the same for all sizes that the graph serves."""
    if not isinstance(item, slice) or item.step not in (None, 1):
        return None
    start, stop = example(item.start), example(item.stop)
    if not all(isinstance(each, int | torch.SymInt | None) for each in (start, stop)):
        return None
    before, after = _position(start, size, 0), size - _position(stop, size, size)
    if is_static(before) and is_static(after) and holds(before + after < size):
        return int(before), int(after)
    return None


def _getitem(input: Node, index: Any) -> Crop | None:
    if not is_tensor(input):
        return None
    shape, items = example(input).shape, list(index) if isinstance(index, tuple) else [index]
    at = items.index(...) if ... in items else len(items)
    head, tail = items[:at], items[at + 1 :]
    items = head + [slice(None)] * (len(shape) - len(head) - len(tail)) + tail
    pairs = [_pair(item, size) for item, size in zip(items, shape, strict=False)]
    fixed = [pair for pair in pairs if pair is not None]
    return Crop(input, fixed if len(fixed) == len(items) else None)


def _slice(input: Node, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    axis = int(example(dim)) % example(input).dim()
    return _getitem(input, (*[slice(None)] * axis, slice(start, end, step)))


def _narrow(input: Node, dim: Any, start: Any, length: Any) -> Any:
    if is_tensor(start):
        return Crop(input, None)
    first = _position(example(start), example(input).shape[int(example(dim))], 0)
    return _slice(input, dim, first, first + example(length))


def _is_scalar(argument: Any) -> bool:
    value = example(argument)
    return value.dim() == 0 if isinstance(value, Tensor) else True


def _divide(input: Any, other: Any) -> Scale | None:
    return Scale(input) if _is_scalar(other) and not _is_scalar(input) else None


def _multiply(input: Any, other: Any) -> Scale | None:
    return _divide(input, other) or _divide(other, input)


_STEPS = by_target(
    {"getitem": _getitem, "slice": _slice, "narrow": _narrow}
    | dict.fromkeys(["mul", "mul_", "imul", "multiply"], _multiply)
    | dict.fromkeys(["div", "div_", "truediv", "itruediv", "divide"], _divide)
)


def read_step(node: Node) -> Crop | Scale | None:
    """What may lead from a layer to a slice. It ties the graph to a slice being within bounds."""
    return read(node, _STEPS)
