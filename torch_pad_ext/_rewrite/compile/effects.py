"""What a Dynamo graph does to memory: which tensors share it, who writes it, and who sees it.

A fold removes a tensor, and a slice or a pad is more than its values. Every question of that kind
is asked here, and no fold reasons about memory itself:

| A fold that                        | asks                 |
|------------------------------------|----------------------|
| reads a tensor later than before   | `check_can_wait`     |
| moves work across other nodes      | `check_same_modes`   |
| makes the backward pass save it    | `why_not_saved`      |
| gives a tensor other strides       | `why_strides_matter` |
| changes memory beside a view       | `check_stays_inside` |

The answers describe the graph as it was traced, and hold while rewrites that respect them go on.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from ..._ops.torch_private import FakeTensor
from ..._spec.symbolic import always, holds
from . import writes
from .calls import Unfit, example, is_size, is_tensor

# Dynamo does not guard on which inputs overlap, so they all count as this one piece of memory.
_CALLERS = "the caller's"
_READS_STRIDES = {"stride", "sym_stride", "is_contiguous", "storage_offset", "sym_storage_offset"}
_READS_STORAGE = "as_strided", "untyped_storage", "data_ptr", "_base", "set_", "resize_"
# Inductor drops these where they change nothing, and the backward pass then saves the operand.
_COPIES = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16"}
_COPIES |= {"cat", "concat", "stack", "repeat", "tile", "pad", "constant_pad_nd", "dropout"}
_COPIES |= {"slice_scatter", "reshape", "flatten"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "multiply", "divide"}
_FILLS = "zeros", "ones", "full"


def _tensors(node: Node) -> list[Tensor]:
    found: list[object] = []
    map_aggregate(example(node), found.append)
    return [each for each in found if isinstance(each, Tensor)]


def _storages(node: Node) -> set[Hashable]:
    strided = [each for each in _tensors(node) if type(each) is FakeTensor]
    return {
        StorageWeakRef(each.untyped_storage()) for each in strided if each.layout == torch.strided
    }


def is_row_major(tensor: Tensor) -> bool:
    return all(holds(outer >= inner) for outer, inner in itertools.pairwise(tensor.stride()))


def _is_neutral(operand: object) -> bool:
    if isinstance(operand, Node):
        return any(each in writes.name(operand) for each in _FILLS)
    return operand in (0, 1)


def _stand_ins(node: Node) -> list[Node]:
    """The operands whose memory may hold the result of `node`, if Inductor drops that node."""
    called = writes.name(node)
    if called in ("copy_", "setitem"):
        return node.all_input_nodes
    if not is_tensor(node):
        return []
    if called in _COPIES or (called in _ARITHMETIC and any(map(_is_neutral, node.args))):
        count, operands = example(node).numel(), filter(is_tensor, node.all_input_nodes)
        return [each for each in operands if not always(example(each).numel() != count)]
    return []


def _changes_mode(node: Node) -> bool:
    """Such as entering `no_grad` or leaving `autocast`: a call that has nothing to compute."""
    operands = [node, *node.all_input_nodes]
    has_result = example(node) is not None and "dual_level" not in writes.name(node)
    return node.op.startswith("call") and not has_result and not any(map(_tensors, operands))


class Effects:
    """A snapshot of one graph. Its methods take nodes that were in the graph at that time."""

    def __init__(self, graph: Graph, differentiated: bool = False) -> None:
        """`differentiated` is for a subgraph, whose example values may not show that it is."""
        self._nodes = list(graph.nodes)
        self._place = {node: place for place, node in enumerate(self._nodes)}
        self._users = {node: list(node.users) for node in self._nodes}
        self._examples = {node: example(node) for node in self._nodes}
        self._modes = [node for node in self._nodes if _changes_mode(node)]
        self._differentiated = differentiated or any("dual" in writes.name(n) for n in self._modes)
        self._may_alias = {node for node in self._nodes if writes.may_return_operand(node)}
        self._memory: dict[Node, set[Hashable]] = {}
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._reshapers: dict[int, Node] = {}
        self._stand_ins: dict[Hashable, set[Hashable]] = defaultdict(set)
        shared: dict[Hashable, set[Hashable]] = defaultdict(set)
        for node in self._nodes:
            self._note_memory(node, shared)
            self._note_writes(node)
        returned = [self._memory[node] for node in self._nodes[-1].all_input_nodes]
        self._reachable = self._once_compiled(set[Hashable]([_CALLERS]).union(*returned))

    def _note_memory(self, node: Node, shared: dict[Hashable, set[Hashable]]) -> None:
        """Notes the memory that `node` may lie in. `shared` has the same for each storage."""
        own = _storages(node)
        inherited: set[Hashable] = set() if node.op.startswith("call") else {_CALLERS}
        # A tensor subclass hides its storage, so it may lie wherever its operands do.
        if writes.is_opaque(node) or (_tensors(node) and not own):
            inherited.update(*[self._memory[each] for each in node.all_input_nodes])
        for storage in own:
            shared[storage] |= inherited | {storage}
        self._memory[node] = inherited.union(*[shared[storage] for storage in own])

    def _note_writes(self, node: Node) -> None:
        targets = writes.written(node)
        for target in targets:
            for memory in self._memory[target]:
                self._writers[memory].append(node)
            if is_tensor(target) and writes.changes_metadata(node):
                self._reshapers[id(example(target))] = node
        for storage in _storages(node).union(*map(_storages, targets)):
            self._stand_ins[storage].update(*[self._memory[each] for each in _stand_ins(node)])

    def _once_compiled(self, memory: set[Hashable]) -> set[Hashable]:
        """`memory`, with all that Inductor may put in its place."""
        found, pending = set(memory), list(memory)
        while pending:
            pending += (new := self._stand_ins[pending.pop()] - found)
            found |= new
        return found

    def _writer(self, value: Node, after: Node, before: Node | None = None) -> Node | None:
        """A node between those two that may write to `value`, or to any alias of it."""
        first, last = self._place[after], self._place[before or self._nodes[-1]]
        found = [node for memory in self._memory[value] for node in self._writers[memory]]
        between = [node for node in found if first < self._place[node] < last]
        return min(between, key=self._place.__getitem__, default=None)

    def __contains__(self, node: Node) -> bool:
        return node in self._place

    def place(self, node: Node) -> int:
        return self._place[node]

    def is_written(self, value: Node) -> bool:
        return any(self._writers[memory] for memory in self._memory[value])

    def changes_mode(self, node: Node) -> bool:
        return node in self._modes

    def needs_gradient(self, node: Node) -> bool:
        return self._differentiated or self._examples[node].requires_grad

    def reshaper(self, value: Node, after: Node) -> Node | None:
        """A later node that changes the sizes, strides or `requires_grad` of `value` in place."""
        found = self._reshapers.get(id(self._examples.get(value)))
        return found if found and self._place[found] > self._place[after] else None

    def check_as_traced(self, node: Node) -> None:
        """Dynamo keeps one example for a tensor, which shows only its last sizes and strides."""
        for value in (node, *node.all_input_nodes):
            if later := self.reshaper(value, after=node):
                raise Unfit(f"{later.name} changes what was traced of {value.name}")

    def check_same_modes(self, first: Node, last: Node) -> None:
        """Work that moves between the two must meet the same grad mode and autocast."""
        for node in self._modes:
            if self._place[first] < self._place[node] < self._place[last]:
                raise Unfit(f"{node.name} changes a mode in between")

    def check_can_wait(self, value: Node, reader: Node, until: Node) -> None:
        """`until` must find in `value` what `reader` found."""
        self.check_same_modes(reader, until)
        if writer := self._writer(value, reader, until):
            raise Unfit(f"{writer.name} runs in between, and may write to {value.name}")

    def why_not_saved(self, value: Node, reader: Node) -> str | None:
        """Why `value` may not last from `reader` to the backward pass, or None if it does."""
        if writer := self._writer(value, reader):
            return f"{writer.name} may write to {value.name} before the backward pass"
        if self._once_compiled(self._memory[value]) & self._reachable:
            return f"the caller may write to {value.name} before the backward pass"
        return None

    def _uses(self, value: Node) -> Iterator[tuple[Node, Node]]:
        """Each view of `value`, itself included, with each user of that view."""
        views, seen = [value], {value}
        for view in views:
            for user in self._users[view]:
                yield view, user
                if user not in seen and self._memory[user] & self._memory[value]:
                    seen.add(user)
                    views.append(user)

    def check_stays_inside(self, view: Node) -> None:
        """Nothing may reach through `view` to the rest of its storage."""
        for _, user in self._uses(view):
            if writes.name(user).startswith(_READS_STORAGE):
                raise Unfit(f"{user.name} reads the storage of {view.name}")

    def why_strides_matter(self, value: Node) -> str | None:
        """Why `value` may not become dense, or None if no result would change.

        `value` must be the only way to its storage. Its axes keep their order in memory, so what
        is a view of it stays one, but what is a copy may become a view.
        """
        for view, user in self._uses(value):
            if user.op == "output":
                return "it leaves the graph, and the caller may depend on its strides"
            if writes.name(user) in _READS_STRIDES or writes.is_opaque(user):
                return f"{user.name} may depend on its strides"
            if self.reshaper(view, after=value) is user:
                return f"{user.name} changes it in place"
            copies = user in self._may_alias and not self._memory[user] & self._memory[view]
            if copies and not (view is value and self._can_hand_over(value, user)):
                return f"{user.name} copies it, and would become an alias"
        return None

    def _can_hand_over(self, value: Node, copy: Node) -> bool:
        """Whether `copy` could as well be the dense `value`: nothing else tells them apart."""
        source, result = self._examples[value], self._examples[copy]
        others = [user for user in self._users[value] if user is not copy and not is_size(user)]
        if others or not is_tensor(copy) or source.requires_grad != result.requires_grad:
            return False
        # Any other alias of a channels-last tensor would have other strides than the copy has.
        return writes.name(copy) == "contiguous" or is_row_major(source)
