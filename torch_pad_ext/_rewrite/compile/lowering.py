"""Writes the nodes that make a call, with our operator or with stock's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ..._functional.arguments import as_fill
from ..._ops import library, packed
from ..._spec.geometry import CONSTANT, PaddedGeometry, output_size, padded_output_size
from ..._spec.layout import memory_format
from ..._spec.symbolic import is_static
from .calls import Conv, Layer, OurCall, Pad, Pool, example, is_tensor
from .log import TRACED_NAME
from .steps import Norm

aten = torch.ops.aten


class _Writer(GraphAppendingTracer):
    """Adds nodes on behalf of `node`. They get examples, so that fusion can read them in turn."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.graph)
        self.node = node

    def __call__(self, function: Any, *arguments: Any, like: Any = None, **keywords: Any) -> Proxy:
        """`like` is the result's example."""
        result = self.create_proxy("call_function", function, *self.proxies((arguments, keywords)))
        if like is not None:
            result.node.meta["example_value"] = like
        return result

    def proxies(self, arguments: Any) -> Any:
        return map_arg(arguments, self.proxy)  # type: ignore[arg-type]

    def create_node(self, *arguments: Any, **keywords: Any) -> Node:
        node = super().create_node(*arguments, **keywords)
        node.meta["nn_module_stack"] = self.node.meta.get("nn_module_stack", {})
        node.meta[TRACED_NAME] = self.node.meta.get(TRACED_NAME, self.node.name)
        values = [example(each) for each in node.args]
        if values and all(isinstance(each, int | torch.SymInt) for each in values):
            node.meta["example_value"] = node.target(*values)  # type: ignore[operator]
        return node

    def laid_out(self, result: Proxy, like: Tensor) -> Proxy:
        """The code that follows was traced for stock's layout, and may call `view`."""
        layout = memory_format(like)
        result = self(aten.contiguous.default, result, memory_format=layout, like=like)
        if like.dim() in (4, 5):
            # With one channel a tensor is dense in both layouts, yet its strides steer later calls.
            result = self(aten.to.dtype, result, like.dtype, memory_format=layout, like=like)
        return result


@contextmanager
def _writing(node: Node) -> Iterator[_Writer]:
    with node.graph.inserting_before(node):
        yield _Writer(node)


def replace(node: Node, call: Layer, ours: bool, copies_input: bool = False) -> Node:
    """Puts `call` in the place of `node`, which is left with no users, and returns its result."""
    like = example(node)
    with _writing(node) as emit:
        if isinstance(call, Pool):
            lists = call.kernel, call.stride, call.padding
            result = emit(call.function, call.input, *lists, **call.options, like=like)
        elif isinstance(call, Pad) and ours:
            widths = [emit(int, each) if is_tensor(each) else each for each in call.widths]
            fill = as_fill(call.value)
            result = emit(library.pad, call.input, widths, call.modes, *fill, like=like)
        elif isinstance(call, Pad):
            result = emit(torch.constant_pad_nd, call.input, call.widths, call.value, like=like)
        elif ours:
            result = _our_convolution(emit, call, like, copies_input)
        else:
            stride, padding, _, dilation, groups, _ = call.geometry
            arguments = call.input, call.weight, call.bias, stride, padding, dilation, groups
            result = emit(getattr(torch, f"conv{len(stride)}d"), *arguments, like=like)
        result = emit.laid_out(result, like)
    result.node.meta |= node.meta
    node.replace_all_uses_with(result.node)
    return result.node


def _our_convolution(emit: _Writer, conv: Conv, like: Tensor, copies_input: bool) -> Proxy:
    stride, before, _, dilation, groups, modes = conv.geometry
    input: Any = conv.input
    rank, given = len(stride), example(input)
    batched = given.dim() == rank + 2
    if not batched:
        input = emit(torch.unsqueeze, input, 0, like=(given := given.unsqueeze(0)))
    if copies_input:  # Inductor would drop a `clone`, but cannot see that this pad adds nothing.
        input = emit(library.pad, input, [0, 0], [CONSTANT], like=torch.empty_like(given))
    shape: list[Any] = [0, 0]
    for axis, size in enumerate(given.shape[2:], 2):
        shape += [int(size) if is_static(size) else emit(aten.sym_size.int, input, axis, like=size)]
    if conv.transposed:
        op, sizes = library.conv_transpose, output_size(shape, [0, 0, *conv.kernel], conv.geometry)
    else:
        geometry = PaddedGeometry(*conv.geometry, "")
        op, sizes = library.padded_conv, padded_output_size(shape, [0, 0, *conv.kernel], geometry)
    operands: tuple[Any, ...] = conv.weight, conv.bias
    if conv.ours and emit.node.target in (packed.fused_conv, packed.fused_conv.overloadpacket):
        # A packed weight serves any offsets, modes and sizes.
        op, operands = packed.fused_conv, conv.ours[1 : OurCall._fields.index("output_size")]
    arguments = input, *operands, sizes, stride, before, dilation, groups, modes
    if batched:
        return emit(op, *arguments, like=like)
    return emit(torch.squeeze, emit(op, *arguments, like=like.unsqueeze(0)), 0, like=like)


def fused(end: Node, call: OurCall, into: Node | None) -> Node:
    """Makes `call` just before `end`, whose result it has. It is written to `into`, if given."""
    with _writing(end) as emit:
        if isinstance(call.affine, Norm):
            # It is worked out at each call, since the statistics may change between two.
            wide = torch.promote_types(example(end).dtype, torch.float32)
            mean, variance, weight, bias, eps = emit.proxies(call.affine[1:])
            affine = packed.scale_and_shift(mean, variance.to(wide), weight, bias, eps)
            call = call._replace(affine=affine)
        result = emit(packed.fused_conv, *call)
        if into:
            result = emit(aten.copy_.default, into, result)
        else:
            result = emit.laid_out(result, example(end))
    result.node.meta |= end.meta
    return result.node
