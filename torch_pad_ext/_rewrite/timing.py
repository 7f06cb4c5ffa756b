"""Times calls for `report`, and keeps them from changing what the caller holds."""

import contextlib
import copy
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._ops import torch_private

_MOST_CALLS = 4


def seconds(call: Callable[[], Any]) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    call()
    _wait_for_gpu()
    return time.perf_counter() - start


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def warm(timed: Callable[[], float], budget: float) -> float:
    """A call that is short beside `budget` seconds is repeated, and its first time is dropped."""
    times = [timed()]
    while sum(times) < budget and len(times) < _MOST_CALLS:
        times.append(timed())
    return statistics.median(times[1:] or times)


def fresh(argument: Any) -> Any:
    """A model may write to a tensor that it is given, or append to a cache."""
    if isinstance(argument, Tensor):
        return argument.detach().requires_grad_(argument.requires_grad).clone()
    if isinstance(argument, nn.Module | torch.optim.Optimizer):
        return argument
    try:
        return copy.deepcopy(argument)
    except (TypeError, RuntimeError):
        return argument


def backward(result: Any) -> None:
    """Differentiates every tensor in `result`, and leaves each `grad` as it was."""
    outputs = [each for each in _tensors(result) if each.grad_fn is not None]
    if not outputs:
        raise RuntimeError(
            "time_training needs a result that has a gradient, "
            f"got a {type(result).__name__} with none"
        )
    before = {leaf: leaf.grad for leaf in _leaves(outputs)}
    try:
        for leaf in before:
            leaf.grad = None
        torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])
    finally:
        for leaf, grad in before.items():
            leaf.grad = grad


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Any] = []
    torch_private.map_leaves(lambda leaf: found.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    # Many models return a dataclass that torch cannot take apart.
    others = [each for each in found if not isinstance(each, Tensor)]
    found += [value for each in others for value in getattr(each, "__dict__", {}).values()]
    return [each for each in found if isinstance(each, Tensor)]


def _leaves(outputs: list[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [each.grad_fn for each in outputs]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        later = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= later
        waiting += later


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows one line on a terminal, in place of the last. Logs get none."""
    is_terminal, width = sys.stderr is not None and sys.stderr.isatty(), 0

    def show(text: str) -> None:
        nonlocal width
        if is_terminal:
            print(f"\r{' ' * width}\r{text}", end="", file=sys.stderr, flush=True)
            width = len(text)

    try:
        yield lambda text: show(f"report: {text}")
    finally:
        show("")
