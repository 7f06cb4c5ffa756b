"""Makes each run of layers one call of `run_program`, where no gradient is recorded.

A run is a stretch of the graph. Other nodes may stand within it, as long as they read none of its
tensors, write nothing in place and change no mode. They stay where they are, and the call stands
where the run's last node stood. So it finds every operand as its reader did, and whatever uses one
of its tensors comes after it.
"""

import logging
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._ops import packed, programs
from ..._ops.programs import Op
from ..._spec.neighbours import Epilogue
from ..._spec.symbolic import holds
from . import choice, fusion, log, lowering, writes
from .calls import Conv, Pad, Unfit, example, is_layer, is_tensor, read_layer, read_our_call
from .effects import Effects
from .operations import read_operation
from .run import Memory, Run
from .snakes import Snake, read_snake

READS_SHAPE = "size", "sym_size", "shape", "numel", "sym_numel"
# The key of `Node.meta` that marks a weight which is to be kept packed.
PACKED = "torch_pad_ext_packed"
# A run may start so many nodes ahead of a layer, as with a norm and an activation.
_LONGEST_PROLOGUE = 3
_NUMBERS = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size


def gather(graph: Graph, differentiated: bool) -> None:
    """All is decided on one snapshot. A later run is written first, as it may read an earlier."""
    frozen = [call for node in graph.nodes if (call := read_our_call(node)) and _is_frozen(node)]
    snakes = _gather_snakes(graph, Effects(graph, differentiated))
    runs = _Cutter(Effects(graph, differentiated), snakes).cut(graph)
    for call in frozen:
        call.weight.meta[PACKED] = True
    for run in reversed(runs):
        _write(run, is_frozen=bool(frozen))


def _is_frozen(node: Node) -> bool:
    return node.target in (packed.fused_conv, packed.fused_conv.overloadpacket)


def _gather_snakes(graph: Graph, effects: Effects) -> dict[Node, Snake]:
    """Moves the nodes of each snake up to its sum, so that a run takes all of them or none."""
    snakes = {}
    for node in list(graph.nodes):
        if not (snake := read_snake(node)) or effects.needs_gradient(node):
            continue
        inner = sorted(snake.inner, key=effects.place)
        if any(user is not node and user not in inner for each in inner for user in each.users):
            continue
        try:
            for each in inner:
                effects.check_as_traced(each)
                for operand in each.all_input_nodes:
                    effects.check_can_wait(operand, each, node)
        except Unfit:
            continue
        for each in inner:
            node.prepend(each)
        snakes[node] = snake
    return snakes


def _leads_to_a_layer(node: Node, steps: int = _LONGEST_PROLOGUE) -> bool:
    for user in node.users:
        call = read_our_call(user)
        if call.input is node if call else steps > 1 and _leads_to_a_layer(user, steps - 1):
            return True
    return False


def is_size_query(node: Node) -> bool:
    tensors = list(filter(is_tensor, node.all_input_nodes))
    return isinstance(example(node), _NUMBERS) and (not tensors or writes.name(node) in READS_SHAPE)


class _Cutter:
    def __init__(self, effects: Effects, snakes: dict[Node, Snake]) -> None:
        self.effects, self.snakes, self.runs = effects, snakes, [Run()]

    def cut(self, graph: Graph) -> list[Run]:
        inner = {node for snake in self.snakes.values() for node in snake.inner}
        for node in graph.nodes:
            if node in inner or not node.op.startswith("call"):
                continue
            run, group = self.runs[-1], [node, *getattr(self.snakes.get(node), "inner", ())]
            reads = any(each in run.nodes for part in group for each in part.all_input_nodes)
            if reads and is_size_query(node):
                run.nodes[node] = None
            elif self._takes(node, reads):
                continue
            elif reads or writes.written(node) or self.effects.changes_mode(node):
                self.runs.append(Run())
                if reads:
                    self._takes(node, reads=False)
        return [run for run in self.runs if any(step.op is Op.CONV for step in run.steps)]

    def _takes(self, node: Node, reads: bool) -> bool:
        run = self.runs[-1]
        if not is_tensor(node) or not (reads or read_our_call(node) or _leads_to_a_layer(node)):
            return False
        if self.effects.needs_gradient(node):
            return False
        try:
            call = self._read(node)
            if call is None:
                return False
            self.effects.check_as_traced(node)
            choice.check_plain(node)
            run.add(node, call)
        except Unfit as unfit:
            log.not_in_run(node, unfit, logging.INFO if reads else logging.DEBUG)
            return False
        return True

    def _read(self, node: Node) -> Any:
        if not is_layer(node):
            return self.snakes.get(node) or read_operation(node)
        layer = read_layer(node)
        if isinstance(layer, Pad):
            return layer if all(width == 0 for width in layer.widths) else None
        return None if isinstance(layer, Conv) and not layer.ours else layer


def _needed(run: Run) -> list[Node]:
    """The nodes whose results outlast the run, in its order."""
    roots, needed = {view.memory.root for view in run.views.values()}, set()
    for node in reversed(run.nodes):
        if node in needed or any(user not in run.nodes for user in node.users):
            needed.add(node)
            if node in run.aliases:
                needed.add(run.aliases[node])
            elif node not in roots:  # A view or a size is made again, from what it was made of.
                needed.update(node.all_input_nodes)
    return [node for node in run.nodes if node in needed]


def _has_layouts(run: Run, memory: Memory) -> bool:
    """Whether it has both channels and positions, so that the two layouts differ."""
    axes = run.views[memory.root].axes
    return 1 in axes and any(own is not None and own > 1 for own in axes)


def _is_channels_last(run: Run, memory: Memory) -> bool:
    """Whether it was traced so."""
    axes, like = run.views[memory.root].axes, example(memory.root)
    return _has_layouts(run, memory) and holds(like.stride(axes.index(1)) == 1)


def _write(run: Run, is_frozen: bool) -> None:
    needed = _needed(run)
    kept = [run.views[node].memory for node in needed if node in run.views]
    memories = {memory.value: memory for memory in kept}
    for step in memories:
        step.is_output = True
    steps = fusion.fuse_epilogues(fusion.without_copies([*run.steps]), run.steps, run.gates)
    layers = [step for step in steps if step.op is Op.CONV]
    if not layers or (len(steps) == 1 and steps[0].epilogue == Epilogue() and not is_frozen):
        return
    first = run.views[run.steps[layers[0]]].memory
    is_last = fusion.prefers_channels_last(steps) or _is_channels_last(run, first)
    steps = fusion.fuse_prologues(steps, run.steps, is_last)
    fusion.lay_out(steps, is_last, {s: _is_channels_last(run, m) for s, m in memories.items()})
    for layer in layers:
        if is_frozen and not example(layer.weight).requires_grad:
            layer.weight.meta[PACKED] = True
    *_, end = run.nodes
    log.one_call(run.steps[steps[0]], end, len(steps))
    for step, memory in [*memories.items()]:
        if _has_layouts(run, memory) and step.is_channels_last != _is_channels_last(run, memory):
            steps.insert(steps.index(step) + 1, copy := fusion.relaid(step))
            memories[copy] = memory

    with lowering.writing(end.next, on_behalf_of=end) as emit:
        results = emit(programs.run_program, *programs.encode(steps))
        made = {}
        for place, step in enumerate(step for step in steps if step.is_output):
            root = memories[step].root
            output = emit(operator.getitem, results, place)
            view = run.views[root]
            made[root] = emit.as_traced(
                output, view.axes, view.is_plain(), len(view.memory.shape), root
            )
        for node in needed:
            if node in run.aliases:
                made[node] = made[run.aliases[node]]
            elif node not in made:
                made[node] = node.graph.node_copy(node, lambda each: made.get(each, each))
    for node in needed:
        node.replace_all_uses_with(made[node], lambda user: user not in run.nodes)
    for node in reversed(run.nodes):
        node.graph.erase_node(node)
