"""Tells where a model spends its time in pads and convolutions, and which route would help."""

import contextlib
import functools
import random
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._ops import torch_private
from . import timing
from .enable import disable, enable
from .recording import Operation, recording
from .routes import AS_IT_IS, Function, Route, Subject, module_of

_ROUNDS = 3
# A machine's speed drifts, so the routes of a fast model take many short turns: enough rounds for
# one run from each to add up to this many seconds.
_MOST_ROUNDS, _SECONDS_OF_ROUNDS = 25, 0.2
# In each round, a short call is repeated for this many seconds.
_OPERATION_SECONDS, _MODEL_SECONDS = 1e-3, 0.1
# The advice is the simplest route that takes at most this many times as long as the fastest.
_MARGIN = 1.03

Show = Callable[[str], None]


class Row(NamedTuple):
    path: str
    operator: str
    shapes: tuple[tuple[int, ...], ...]  # The input's, any weight's, and the output's.
    calls: int
    stock: float  # The seconds of all the calls.
    ours: float
    algorithm: str  # Or "aten: " and the reason that the call is left to stock.
    chosen_by: str = "estimate"


@dataclass(frozen=True, repr=False)
class Report:
    """Pickles of earlier releases lack the fields that have defaults."""

    rows: list[Row]
    share: float  # Of the rows, in the time of the model as it is.
    seconds: dict[str, float]  # Of the whole model, as it is and on each route.
    route: str | None
    line: str | None = None  # It puts a program on `route`.
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        total = self.seconds[AS_IT_IS]
        if not torch_private.COMPLETE:
            return f"The model takes {_ms(total)} ms. No route uses our kernels on this torch."
        lines = _table(self.rows) if self.rows else ["The model ran no pad or convolution."]
        lines += [
            "",
            f"Pads and convolutions take {self.share:.0%} of the model's {_ms(total)} ms.",
        ]
        lines += [
            f"With {route} it takes {_ms(seconds)} ms: {total / seconds:.2f}x."
            for route, seconds in self.seconds.items()
            if route != AS_IT_IS
        ]
        advice = self.line or self.route or "none, as none is faster."
        return "\n".join([*lines, *self.notes, f"Route to use: {advice}"])


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


def _table(rows: list[Row]) -> list[str]:
    cells = [("Module", "Operator", "Shapes", "Calls", "Stock ms", "Ours ms", "By", "Algorithm")]
    for path, name, shapes, calls, stock, ours, algorithm, chosen_by in rows:
        *operands, output = ("x".join(map(str, shape)) for shape in shapes)
        sizes, times = f"{' * '.join(operands)} -> {output}", (_ms(stock), _ms(ours))
        cells.append((path or "(model)", name, sizes, str(calls), *times, chosen_by, algorithm))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>><<", widths, strict=True))
    return [line.format(*row).rstrip() for row in cells]


def report(
    model: Function,
    /,
    *args: Any,
    time_training: bool = False,
    time_backend: bool = True,
    **kwargs: Any,
) -> Report:
    """Times `model(*args, **kwargs)` on each route, and each of its pads and convolutions.

    The result prints as a table, which ends with the line that made the model fastest. A module, or
    a method of one, runs on copies. Any other callable is called as it is, many times. Each run
    gets its own copy of the arguments, and the random generators are put back afterwards.

    `time_training` adds a backward pass to each run. Without `time_backend` nothing is compiled.
    """
    if not callable(model):
        raise TypeError(f"model must be callable, got {type(model).__name__}")
    for name, value in ("time_training", time_training), ("time_backend", time_backend):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(timing.keeping_generators())
        if time_training or module_of(model) is not None:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(time_training))
        if not time_backend:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        show = stack.enter_context(timing.progress())
        return _report(Subject(model), (args, kwargs), time_training, time_backend, show)


def _report(subject: Subject, arguments: Any, trains: bool, compiles: bool, show: Show) -> Report:
    def run(function: Function, differentiates: bool = False) -> float:
        args, kwargs = torch_private.map_leaves(timing.fresh, arguments)
        if differentiates:
            return timing.seconds(lambda: timing.backward(function(*args, **kwargs)))
        return timing.seconds(lambda: function(*args, **kwargs))

    if not torch_private.COMPLETE:
        return Report([], 0.0, {AS_IT_IS: run(subject.function, trains)}, None)
    show("listing the calls")
    with disable(), recording(subject.model) as recorded:
        run(subject.function)
    # A function may be a whole training step, with a backward pass of its own.
    timed = functools.partial(run, differentiates=trains and not recorded.has_backward)
    trains = trains or recorded.has_backward
    counts = recorded.counts
    operations = dict.fromkeys(operation for _, operation in counts)
    stock, ours = _time_operations(operations, trains, show)
    rows = [
        Row(
            path, op.name, op.shapes, calls, calls * stock[op], calls * ours[op], *op.choice(trains)
        )
        for (path, op), calls in counts.items()
    ]
    routes = [subject.as_it_is(), *(subject.routes(trains, compiles) if operations else [])]
    seconds, notes = _time_routes(routes, timed, show)
    if trains:
        notes.insert(0, "The times include the backward pass.")
    elif operations and subject.model is not None and subject.model.training:
        notes.append("The model is in training mode: call eval(), or pass time_training=True.")
    if recorded.has_traced:
        notes.append("Traced convolutions become ours through freeze, and not through enable().")
    spent = sum(calls * (ours if op.is_ours else stock)[op] for (_, op), calls in counts.items())
    by_name = {route.name: time for route, time in seconds.items()}
    best = fastest_route(by_name)
    line = next((route.line for route in seconds if route.name == best), None)
    return Report(rows, min(spent / by_name[AS_IT_IS], 1.0), by_name, best, line, tuple(notes))


def fastest_route(seconds: dict[str, float]) -> str | None:
    """`seconds` has the simplest first."""
    least = min(seconds.values())
    best = next(route for route, time in seconds.items() if time <= least * _MARGIN)
    return None if best == AS_IT_IS else best


def _time_routes(
    routes: list[Route], run: Callable[[Function], float], show: Show
) -> tuple[dict[Route, float], list[str]]:
    """The seconds on each route that works, and a note on each that does not."""
    calls: dict[Route, Callable[[], float]] = {}
    rough: dict[Route, float] = {}
    notes = []

    def prepare(route: Route, call: Callable[[], float] | None = None) -> None:
        show(f"preparing {route.name}")
        try:
            with route.settings():
                call = call or functools.partial(run, route.make())
                # The first run compiles, packs or tunes, and TorchScript optimizes in the second.
                rough[route] = min(call() for _ in range(3))
            calls[route] = call
        except Exception as error:  # The model has run as it is, so another route may still help.
            if route.name == AS_IT_IS:
                raise
            reason = " ".join(str(error).strip().splitlines()[:2])
            notes.append(f"With {route.name} it fails: {type(error).__name__}: {reason}")

    for route in routes:
        prepare(route)
    # Tuning costs many runs, so only the likeliest route gets it.
    if others := [route for route in calls if route.name != AS_IT_IS]:
        likeliest = min(others, key=rough.__getitem__)
        prepare(likeliest.tuned(), calls[likeliest])
    samples: dict[Route, list[float]] = {route: [] for route in calls}
    rounds = max(min(int(_SECONDS_OF_ROUNDS / min(rough.values())), _MOST_ROUNDS), _ROUNDS)
    for round in range(1, rounds + 1):
        # A route gains from following one that is like it, so the order changes.
        for route, call in random.Random(round).sample(list(calls.items()), len(calls)):
            show(f"timing {route.name}, round {round} of {rounds}")
            with route.settings():
                samples[route].append(timing.warm(call, _MODEL_SECONDS))
    return {route: statistics.median(times) for route, times in samples.items()}, notes


def _time_operations(
    operations: Iterable[Operation], trains: bool, show: Show
) -> list[dict[Operation, float]]:
    """The seconds of stock's and of ours, which take turns."""
    samples: dict[Any, list[float]] = {(side, op): [] for side in (0, 1) for op in operations}
    for round in range(1, _ROUNDS + 1):
        show(f"timing the layers, round {round} of {_ROUNDS}")
        for side, setting in enumerate((disable, enable)):
            with setting():
                for op in operations:
                    timed = functools.partial(timing.seconds, op.replay(bool(side), trains))
                    samples[side, op].append(timing.warm(timed, _OPERATION_SECONDS))
    return [{op: statistics.median(samples[side, op]) for op in operations} for side in (0, 1)]
