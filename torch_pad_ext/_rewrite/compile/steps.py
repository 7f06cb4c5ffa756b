"""Reads the calls that may stand beside a layer: slices, and work on each element alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..._spec.symbolic import holds, is_static
from .calls import by_target, example, is_tensor, read


class Crop(NamedTuple):
    """A `(before, after)` pair for every axis, or None for indexing that is no fixed crop."""

    input: Node
    pairs: list[tuple[int, int]] | None


class Scale(NamedTuple):
    """A product with a scalar, or a quotient by one."""

    input: Node


class Activation(NamedTuple):
    """A leaky ReLU. A slope of 0 is ReLU itself."""

    input: Node
    slope: float


class Norm(NamedTuple):
    """A batch norm that uses its running statistics."""

    input: Node
    mean: Node
    variance: Node
    weight: Node | None
    bias: Node | None
    eps: Any


class Sum(NamedTuple):
    input: Node
    other: Node


class Same(NamedTuple):
    """It has its input's values, in the same memory or in a copy, unless it changes the dtype."""

    input: Node


Pointwise = Activation | Norm | Sum | Same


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


def _relu(input: Node, inplace: bool = False) -> Activation:
    return Activation(input, 0.0)


def _leaky_relu(input: Node, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    """`dynamic=True` makes a symbol of every float, so this ties the graph to the slope."""
    value = example(negative_slope)
    if isinstance(value, Tensor) or has_free_unbacked_symbols(value):
        return None
    slope = float(value)
    # With a slope of 0 it turns -inf into NaN, which ReLU does not.
    return Activation(input, slope) if slope and math.isfinite(slope) else None


def _functional_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Norm | None:
    if training or running_mean is None or running_var is None:
        return None
    return Norm(input, running_mean, running_var, weight, bias, eps)


def _native_norm(
    input: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: Any,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool,
) -> Norm | None:
    return _functional_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _add(input: Any, other: Any, *, alpha: Any = 1) -> Sum | None:
    return Sum(input, other) if is_tensor(input) and is_tensor(other) and alpha == 1 else None


def _same(input: Node, dtype: Any = None, *, memory_format: Any = None) -> Same:
    return Same(input)


def _dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Same | None:
    return Same(input) if p == 0 or not training else None


_STEPS = by_target(
    {"getitem": _getitem, "slice": _slice, "narrow": _narrow}
    | dict.fromkeys(["mul", "mul_", "imul", "multiply"], _multiply)
    | dict.fromkeys(["div", "div_", "truediv", "itruediv", "divide"], _divide)
)
_POINTWISE = by_target(
    {"batch_norm": _native_norm}
    | dict.fromkeys(["relu", "relu_"], _relu)
    | dict.fromkeys(["leaky_relu", "leaky_relu_"], _leaky_relu)
    | dict.fromkeys(["add", "add_", "iadd", "__add__", "__iadd__", "__radd__"], _add)
    | dict.fromkeys(["contiguous", "clone"], _same)
    | dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d"], _dropout)
) | {torch.nn.functional.batch_norm: _functional_norm, torch.ops.aten.to.dtype: _same}


def read_step(node: Node) -> Crop | Scale | None:
    """What may lead from a layer to a slice. It ties the graph to a slice being within bounds."""
    return read(node, _STEPS)


def read_pointwise(node: Node) -> Pointwise | None:
    """What a layer could do as it reads its input or stores its result."""
    return read(node, _POINTWISE)
