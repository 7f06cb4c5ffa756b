"""Writes the nodes that make a call, with our operator or with stock's."""

import operator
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
from ..._spec.layout import is_channels_last, memory_format
from ..._spec.symbolic import is_static
from .calls import Conv, Layer, Pad, Pool, example, is_ours, is_tensor
from .effects import is_row_major
from .log import TRACED_NAME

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

    def as_traced(
        self, value: Proxy, axes: list[Any], is_plain: bool, rank: int, node: Node
    ) -> Node:
        """A program's `value` in the layout of `node`, which has these `axes` of it."""
        like = example(node)
        if len(axes) < rank and all(own in (None, axis) for axis, own in enumerate(axes)):
            value = self(torch.squeeze, value, [*range(len(axes), rank)])
        elif not is_plain:
            present = [own for own in axes if own is not None]
            absent = [own for own in range(rank) if own not in present]
            index = [None if own is None else slice(None) for own in axes] + [0] * len(absent)
            value = self(
                operator.getitem, self(torch.permute, value, present + absent), tuple(index)
            )
        if like.is_contiguous() or is_row_major(like) or is_channels_last(like):
            value = self.laid_out(value, like)
        else:
            order = like.dim_order()
            value = self(aten.contiguous.default, self(torch.permute, value, order))
            value = self(torch.permute, value, [order.index(axis) for axis in range(len(order))])
        value.node.meta |= node.meta
        return value.node


@contextmanager
def writing(before: Node, on_behalf_of: Node | None = None) -> Iterator[_Writer]:
    with before.graph.inserting_before(before):
        yield _Writer(on_behalf_of or before)


def replace(node: Node, call: Layer, ours: bool, copies_input: bool = False) -> Node:
    """Puts `call` in the place of `node`, which is left with no users, and returns its result."""
    like = example(node)
    with writing(node) as emit:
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


def note_crop(last: Node, cropped: Tensor) -> None:
    """Corrects the examples from a layer that took in a slice to `last`, which stands for that.

    They keep their storage and their strides, so that views which were traced still fit them.
    """
    last.meta["example_value"], node = cropped, last
    while not is_ours(node):
        node = max(filter(is_tensor, node.all_input_nodes), key=lambda each: example(each).dim())
        whole = example(node)
        shape = [*whole.shape[:1], *cropped.shape][-whole.dim() :]
        part = whole.detach().as_strided(shape, whole.stride())
        node.meta["example_value"] = part.requires_grad_(whole.requires_grad)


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
    if emit.node.target in (packed.fused_conv, packed.fused_conv.overloadpacket):
        op, operands = packed.fused_conv, (*operands, conv.transposed)
    arguments = input, *operands, sizes, stride, before, dilation, groups, modes
    if batched:
        return emit(op, *arguments, like=like)
    return emit(torch.squeeze, emit(op, *arguments, like=like.unsqueeze(0)), 0, like=like)
