"""Takes activations, norms and residual sums into our convolutions, where no gradient is recorded.

One call of `fused_conv` computes, with any of the parts left out,

    activation(norm(layer(activation(input))) + residual)

It stands where the last of its parts stood, since the residual may not exist before. All is decided
on one snapshot of the graph, which is changed only at the end.
"""

import logging
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._spec.layout import is_channels_last
from ..._spec.symbolic import holds
from . import choice, log, lowering, writes
from .calls import OurCall, Unfit, example, is_tensor, read_our_call
from .effects import Effects
from .steps import Activation, Norm, Pointwise, Same, Sum, read_pointwise

READS_SHAPE = "size", "sym_size", "shape", "numel", "sym_numel"


class _Differentiated(Unfit):
    """It stops every fusion in a training graph, so it is logged at a lower level."""


class _Chain(NamedTuple):
    """A layer, and the nodes after it whose work `call` does too."""

    call: OurCall
    nodes: list[Node]
    results: list[Node]  # Those that stand for the last one's tensor, which was written in place.
    reads: list[tuple[Node, Node]]  # Each operand of `call`, with the node that used to read it.
    into: Node | None = None  # The residual, if the sum is written to that.


# For a node that was not fused, the layer that it stood beside, and the reason.
_Refusals = dict[Node, tuple[Node, Unfit]]


def fuse(graph: Graph, effects: Effects) -> None:
    chains: dict[Node, _Chain] = {}
    taken: set[Node] = set()
    refusals: _Refusals = {}
    # From the end, so that the later of two layers takes their sum, and has less far to move.
    for node in reversed(graph.nodes):
        if call := read_our_call(node):
            chains[node] = _longest_chain(node, call, taken, effects, refusals)
            taken.update(chains[node].nodes)
    changed = {node for node, chain in chains.items() if len(chain.nodes) > 1}
    # An activation between two layers has gone to the first, which meets each element only once.
    dropped = []
    for node in graph.nodes:
        if node in taken:
            continue
        if readers := _activating_readers(node, chains, effects, refusals):
            chains |= readers
            changed.update(readers)
            dropped.append(node)
        elif node in refusals:
            layer, unfit = refusals[node]
            level = logging.DEBUG if isinstance(unfit, _Differentiated) else logging.INFO
            log.not_folded(node, layer, unfit, level)
    # A chain is written before those whose results it reads, which then find it among their users.
    for node in sorted(changed, key=lambda each: -effects.place(chains[each].nodes[-1])):
        _write(chains[node])
    for node in dropped:
        node.replace_all_uses_with(
            next(filter(is_tensor, node.all_input_nodes))
        )  # Only its shape is still read.
        graph.erase_node(node)


def _write(chain: _Chain) -> None:
    result = lowering.fused(chain.nodes[-1], chain.call, chain.into)
    for node in chain.results:
        node.replace_all_uses_with(result, lambda user: user not in chain.nodes)
    for node in reversed(chain.nodes):
        node.graph.erase_node(node)


def _check_part(node: Node, layer: Node, operands: list[Node], effects: Effects) -> None:
    """`fused_conv` has no derivative and no autocast, and takes CPU tensors of one dtype."""
    if effects.needs_gradient(node):
        raise _Differentiated("a gradient is recorded")
    effects.check_as_traced(node)
    choice.check_plain(node)
    for each in (node, *operands):
        tensor = example(each)
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise Unfit(f"{each.name} is no dense CPU tensor")
        if tensor.dtype != example(layer).dtype:
            raise Unfit(f"{each.name} has another dtype than the layer's result")


def _check_layer(layer: Node, call: OurCall, effects: Effects) -> None:
    operands = [call.input, call.weight, *([call.bias] if call.bias else [])]
    _check_part(layer, layer, operands, effects)


def _longest_chain(
    layer: Node, call: OurCall, taken: set[Node], effects: Effects, refusals: _Refusals
) -> _Chain:
    reads = [(operand, layer) for operand in (call.input, *call.other_operands())]
    best = chain = _Chain(call, [layer], [layer], reads)
    while not chain.into and (users := effects.users_after(chain.results, chain.nodes[-1])):
        node, step = users[0], read_pointwise(users[0])
        if step is None or node in taken:
            break
        try:
            chain = _extended(chain, users, step, effects)
            if not isinstance(step, Same):
                _check_layer(layer, call, effects)
                choice.check_layout(node)
                for operand, reader in chain.reads:
                    effects.check_can_wait(operand, reader, node)
                log.folded(node, layer)
                best = chain
        except Unfit as unfit:
            if not isinstance(step, Same):
                refusals[node] = layer, unfit
            break
    return best


def _extended(chain: _Chain, users: list[Node], step: Pointwise, effects: Effects) -> _Chain:
    """`chain` with `step`, which is the first of the `users` of its result."""
    node, layer, call = users[0], chain.nodes[0], chain.call
    if isinstance(step, Sum) and step.input not in chain.results:
        step = Sum(step.other, step.input)
    operands = [each for each in step[1:] if isinstance(each, Node)]
    if step.input not in chain.results or any(each in chain.results for each in operands):
        raise Unfit("it takes the layer's result as another operand")
    if not isinstance(step, Same):
        _check_part(node, layer, operands if isinstance(step, Sum) else [], effects)
        call = _with_step(call, step)
    elif example(node).dtype != example(layer).dtype or effects.needs_gradient(node):
        raise Unfit("it is more than a copy")
    written = writes.written(node)
    in_place = step.input in written
    if len(users) > 1 and not in_place:
        raise Unfit(f"{users[1].name} uses the layer's result too")
    return _Chain(
        call,
        [*chain.nodes, node],
        [*chain.results, node] if in_place else [node],
        [*chain.reads, *[(operand, node) for operand in operands]],
        step.other if isinstance(step, Sum) and step.other in written else None,
    )


def _with_step(call: OurCall, step: Activation | Norm | Sum) -> OurCall:
    if call.output_slope != 1:
        raise Unfit("it follows the layer's activation")
    if isinstance(step, Activation):
        return call._replace(output_slope=step.slope)
    if call.residual:
        raise Unfit("it follows the layer's residual sum")
    value = example(step.input)
    if isinstance(step, Sum):
        other = example(step.other)
        sizes = zip(value.shape, other.shape, strict=False)
        if value.dim() != other.dim() or not all(holds(ours == theirs) for ours, theirs in sizes):
            raise Unfit("it broadcasts")
        if is_channels_last(value) != is_channels_last(other):
            raise Unfit(f"{step.other.name} has another layout")
        return call._replace(residual=step.other)
    if call.affine:
        raise Unfit("it follows the layer's norm")
    tensors = [example(each) for each in step[1:5] if each]
    dtypes = {each.dtype for each in tensors}
    if dtypes not in ({value.dtype}, {torch.promote_types(value.dtype, torch.float32)}) or not all(
        each.is_cpu and each.shape == value.shape[1:2] for each in tensors
    ):
        raise Unfit("its statistics do not match its input")
    return call._replace(affine=step)


def _activating_readers(
    node: Node, chains: dict[Node, _Chain], effects: Effects, refusals: _Refusals
) -> dict[Node, _Chain]:
    """If `node` is an activation that only layers read, their chains with it taken in."""
    # Reading a node may tie the graph to its slope, so those far from any layer are not read.
    near = any(user in chains for each in (node, *node.all_input_nodes) for user in each.users)
    if not near or not isinstance(step := read_pointwise(node), Activation):
        return {}
    in_place = bool(writes.written(node))
    results = [node, step.input] if in_place else [node]
    users = effects.users_after(results, node)
    users = [each for each in users if writes.name(each) not in READS_SHAPE]
    layers = [each for each in users if each in chains]
    if not layers:
        return {}
    try:
        if others := [each for each in users if each not in chains]:
            raise Unfit(f"{others[0].name} uses it too")
        for layer in layers:
            _check_layer(layer, chains[layer].call, effects)
            _check_part(node, layer, [step.input], effects)
            _check_reads_activated(chains[layer].call, results)
            effects.check_can_wait(step.input, node, chains[layer].nodes[-1])
        if in_place:
            effects.check_unseen(step.input, node)
    except Unfit as unfit:
        refusals[node] = layers[0], unfit
        return {}
    readers = {}
    for layer in layers:
        log.folded(node, layer)
        call = chains[layer].call._replace(input=step.input, input_slope=step.slope)
        readers[layer] = chains[layer]._replace(call=call)
    return readers


def _check_reads_activated(call: OurCall, results: list[Node]) -> None:
    if any(each in results for each in call.other_operands()):
        raise Unfit("it is another operand too")
    if call.input_slope != 1:
        raise Unfit("the layer has an activation before it already")
    input, weight = example(call.input), example(call.weight)
    if is_channels_last(input) and weight.shape[1] == 1 and example(call.groups) > 1:
        raise Unfit("the channels-last depthwise kernel reads its input in place")
