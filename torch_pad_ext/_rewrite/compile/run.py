"""Turns the nodes of one run, in their order, into the steps of a program.

A program's tensors all have the axes (batch, channels, *positions) and are written once. A graph's
may be permuted views, and are written in place. So each node of the run is a `View` of a `Memory`,
whose value a write replaces.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from ..._ops.programs import Op, Step
from ..._spec import neighbours
from ..._spec.checks import KERNEL_DTYPES
from ..._spec.geometry import CONSTANT, Geometry
from ..._spec.neighbours import Activation, Epilogue, Kind, Norm
from ..._spec.symbolic import always, holds
from . import writes
from .calls import Conv, Pad, Pool, Unfit, example
from .operations import Activate, Add, Idle, Join, Linear, Mean, Multiply, Normalize, Same
from .snakes import Snake


@dataclass(eq=False)
class Memory:
    root: Node  # The node that made it.
    value: Any  # A step, or the root itself for a tensor from outside the run.
    shape: list[Any]


class View(NamedTuple):
    """For each axis of a node, the value's axis. It is None where that would have size 1."""

    memory: Memory
    axes: list[int | None]

    def has(self, axis: int, own: int) -> bool:
        """Whether the node's `axis` is the value's axis `own`."""
        if not -len(self.axes) <= axis < len(self.axes):
            return False
        return self.axes[axis] == (None if _is_one(self.memory.shape[own]) else own)

    def is_plain(self) -> bool:
        rank = len(self.axes)
        return rank == len(self.memory.shape) and all(self.has(axis, axis) for axis in range(rank))


def _is_one(size: Any) -> bool:
    return always(size == 1)


def _are_equal(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(
        holds(a == b) for a, b in zip(first, second, strict=True)
    )


def _view_of(memory: Memory, axes: Any) -> View:
    return View(
        memory, [None if own is None or _is_one(memory.shape[own]) else own for own in axes]
    )


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unfit(reason)


class Run:
    """`add` takes a node in, or raises `Unfit` and changes nothing."""

    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}  # With the sizes that are read from its tensors.
        self.views: dict[Node, View] = {}
        self.steps: dict[Step, Node] = {}
        # Their scales may differ from sample to sample, which only a step of its own allows.
        self.gates: set[Step] = set()
        # The nodes that return an operand, with that operand.
        self.aliases: dict[Node, Node] = {}

    def add(self, node: Node, call: Any) -> None:
        result = example(node)
        _require(result.is_cpu and result.layout == torch.strided, "it is no dense CPU tensor")
        _require(result.dtype in KERNEL_DTYPES, f"we have no kernel for {result.dtype}")
        _require(all(holds(size > 0) for size in result.shape), "it may be empty")
        self._check_dtype(node, call.input)
        _READERS[type(call)](self, node, call)
        self.nodes[node] = None

    def _check_dtype(self, node: Node, *operands: Node | None) -> None:
        for each in filter(None, operands):
            given = example(each)
            _require(given.is_cpu and given.layout == torch.strided, f"{each.name} is not dense")
            _require(given.dtype == example(node).dtype, f"{each.name} has another dtype")
            _require(all(holds(size > 0) for size in given.shape), f"{each.name} may be empty")

    def _check_given(self, *operands: Node | None) -> None:
        _require(not any(each in self.nodes for each in operands), "the run computes its weights")

    def _view(self, node: Node, may_expand: bool = False) -> View:
        shape = example(node).shape
        if node not in self.views:
            _require(len(shape) > 2, f"{node.name} has no positions")
            return _view_of(Memory(node, node, list(shape)), range(len(shape)))
        view = self.views[node]
        is_whole = all(
            own or own == 0 or _is_one(n) for own, n in zip(view.axes, shape, strict=True)
        )
        _require(may_expand or is_whole, f"{node.name} is expanded")
        return view

    def _plain(self, node: Node) -> View:
        view = self._view(node)
        _require(view.is_plain(), f"{node.name} has its axes in another order")
        return view

    def _put(self, node: Node, step: Step, shape: Any, axes: Any) -> None:
        self.steps[step] = node
        self.views[node] = _view_of(Memory(node, step, list(shape)), axes)

    def _put_plain(self, node: Node, step: Step) -> None:
        self._put(node, step, example(node).shape, range(example(node).dim()))

    def _map(self, node: Node, view: View, epilogue: Epilogue) -> None:
        """A step on each element, which may work in place."""
        step, written = Step(Op.MAP, view.memory.value, epilogue), writes.written(node)
        if not written:
            return self._put(node, step, view.memory.shape, view.axes)
        _require(written[0] in self.views, f"it writes to {written[0].name}, from before the run")
        target = self.views[node] = self.views[written[0]]
        self.steps[step], self.aliases[node], target.memory.value = node, written[0], step

    def _conv(self, node: Node, conv: Conv) -> None:
        self._check_dtype(node, conv.weight, conv.bias)
        self._check_given(conv.weight, conv.bias)
        numbers = (number for part in conv.geometry[:4] for number in part)
        _require(max(map(abs, numbers)) < 2**31, "its geometry is too large")
        step = Step(
            Op.CONV, self._plain(conv.input).memory.value, weight=conv.weight, bias=conv.bias
        )
        step.kernel, step.geometry, step.transposed = conv.kernel, conv.geometry, conv.transposed
        self._put_plain(node, step)

    def _linear(self, node: Node, linear: Linear) -> None:
        input, weight, bias = linear
        self._check_dtype(node, weight, bias)
        self._check_given(weight, bias)
        view = self._view(input)
        _require(input in self.views and view.has(-1, 1), "it is not over a layer's channels")
        features = example(weight).shape[:1]
        is_usual = example(weight).dim() == 2 and (
            not bias or _are_equal(example(bias).shape, features)
        )
        _require(is_usual, "it broadcasts")
        batch, _, *sizes = view.memory.shape
        ones, zeros = [1] * len(sizes), [0] * len(sizes)
        step = Step(Op.CONV, view.memory.value, weight=weight, bias=bias, kernel=ones)
        step.geometry = Geometry(ones, zeros, zeros, ones, 1, zeros)
        self._put(node, step, [batch, *features, *sizes], [*view.axes[:-1], 1])

    def _pool(self, node: Node, pool: Pool) -> None:
        view, rank = self._plain(pool.input), len(pool.kernel)
        _require(pool.neutral == -torch.inf, "it is no plain max pool")
        _require(len(view.axes) == rank + 2, "it has no batch")
        geometry = Geometry(
            pool.stride, pool.padding, pool.padding, [1] * rank, 1, [CONSTANT] * rank
        )
        step = Step(Op.MAX_POOL, view.memory.value, kernel=pool.kernel, geometry=geometry)
        self._put_plain(node, step)

    def _pad(self, node: Node, pad: Pad) -> None:
        """Its widths are 0, as where a U-Net evens out sizes that are even already."""
        self._map(node, self._view(pad.input), Epilogue())

    def _mean(self, node: Node, mean: Mean) -> None:
        view = self._view(mean.input)
        for axis, own in enumerate(view.axes):
            _require(
                own is None or (own > 1) == (axis in mean.axes), "it is not over all positions"
            )
        keeps = example(node).dim() == len(view.axes)
        axes = [own for axis, own in enumerate(view.axes) if keeps or axis not in mean.axes]
        shape = view.memory.shape[:2] + [1] * len(view.memory.shape[2:])
        self._put(node, Step(Op.MEAN, view.memory.value), shape, axes)

    def _join(self, node: Node, join: Join) -> None:
        self._check_dtype(node, join.other)
        first, second = (self._plain(each).memory.value for each in join)
        self._put_plain(node, Step(Op.JOIN, first, other=second))

    def _normalize(self, node: Node, call: Normalize) -> None:
        view, rows = self._view(call.input), [each for each in call.norm[:4] if each]
        self._check_given(*rows)
        _require(view.has(-1 if call.op is Op.LAYER_NORM else 1, 1), "it is not over the channels")
        _require(call.op is not Op.GROUP_NORM or view.has(0, 0), "it is not for each sample")
        tensors, channels = [*map(example, rows)], view.memory.shape[1]
        fits = not rows or neighbours.norm_fits(tensors, channels, example(node))
        _require(fits, "its statistics do not match its input")
        step = Step(call.op, view.memory.value, Epilogue(call.norm))
        step.geometry = step.geometry._replace(groups=call.groups)
        self._put(node, step, view.memory.shape, view.axes)

    def _activate(self, node: Node, call: Activate) -> None:
        self._map(node, self._view(call.input), Epilogue(activation=call.activation))

    def _snake(self, node: Node, snake: Snake) -> None:
        view, rows = self._view(snake.input), (snake.alpha, snake.inv_beta)
        self._check_dtype(node, *rows)
        _require(all(self._is_row(each, view) for each in rows), "it varies within a channel")
        self._map(node, view, Epilogue(activation=Activation(Kind.SNAKE, 1.0, 0.0, *rows)))
        self.nodes |= dict.fromkeys(sorted(snake.inner))

    def _is_row(self, node: Node, view: View) -> bool:
        """Whether it is from outside the run, and has a value for each channel of `view`."""
        shape = example(node).shape
        if node in self.nodes or len(shape) > len(view.axes):
            return False
        pairs = zip(reversed(shape), reversed(view.axes), strict=False)
        channels = view.memory.shape[1]
        return all(_is_one(size) or (own == 1 and holds(size == channels)) for size, own in pairs)

    def _whole_and_other(self, node: Node, call: Any) -> tuple[View, Node]:
        """An operand with the result's shape, at best the run's own, and the other one."""
        self._check_dtype(node, call.other)

        def rank(operand: Node) -> tuple[bool, bool, bool]:
            axes = self.views[operand].axes if operand in self.views else []
            return (
                operand in self.views,
                any(own and own > 1 for own in axes),
                operand is call.input,
            )

        whole = [each for each in call if _are_equal(example(each).shape, example(node).shape)]
        _require(whole, "it broadcasts")
        first = max(whole, key=rank)
        return self._view(first), call.other if first is call.input else call.input

    def _add(self, node: Node, call: Add) -> None:
        view, other = self._whole_and_other(node, call)
        if self._is_row(other, view):
            return self._map(node, view, Epilogue(Norm(shift=other)))
        second = self._view(other)
        are_alike = second.axes == view.axes and _are_equal(second.memory.shape, view.memory.shape)
        _require(are_alike, "it broadcasts, or its operands have their axes in different orders")
        self._map(node, view, Epilogue(residual=second.memory.value))

    def _multiply(self, node: Node, call: Multiply) -> None:
        if not isinstance(call.other, Node):
            return self._map(node, self._view(call.input), Epilogue(Norm(factor=call.other)))
        view, other = self._whole_and_other(node, call)
        if self._is_row(other, view):
            return self._map(node, view, Epilogue(Norm(scale=other)))
        # A gate, as in squeeze-and-excitation.
        gate, shape = self._view(other, may_expand=True), view.memory.shape
        fits = _are_equal(gate.memory.shape, shape[:2] + [1] * len(shape[2:]))
        fits = fits and gate.axes == [own if own in (0, 1) else None for own in view.axes]
        _require(fits, f"{other.name} varies within a channel")
        written = writes.written(node)
        _require(not written or self.views.get(written[0]) is view, "it writes to its gate")
        self._map(node, view, Epilogue(Norm(scale=gate.memory.value)))
        self.gates.add(self.views[node].memory.value)

    def _idle(self, node: Node, call: Idle) -> None:
        _require(call.input in self.views, "its input is from before the run")
        self.views[node], self.aliases[node] = self.views[call.input], call.input

    def _same(self, node: Node, call: Same) -> None:
        _require(call.input in self.views, "its input is from before the run")
        view, given, result = self._view(call.input), example(call.input), example(node)
        is_view = StorageWeakRef(given.untyped_storage()) == StorageWeakRef(
            result.untyped_storage()
        )
        _require(is_view or call.may_copy, "it picks elements")
        left = [axis for axis, own in enumerate(view.axes) if own is not None]
        axes: list[int | None] = []
        for size, stride in zip(result.shape, result.stride(), strict=True):
            if _is_one(size) or (is_view and always(stride == 0)):
                axes.append(None)
                continue
            # A view's strides tell which axis is which, and a copy keeps their order.
            found = [a for a in left if always(given.stride(a) == stride)] if is_view else left[:1]
            _require(found and always(given.shape[found[0]] == size), "it cuts or merges axes")
            left.remove(found[0])
            axes.append(view.axes[found[0]])
        _require(not left, "it picks elements")
        if is_view:
            self.views[node] = View(view.memory, axes)
        else:
            self._put(node, Step(Op.MAP, view.memory.value), view.memory.shape, axes)


_READERS: dict[type, Any] = {
    Conv: Run._conv,
    Linear: Run._linear,
    Pad: Run._pad,
    Pool: Run._pool,
    Mean: Run._mean,
    Join: Run._join,
    Normalize: Run._normalize,
    Activate: Run._activate,
    Snake: Run._snake,
    Add: Run._add,
    Multiply: Run._multiply,
    Idle: Run._idle,
    Same: Run._same,
}
