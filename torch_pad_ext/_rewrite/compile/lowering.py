"""Writes the nodes that make a call, with our operator or with stock's."""

from typing import Any

import torch
from torch.fx import Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ..._functional.arguments import as_fill
from ..._ops import library
from ..._spec.geometry import CONSTANT, output_size
from ..._spec.layout import memory_format
from ..._spec.symbolic import is_static
from .calls import Conv, Layer, Pad, Pool, example, is_tensor

aten = torch.ops.aten


def replace(node: Node, call: Layer, ours: bool, copies_input: bool = False) -> Node:
    """Puts `call` in the place of `node`, which is left with no users, and returns its result."""
    tracer = GraphAppendingTracer(node.graph)

    def emit(function: Any, *arguments: Any, **keywords: Any) -> Proxy:
        proxies = map_arg((arguments, keywords), tracer.proxy)  # type: ignore[arg-type]
        return tracer.create_proxy("call_function", function, *proxies)

    with node.graph.inserting_before(node):
        if isinstance(call, Pool):
            lists = call.kernel, call.stride, call.padding
            result = emit(call.function, call.input, *lists, **call.options)
        elif isinstance(call, Pad) and ours:
            widths = [emit(int, each) if is_tensor(each) else each for each in call.widths]
            result = emit(library.pad, call.input, widths, call.modes, *as_fill(call.value))
        elif isinstance(call, Pad):
            result = emit(torch.constant_pad_nd, call.input, call.widths, call.value)
        elif ours:
            result = _our_convolution(emit, call, example(node).dtype, copies_input)
        else:
            stride, padding, _, dilation, groups, _ = call.geometry
            arguments = call.input, call.weight, call.bias, stride, padding, dilation, groups
            result = emit(getattr(torch, f"conv{len(stride)}d"), *arguments)
        # The code that follows was traced for stock's layout, and may call `view`.
        layout = memory_format(example(node))
        result = emit(aten.contiguous.default, result, memory_format=layout)
        if example(node).dim() in (4, 5):
            # With one channel a tensor is dense in both layouts, yet its strides steer later calls.
            result = emit(aten.to.dtype, result, example(node).dtype, memory_format=layout)
    result.node.meta = dict(node.meta)
    node.replace_all_uses_with(result.node)
    return result.node


def _our_convolution(emit: Any, conv: Conv, dtype: torch.dtype, copies_input: bool) -> Proxy:
    stride, before, after, dilation, groups, modes = conv.geometry
    rank, shape = len(stride), example(conv.input).shape
    batched = len(shape) == rank + 2
    input = conv.input if batched else emit(torch.unsqueeze, conv.input, 0)
    if copies_input:  # Inductor would drop a `clone`, but cannot see that this pad adds nothing.
        input = emit(library.pad, input, [0, 0], [CONSTANT])
    sizes = [
        int(shape[axis]) if is_static(shape[axis]) else emit(aten.sym_size.int, input, axis)
        for axis in range(-rank, 0)
    ]
    attributes = stride, before, dilation, groups, modes
    if conv.transposed:
        sizes = output_size([0, 0, *sizes], [0, 0, *conv.kernel], conv.geometry)
        result = emit(library.conv_transpose, input, conv.weight, conv.bias, sizes, *attributes)
    else:
        for a, taps in enumerate(conv.kernel):
            slack = before[a] + after[a] - (taps - 1) * dilation[a] - 1
            sizes[a] = (sizes[a] + slack) // stride[a] + 1
        result = emit(library.conv, input, conv.weight, sizes, *attributes)
        if conv.bias is not None:
            bias = emit(aten.to.dtype, conv.bias, dtype)
            result = result + emit(torch.reshape, bias, [-1] + [1] * rank)
    return result if batched else emit(torch.squeeze, result, 0)
