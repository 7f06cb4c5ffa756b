"""Reads a Dynamo graph's pads, convolutions and pools, in any spelling, into one form for each."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._functional.arguments import PAD_MODES
from ..._ops import library, packed
from ..._ops.torch_private import native_functional
from ..._spec.geometry import CONSTANT, Geometry
from ..._spec.symbolic import always, is_static


class Pad(NamedTuple):
    """The lists start at the last axis. A width or value that varies at run time is a Node."""

    input: Node
    widths: list[Any]
    modes: list[int]
    value: Any


class OurCall(NamedTuple):
    """Any convolution that is ours already, as the arguments of a `fused_conv` with no epilogue."""

    input: Node
    weight: Node
    bias: Node | None
    transposed: bool
    output_size: Any
    stride: Any
    offset: Any
    dilation: Any
    groups: Any
    modes: Any


class Conv(NamedTuple):
    """Unless it is transposed, the geometry's `before` and `after` are the widths of a pad."""

    input: Node
    weight: Node
    bias: Node | None
    kernel: list[int]
    geometry: Geometry
    transposed: bool
    ours: OurCall | None = None  # The call that it was read from.


class Pool(NamedTuple):
    """`neutral` is the value that its padding stands for, or None if no value does."""

    input: Node
    function: Callable[..., Tensor]
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    neutral: float | None
    options: dict[str, Any]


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


def _our_pad(
    input: Node, widths: Any, modes: Any, real: Any = 0.0, imag: Any = 0.0, exact: Any = None
) -> Pad | None:
    if any(isinstance(each, Node) for each in (widths, modes, real, imag, exact)):
        return None
    if exact is not None and exact != real:  # The fill then depends on the dtype.
        return None
    value = exact if exact is not None else complex(real, imag) if imag else real
    return Pad(input, [_fixed(width) for width in widths], list(modes), value)


def _public_call(
    transposed: bool,
    input: Node,
    weight: Node,
    bias: Node | None,
    output_size: Any,
    stride: Any,
    offset: Any,
    dilation: Any,
    groups: Any,
    modes: Any,
) -> OurCall:
    geometry = output_size, stride, offset, dilation, groups, modes
    return OurCall(input, weight, bias, transposed, *geometry)


def _after(transposed: bool, size: Any, outputs: Any, step: int, span: int, before: int) -> int:
    """The crop or pad after an axis that gives `outputs`, at all sizes that the graph serves."""
    if transposed:
        exact = (size - 1) * step + span + 1 - before - outputs
    else:
        exact = (outputs - 1) * step + span + 1 - before - size
    if is_static(exact):
        return int(exact)
    # A stride hides the width from the number of outputs, so the likely ones are tried.
    for after in range(0 if transposed else before + span + step):
        if always(outputs == (size + before + after + step - 1 - span) // step):
            return after
    raise Unfit("its output size does not follow from its input's")


def _our_convolution(call: OurCall, result: Tensor) -> Conv:
    rank = result.dim() - 2
    kernel = _per_axis(example(call.weight).shape[2:], rank)
    stride, dilation = _per_axis(call.stride, rank), _per_axis(call.dilation, rank)
    if not all(is_static(example(each)) for each in example(call.offset)):
        raise Unfit("its padding varies at run time")
    before = _per_axis(call.offset, rank)
    spans = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
    axes = zip(example(call.input).shape[2:], result.shape[2:], stride, spans, before, strict=True)
    after = [_after(call.transposed, *axis) for axis in axes]
    geometry = Geometry(stride, before, after, dilation, int(example(call.groups)), [*call.modes])
    return Conv(call.input, call.weight, call.bias, kernel, geometry, call.transposed, call)


def _spellings(name: str) -> list[Any]:
    """The targets that a node may have: a method's name, a function, or an ATen operator."""
    homes = operator, torch, Tensor, torch.nn.functional, native_functional, torch.ops.aten
    targets = [name, *[getattr(home, name) for home in homes if hasattr(home, name)]]
    if packet := getattr(torch.ops.aten, name, None):
        targets += [getattr(packet, overload) for overload in packet.overloads()]
    return targets


def by_target(readers: Readers) -> Readers:
    return {target: reader for name, reader in readers.items() for target in _spellings(name)}


_LAYERS = by_target({"pad": _pad, "constant_pad_nd": _constant_pad, "convolution": _convolution})
for _rank in (1, 2, 3):
    _LAYERS |= by_target(
        {
            f"reflection_pad{_rank}d": partial(_padding, "reflect"),
            f"replication_pad{_rank}d": partial(_padding, "replicate"),
            f"conv{_rank}d": _conv,
            f"conv_transpose{_rank}d": _conv_transpose,
            f"max_pool{_rank}d": partial(_max_pool, _rank),
            f"avg_pool{_rank}d": partial(_avg_pool, _rank),
        }
    )
_OUR_PADS = dict.fromkeys([library.pad, library.pad.overloadpacket], _our_pad)
_OUR_CALLS = {
    target: reader
    for op, reader in (
        (library.conv_transpose, partial(_public_call, True)),
        (library.padded_conv, partial(_public_call, False)),
        (packed.fused_conv, OurCall),
    )
    for target in (op, op.overloadpacket)
}
_LAYERS |= _OUR_PADS


def read(node: Node, readers: Readers) -> Any:
    reader = readers.get(node.target) if node.op in ("call_function", "call_method") else None
    if reader is None or not is_tensor(node):
        return None
    keywords = {"input" if name == "self" else name: value for name, value in node.kwargs.items()}
    try:
        inspect.signature(reader).bind(*node.args, **keywords)
    except TypeError:  # It has an argument, such as `out`, that makes it another kind of call.
        return None
    return reader(*node.args, **keywords)


def read_our_call(node: Node) -> OurCall | None:
    return read(node, _OUR_CALLS)


def read_layer(node: Node) -> Layer | None:
    """The call that `node` makes, or None if it is of another kind. It may raise `Unfit`."""
    call = read_our_call(node)
    return _our_convolution(call, example(node)) if call else read(node, _LAYERS)


def is_ours(node: Node) -> bool:
    return node.op == "call_function" and (node.target in _OUR_PADS or node.target in _OUR_CALLS)


def is_layer(node: Node) -> bool:
    return is_ours(node) or (node.op.startswith("call") and node.target in _LAYERS)
