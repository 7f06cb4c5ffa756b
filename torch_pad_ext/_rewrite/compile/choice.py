"""Chooses between our operators and stock's for a call. Nothing here changes the graph."""

import math
import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._ops import select
from ..._ops.internals import FakeTensor, without_modes
from ..._spec.checks import KERNEL_DTYPES
from ..._spec.geometry import PaddedGeometry
from ..._spec.layout import memory_format
from ..._spec.symbolic import holds, is_static
from .calls import Conv, Layer, Pad, Pool, Unfit, example, is_ours, is_tensor, read_layer
from .crops import may_crop

# On fewer elements, the fixed cost of calling our operator would eat up most of its gain.
FEWEST_PADDED = 2**14
# Reading or writing one element of a large tensor takes about as long as so many multiplies.
MULTIPLIES_PER_ELEMENT = 32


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


def is_aten_faster(conv: Conv, dtype: torch.dtype) -> bool:
    """Whether our operator would hand this plain convolution of CPU tensors to ATen.

    The answer is False where sizes vary, and the operator then decides at each call.
    """
    input, weight = _batched(conv), example(conv.weight)
    layouts = [(each.shape, each.stride()) for each in (input, weight)]
    if not all(is_static(number) for layout in layouts for part in layout for number in part):
        return False
    with without_modes():
        # The operator reads only their layouts, so their pages are never touched.
        input, weight = (
            torch.empty_strided([*map(int, sizes)], [*map(int, steps)], dtype=dtype, device="cpu")
            for sizes, steps in layouts
        )
        geometry = PaddedGeometry(*conv.geometry, "")
        return select.choice(input, weight, None, geometry).name == "aten"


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


def slower_layers(layers: dict[Node, Layer]) -> dict[Node, str]:
    """Those plain convolutions among one graph's `layers` that are faster left, and why.

    Inductor runs each 2-D convolution that it gets in channels-last, and ours keep the traced
    layout. A mixture would copy tensors back and forth, so those layers are decided together.
    """
    slower, planar = {}, set()
    theirs = ours = 0
    for node, call in layers.items():
        if not isinstance(call, Conv) or call.transposed or _why_no_kernel(call):
            continue
        if not call.ours and is_aten_faster(call, example(node).dtype):
            slower[node] = "ATen is faster"
        if len(call.kernel) == 2:
            planar.add(node)
            weight = example(call.weight)
            # The chooser compares with eager's layout, and channels-last speeds these up most.
            depthwise = holds(weight.shape[1] == 1) and holds(
                weight.shape[0] == call.geometry.groups
            )
            if node in slower or (depthwise and call.geometry.groups > 1 and not call.ours):
                theirs += _work(node, call)
            else:
                ours += _work(node, call)
    if theirs > ours:
        return dict.fromkeys(planar, "its graph is faster in Inductor's channels-last") | slower
    return {node: reason for node, reason in slower.items() if node not in planar}


def _work(node: Node, conv: Conv) -> int:
    """A rough time, in multiplies. Axes whose sizes vary count as 1."""
    inputs, outputs, taps = (
        math.prod(int(size) for size in shape if is_static(size))
        for shape in (
            example(conv.input).shape,
            example(node).shape,
            example(conv.weight).shape[1:],
        )
    )
    return outputs * taps + MULTIPLIES_PER_ELEMENT * (inputs + outputs)


def why_stock(node: Node, call: Layer, slower: dict[Node, str]) -> str | None:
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
        if any(_is_stock_conv2d(user) for user in node.users):
            return "Inductor fuses it with the change to channels-last for the convolution after it"
        count = math.prod(example(node).shape)
        return "it is too small" if is_static(count) and count < FEWEST_PADDED else None
    return _why_no_kernel(call) or slower.get(node)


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


def _is_stock_conv2d(node: Node) -> bool:
    call = None if is_ours(node) else read_layer(node)
    return isinstance(call, Conv) and len(call.kernel) == 2


def check_stock_can(call: Layer, source: Node) -> None:
    """Raises `Unfit` if no one stock operator makes `call`, which took in the pad `source`."""
    if isinstance(call, Pad) and (any(call.modes) or is_ours(source)):
        raise Unfit("the merged pad would not be ours")
    if isinstance(call, Conv):
        _, before, after, _, _, modes = call.geometry
        if call.transposed or before != after or any(modes):
            raise Unfit("stock's convolution pads with zeros, and both ends alike")
