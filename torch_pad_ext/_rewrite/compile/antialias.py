"""Makes BigVGAN's anti-aliased activation one call, where no gradient is recorded.

The folds have left it as our two depthwise layers of stride 2 in replicate mode, around a snake:

    y = gain * conv_transpose(input, up)
    output = padded_conv(y + inv_beta * sin(y * alpha) ** 2, down)

The call stands where the second layer stood. csrc/cpu/antialias/antialias.h defines it.
"""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.flop_counter import conv_flop_count, register_flop_formula

from ..._spec.geometry import REPLICATE
from ..._spec.symbolic import always, holds
from . import choice, log, writes
from .calls import OurCall, Unfit, example, read_our_call
from .effects import Effects
from .runs import READS_SHAPE
from .snakes import factors, read_snake

aten = torch.ops.aten
antialiased_snake = torch.ops._torch_pad_ext.antialiased_snake.default


@torch.library.register_fake(antialiased_snake)
def _fake(input: Tensor, *arguments: Any) -> Tensor:
    return input.new_empty(*input.shape[:2], arguments[-1])


@register_flop_formula(antialiased_snake.overloadpacket)
def _flops(input: Any, up: Any, down: Any, *_: Any, out_shape: Any) -> int:
    """Those of the two layers, since the counter leaves out work on single elements."""
    doubling = conv_flop_count(input, up, out_shape, transposed=True)
    return doubling + conv_flop_count(input, down, out_shape, transposed=False)


class _Match(NamedTuple):
    up: OurCall
    down: OurCall
    alpha: Node
    inv_beta: Node
    gain: float
    nodes: list[Node]  # In the graph's order, from the first layer to the second.


def fuse(graph: Graph, effects: Effects) -> None:
    """All is decided on one snapshot. A later match is written first, as it may read an earlier."""
    matches = []
    for node in graph.nodes:
        if match := _match(node, effects):
            try:
                _check(match, effects)
            except Unfit as unfit:
                level = logging.DEBUG if effects.needs_gradient(node) else logging.INFO
                log.not_folded(match.nodes[0], node, unfit, level)
            else:
                matches.append(match)
    for match in reversed(matches):
        log.one_pass(match.nodes[0], match.nodes[-1])
        _write(match)


def _resampler(node: Any, transposed: bool) -> OurCall | None:
    """The call that `node` makes, if that is a bare depthwise layer of the kind above."""
    call = read_our_call(node) if isinstance(node, Node) else None
    if call is None or call.bias or call.transposed != transposed:
        return None
    if [example(call.stride), example(call.dilation), call.modes] != [[2], [1], [REPLICATE]]:
        return None
    channels, weight = example(call.input).shape[1], example(call.weight)
    sizes = example(call.groups), weight.shape[0], weight.shape[0] * weight.shape[1]
    is_depthwise = all(holds(size == channels) for size in sizes)
    has_lists = not isinstance(call.offset, Node) and not isinstance(call.output_size, Node)
    return call if is_depthwise and has_lists else None


def _match(node: Node, effects: Effects) -> _Match | None:
    down = _resampler(node, transposed=False)
    if down is None or (snake := read_snake(down.input)) is None:
        return None
    passed = {node, down.input, *snake.inner}
    layers, gains = factors(snake.input, passed)
    up = _resampler(layers[0], transposed=True) if len(layers) == 1 else None
    if up is None or [*map(type, gains)] not in ([], [int], [float]):
        return None
    nodes = sorted({*passed, *layers}, key=effects.place)
    return _Match(up, down, snake.alpha, snake.inv_beta, float(*gains or [1]), nodes)


def _check(match: _Match, effects: Effects) -> None:
    *inner, end = match.nodes
    operands = [match.up.input, match.up.weight, match.down.weight, match.alpha, match.inv_beta]
    if any(map(effects.needs_gradient, match.nodes)):
        raise Unfit("a gradient is recorded")
    for node in (*operands, *match.nodes):
        tensor = example(node)
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.dtype != torch.float32:
            raise Unfit(f"{node.name} is no dense float32 CPU tensor")
    batch, channels, length = example(match.up.input).shape
    if holds(batch * channels * length * example(match.up.output_size[0]) == 0):
        raise Unfit("it is empty")
    for node in (match.alpha, match.inv_beta):
        shape = example(node).shape
        pairs = zip(reversed(shape), (1, channels, 1), strict=False)
        if len(shape) > 3 or not all(always(size == 1) or holds(size == n) for size, n in pairs):
            raise Unfit(f"{node.name} is not one value for each channel")
    for node in match.nodes:
        effects.check_as_traced(node)
        choice.check_plain(node)
        for operand in operands:
            if operand in node.all_input_nodes:
                effects.check_can_wait(operand, node, end)
    for node in inner:
        if node in operands:
            raise Unfit(f"{node.name} is another operand too")
        for user in node.users:
            if user not in match.nodes and writes.name(user) not in READS_SHAPE:
                raise Unfit(f"{user.name} uses {node.name} too")


def _write(match: _Match) -> None:
    up, down, (*inner, end) = match.up, match.down, match.nodes
    graph = end.graph
    operands = up.input, up.weight, down.weight, match.alpha, match.inv_beta
    sizes = *up.offset, *up.output_size, *down.offset, *down.output_size
    with graph.inserting_before(end):
        result = graph.call_function(antialiased_snake, (*operands, match.gain, *sizes))
    result.meta |= end.meta
    end.replace_all_uses_with(result)
    graph.erase_node(end)
    for node in reversed(inner):
        if node.users:
            # Only its shape is still read, and a view that takes no memory has that too.
            with graph.inserting_before(node):
                column = graph.call_function(aten.slice.Tensor, (up.input, 2, 0, 1))
                view = graph.call_function(aten.expand.default, (column, [-1, -1, *up.output_size]))
            column.meta["example_value"] = example(up.input)[..., :1]
            view.meta |= node.meta
            node.replace_all_uses_with(view)
        graph.erase_node(node)
