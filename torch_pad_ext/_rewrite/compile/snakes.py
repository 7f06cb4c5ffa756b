"""Finds the snake, `y + inv_beta * sin(y * alpha) ** 2`, with its operands in any order."""

from typing import Any, NamedTuple

from torch.fx import Node

from ..._spec.symbolic import always
from . import writes
from .calls import by_target, example, is_tensor, read
from .operations import Add, read_operation

# None of these works in place. A copy is a product of one factor.
_PRODUCTS = by_target(
    dict.fromkeys(["mul", "multiply"], lambda input, other: [input, other])
    | {"pow": lambda input, exponent: [input, input] if exponent == 2 else None}
    | {"square": lambda input: [input, input]}
    | {"contiguous": lambda input, *, memory_format=None: [input]}
)
_SINES = by_target({"sin": lambda input: input})


class Snake(NamedTuple):
    input: Node
    alpha: Node
    inv_beta: Node
    inner: set[Node]  # The nodes between its input and its sum.


def _is_signal(value: Any) -> bool:
    """Whether it is a tensor that varies along the last axis."""
    return is_tensor(value) and not all(always(size == 1) for size in example(value).shape[-1:])


def factors(value: Any, passed: set[Node], stop: Node | None = None) -> tuple[list[Node], Any]:
    """The signals and the other values whose product is `value`. It adds the steps to `passed`."""
    signals: list[Node] = []
    others: list[Any] = []
    pending = [value]
    # No part of the pattern has more than three factors, and nested squares would have very many.
    while pending and len(signals) + len(others) <= 3:
        value = pending.pop()
        if not _is_signal(value):
            others.append(value)
        elif value is not stop and (found := read(value, _PRODUCTS)):
            passed.add(value)
            pending += found
        else:
            signals.append(value)
    return ([], []) if pending else (signals, others)


def read_snake(node: Node) -> Snake | None:
    """The one whose sum `node` is."""
    total = read_operation(node) if writes.name(node) in ("add", "radd") else None
    if not isinstance(total, Add):
        return None
    for y, term in (total, reversed(total)):
        passed: set[Node] = set()
        sines, inv_betas = factors(term, passed)
        if len(sines) != 2 or sines[0] is not sines[1] or len(inv_betas) != 1:
            continue
        signals, alphas = factors(read(sines[0], _SINES), passed, stop=y)
        if signals == [y] and [*map(is_tensor, alphas + inv_betas)] == [True, True]:
            return Snake(y, alphas[0], inv_betas[0], {*passed, sines[0]})
    return None
