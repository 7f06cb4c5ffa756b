"""Chooses between our operators and stock's for a call. Nothing here changes the graph."""

import math
import operator

from torch import Tensor
from torch.fx import Graph, Node

from ..._ops import route
from ..._ops.internals import FakeTensor
from ..._spec.checks import KERNEL_DTYPES
from ..._spec.layout import is_channels_last, memory_format
from ..._spec.symbolic import is_static
from .calls import Conv, Layer, Pad, Pool, Unfit, example, is_tensor, read_layer
from .crops import may_crop

# On fewer elements, the fixed cost of calling our operator would eat up most of its gain.
FEWEST_PADDED = 2**14
# With more filters for each channel, stock's matrix product overtakes our `conv`.
MOST_FILTERS = 8


def check_plain(node: Node, call: Layer) -> None:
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


def why_stock(node: Node, call: Layer) -> str | None:
    """Why stock's operator should make `node`'s result, or None where ours is faster."""
    input = example(call.input)
    if isinstance(call, Pool):
        return "we have no pooling kernel"
    if isinstance(call, Pad):
        if input.is_cpu and _is_readable_crop(call):
            return None
        if not any(call.modes) or not input.is_cpu:
            return "Inductor fuses it with its neighbours"
        if any(map(is_tensor, call.widths)) and not is_lone_pad_by_tensor(node.graph):
            return "a width is a tensor"
        if any(_is_stock_conv2d(user) for user in node.users):
            return "Inductor fuses it with the change to channels-last for the convolution after it"
        count = math.prod(example(node).shape)
        return "it is too small" if is_static(count) and count < FEWEST_PADDED else None
    weight = example(call.weight)
    if input.dtype not in KERNEL_DTYPES:
        return f"we have no kernel for {input.dtype}"
    if call.transposed:
        batched = input if input.dim() == weight.dim() else input.unsqueeze(0)
        if route.runs_our_kernels(batched, weight, None, call.geometry):
            return None
        return "cuDNN runs it" if input.is_cuda else f"we have no kernel for {input.device.type}"
    if not input.is_cpu or weight.shape[1] != 1 or max(call.geometry.stride) == 1:
        return "only strided depthwise convolutions on CPU are ours"
    filters = weight.shape[0] // call.geometry.groups
    if filters > MOST_FILTERS:
        return "it has too many filters for each channel"
    if len(call.kernel) > 1 and (filters == 1 or is_channels_last(input)):
        return "oneDNN's channels-last kernel is faster"
    return None


def _is_readable_crop(pad: Pad) -> bool:
    """Inductor can miscompile a crop of any size: see crops.py, which catches the other ones."""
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
    pad = read_layer(work[0]) if len(work) == 1 else None
    return isinstance(pad, Pad) and any(map(is_tensor, pad.widths))


def _is_stock_conv2d(node: Node) -> bool:
    call = read_layer(node)
    return isinstance(call, Conv) and len(call.kernel) == 2


def check_stock_can(call: Layer) -> None:
    """Raises `Unfit` for a folded call that no one stock operator makes."""
    if isinstance(call, Pad) and any(call.modes):
        raise Unfit("the merged pad would not be ours")
    if isinstance(call, Conv) and (call.transposed or call.geometry.before != call.geometry.after):
        raise Unfit("stock's convolution pads both ends alike")
