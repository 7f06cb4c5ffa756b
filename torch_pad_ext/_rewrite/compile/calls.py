"""Reads the call nodes of a Dynamo graph, in any spelling, into one form for each kind of call."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._functional.arguments import PAD_MODES
from ..._ops.internals import native_functional
from ..._spec.geometry import CONSTANT, Geometry
from ..._spec.symbolic import holds, is_static


class Pad(NamedTuple):
    """The lists start at the last axis. A width or value that varies at run time is a Node."""

    input: Node
    widths: list[Any]
    modes: list[int]
    value: Any


class Conv(NamedTuple):
    """Unless it is transposed, the geometry's `before` and `after` count zeros around the input."""

    input: Node
    weight: Node
    bias: Node | None
    kernel: list[int]
    geometry: Geometry
    transposed: bool


class Pool(NamedTuple):
    """`neutral` is the value that its padding stands for, or None if no value does."""

    input: Node
    function: Callable[..., Tensor]
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    neutral: float | None
    options: dict[str, Any]


class Crop(NamedTuple):
    """A `(before, after)` pair for every axis, or None for indexing that is no fixed crop."""

    input: Node
    pairs: list[tuple[int, int]] | None


class Scale(NamedTuple):
    """A product with a scalar, or a quotient by one."""

    input: Node


Layer = Pad | Conv | Pool
Readers = dict[Any, Any]


class Unfit(Exception):
    """A rewrite would be wrong, or no faster."""


def example(argument: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo saw for a node. Anything else is itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(example(argument), Tensor)


def is_size(node: Node) -> bool:
    return isinstance(example(node), int | torch.SymInt | torch.Size)


def _per_axis(argument: Any, rank: int) -> list[int]:
    """Ties the graph to these values, as Inductor does for a stock convolution."""
    value = example(argument)
    values = [
        int(example(each)) for each in (value if isinstance(value, tuple | list) else [value])
    ]
    return values * rank if len(values) == 1 else values


def _fixed(argument: Any) -> Any:
    """A node whose value is known becomes that int."""
    value = example(argument)
    return int(value) if isinstance(value, int | torch.SymInt) and is_static(value) else argument


def _padding(mode: str, input: Node, padding: Any, value: Any = 0) -> Pad | None:
    if isinstance(padding, Node):
        return None
    widths = [_fixed(width) for width in padding]
    modes = [PAD_MODES[mode]] * (len(widths) // 2)
    return Pad(input, widths, modes, value if mode == "constant" else 0.0)


def _constant_pad(input: Node, pad: Any, value: Any = 0) -> Pad | None:
    return _padding("constant", input, pad, value)


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Pad | None:
    value = 0.0 if value is None else float(value) if isinstance(value, int) else value
    return _padding(mode, input, pad, value)


def _convolution(
    input: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Conv:
    rank = example(weight).dim() - 2
    kernel, dilation = _per_axis(example(weight).shape[2:], rank), _per_axis(dilation, rank)
    if padding == "same":
        spans = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
        before, after = [span // 2 for span in spans], [(span + 1) // 2 for span in spans]
    else:
        before = after = _per_axis(0 if padding == "valid" else padding, rank)
    if transposed:
        after = list(map(operator.sub, after, _per_axis(output_padding, rank)))
    stride, groups = _per_axis(stride, rank), int(example(groups))
    geometry = Geometry(stride, before, after, dilation, groups, [CONSTANT] * rank)
    return Conv(input, weight, bias, kernel, geometry, transposed)


def _conv(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Conv:
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Conv:
    arguments = stride, padding, dilation, True, output_padding, groups
    return _convolution(input, weight, bias, *arguments)


def _pool(kind: str, rank: int, input: Node, lists: Any, neutral: Any, **options: Any) -> Pool:
    kernel, stride, padding = lists
    function = getattr(torch.nn.functional, f"{kind}_pool{rank}d")
    lists = [_per_axis(each, rank) for each in (kernel, stride or kernel, padding)]
    return Pool(input, function, lists[0], lists[1], lists[2], neutral, options)


def _max_pool(
    rank: int,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pool:
    plain = not ceil_mode and not return_indices and max(_per_axis(dilation, rank)) == 1
    return _pool("max", rank, input, (kernel_size, stride, padding), -torch.inf if plain else None)


def _avg_pool(
    rank: int,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Pool:
    plain = not ceil_mode and (count_include_pad or max(_per_axis(padding, rank)) == 0)
    options = {} if divisor_override is None else {"divisor_override": divisor_override}
    lists = kernel_size, stride, padding
    return _pool("avg", rank, input, lists, 0.0 if plain else None, **options)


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


def _spellings(name: str) -> list[Any]:
    """The targets that a node may have: a method's name, a function, or an ATen operator."""
    homes = operator, torch, Tensor, torch.nn.functional, native_functional, torch.ops.aten
    targets = [name, *[getattr(home, name) for home in homes if hasattr(home, name)]]
    if packet := getattr(torch.ops.aten, name, None):
        targets += [getattr(packet, overload) for overload in packet.overloads()]
    return targets


def _by_target(readers: Readers) -> Readers:
    return {target: reader for name, reader in readers.items() for target in _spellings(name)}


_LAYERS = _by_target({"pad": _pad, "constant_pad_nd": _constant_pad, "convolution": _convolution})
for _rank in (1, 2, 3):
    _LAYERS |= _by_target(
        {
            f"reflection_pad{_rank}d": partial(_padding, "reflect"),
            f"replication_pad{_rank}d": partial(_padding, "replicate"),
            f"conv{_rank}d": _conv,
            f"conv_transpose{_rank}d": _conv_transpose,
            f"max_pool{_rank}d": partial(_max_pool, _rank),
            f"avg_pool{_rank}d": partial(_avg_pool, _rank),
        }
    )
_STEPS = _by_target(
    {"getitem": _getitem, "slice": _slice, "narrow": _narrow}
    | dict.fromkeys(["mul", "mul_", "imul", "multiply"], _multiply)
    | dict.fromkeys(["div", "div_", "truediv", "itruediv", "divide"], _divide)
)


def _read(node: Node, readers: Readers) -> Any:
    reader = readers.get(node.target) if node.op in ("call_function", "call_method") else None
    if reader is None or not is_tensor(node):
        return None
    keywords = {"input" if name == "self" else name: value for name, value in node.kwargs.items()}
    try:
        inspect.signature(reader).bind(*node.args, **keywords)
    except TypeError:  # It has an argument, such as `out`, that makes it another kind of call.
        return None
    return reader(*node.args, **keywords)


def read_layer(node: Node) -> Layer | None:
    """The call that `node` makes, or None if it is of another kind."""
    return _read(node, _LAYERS)


def is_layer(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and node.target in _LAYERS


def read_step(node: Node) -> Crop | Scale | None:
    """The same for what may follow a layer. It ties the graph to a slice being within bounds."""
    return _read(node, _STEPS)
