"""Tells which calls become our operators. Nothing here changes the graph.

Every convolution that we have a kernel for does, and its operator then asks the selector.
"""

import math
import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._ops import select
from ..._ops.torch_private import FakeTensor
from ..._spec.checks import KERNEL_DTYPES
from ..._spec.layout import memory_format
from ..._spec.symbolic import holds, is_static
from .calls import Conv, Layer, Pad, Pool, Unfit, example, is_ours, is_tensor, read_layer
from .crops import may_crop

# On fewer elements, the fixed cost of calling our operator would eat up most of its gain.
FEWEST_PADDED = 2**14


def check_plain(node: Node, call: object = None) -> None:
    """Raises `Unfit` for a call that must be neither folded nor replaced."""
    for operand in map(example, node.all_input_nodes):
        if isinstance(operand, Tensor) and type(operand) is not FakeTensor:
            raise Unfit("an operand is a tensor subclass, or is inside a torch.func transform")
    if isinstance(call, Pad) and example(node).dtype != example(call.input).dtype:
        raise Unfit("autocast changes its dtype")


def check_layout(node: Node) -> None:
    """Raises `Unfit` unless a replacement can have the strides that were traced for `node`."""
    if not example(node).is_contiguous(memory_format=memory_format(example(node))):
        raise Unfit("its result is neither contiguous nor channels-last")


def _batched(conv: Conv) -> Tensor:
    input: Tensor = example(conv.input)
    return input if input.dim() == len(conv.kernel) + 2 else input.unsqueeze(0)


def _why_no_kernel(conv: Conv) -> str | None:
    input, weight = _batched(conv), example(conv.weight)
    if input.dtype not in KERNEL_DTYPES:
        return f"we have no kernel for {input.dtype}"
    if conv.transposed:
        if select.runs_our_kernels(input, weight, None, conv.geometry):
            return None
    elif input.is_cpu and input.layout == weight.layout == torch.strided:
        return "it is empty" if holds(input.numel() * weight.numel() == 0) else None
    return "cuDNN runs it" if input.is_cuda else f"we have no kernel for {input.device.type}"


def why_stock(node: Node, call: Layer) -> str | None:
    """Why stock's operator should make `node`'s result, or None where ours is faster."""
    if is_ours(node):
        return None
    input = example(call.input)
    if isinstance(call, Pool):
        return "we have no pooling kernel"
    if isinstance(call, Pad):
        if input.is_cpu and _is_readable_crop(call):
            return None
        if not any(call.modes) or not any(call.widths) or not input.is_cpu:
            return "Inductor fuses it with its neighbours"
        if any(map(is_tensor, call.widths)) and not is_lone_pad_by_tensor(node.graph):
            return "a width is a tensor"
        count = math.prod(example(node).shape)
        return "it is too small" if is_static(count) and count < FEWEST_PADDED else None
    return _why_no_kernel(call)


def _is_readable_crop(pad: Pad) -> bool:
    """AOTInductor has no guard against the fault that crops.py describes."""
    if isinstance(pad.value, Node) or any(map(is_tensor, pad.widths)):
        return False
    return may_crop([example(width) for width in pad.widths])


def saves_input(call: Layer, ours: bool) -> bool:
    """Whether the backward pass of `call`, if it has one, keeps the input."""
    if isinstance(call, Conv) and ours:
        return bool(example(call.weight).requires_grad)
    return not isinstance(call, Pad)


def is_lone_pad_by_tensor(graph: Graph) -> bool:
    """Whether `graph` only indexes tensors and makes one pad, with a tensor among its widths.

    Inductor refuses such a pad by default, and would have nothing to fuse it with.
    """
    calls = [node for node in graph.nodes if node.op.startswith("call") and is_tensor(node)]
    work = [node for node in calls if node.target is not operator.getitem]
    pad = read_layer(work[0]) if len(work) == 1 and not is_ours(work[0]) else None
    return isinstance(pad, Pad) and any(map(is_tensor, pad.widths))


def check_stock_can(call: Layer, source: Node) -> None:
    """Raises `Unfit` if no one stock operator makes `call`, which took in the pad `source`."""
    if isinstance(call, Pad) and (any(call.modes) or is_ours(source)):
        raise Unfit("the merged pad would not be ours")
    if isinstance(call, Conv):
        _, before, after, _, _, modes = call.geometry
        if call.transposed or before != after or any(modes):
            raise Unfit("stock's convolution pads with zeros, and both ends alike")
