"""What a call costs on the host: `python -m benchmarks.overhead [cpu] [cuda] [other] [small]`.

The first three time tiny tensors on one thread, and count the operators that reach the dispatcher.
For "cuda" and "other", CPU tensors stand in. "small" times CPU layers on which stock takes 50 to
500 microseconds.
"""

import argparse
import contextlib
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_pad_ext as tpe
from torch_pad_ext._ops.torch_private import DispatchMode

from .seeded import random_conv_layer
from .stand_in import DEVICES, standing_in
from .timing import Call, geometric_mean, keep_heap_warm, race
from .workloads import ConvLayer, channels_last

CALLS, ROUNDS = 10, 41
SMALL_SECONDS = 50e-6, 500e-6

Function = Callable[[Tensor], Tensor]


class Case(NamedTuple):
    name: str
    stock: Function
    ours: Function
    shape: tuple[int, ...]
    trains: bool = True


def cases() -> Iterator[Case]:
    shape, weight = (1, 2, 4, 4), torch.randn(2, 2, 3, 3, requires_grad=True)
    for mode in "constant", "reflect", "circular":
        stock, ours = (partial(f, pad=(1, 1, 1, 1), mode=mode) for f in (F.pad, tpe.pad))
        yield Case(f"`pad`, {mode}", stock, ours, shape)
    for name in "conv2d", "conv_transpose2d":
        stock, ours = (partial(getattr(m, name), weight=weight, padding=1) for m in (F, tpe))
        yield Case(f"`{name}`", stock, ours, shape)
    for name, layer in {
        "`ReplicationPad2d`": nn.ReplicationPad2d(1),
        "`Conv2d`": nn.Conv2d(2, 2, 3, padding=1),
        "`Conv2d`, reflect": nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
        "`ConvTranspose2d`": nn.ConvTranspose2d(2, 2, 4, 2, 1),
        "`ConvTranspose2d`, depthwise": nn.ConvTranspose2d(2, 2, 4, 2, 1, groups=2),
    }.items():
        yield Case(name, layer, tpe.convert(copy.deepcopy(layer), convolutions=True), shape)
    for layer in nn.Conv2d(2, 2, 3, padding=1), nn.ConvTranspose2d(2, 2, 4, 2, 1):
        name = f"`{type(layer).__name__}`, frozen"
        yield Case(name, layer.requires_grad_(False), tpe.freeze(layer), shape, trains=False)


class _Counter(DispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def _counts(stock: Call, ours: Call) -> str:
    counts = []
    for call in ours, stock:
        with _Counter() as counter:
            call()
        counts.append(counter.count)
    return "{} / {}".format(*counts)


def _times(stock: Call, ours: Call) -> str:
    """Stock's median microseconds, and how many more ours takes. They take turns."""
    samples: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for call, times in zip((stock, ours), samples, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    extra = statistics.median(mine - theirs for theirs, mine in zip(*samples, strict=True))
    return f"{statistics.median(samples[0]):.0f} {extra:+.0f}"


def _row(case: Case) -> list[str]:
    input = torch.randn(case.shape)
    calls = [partial(function, input) for function in (case.stock, case.ours)]
    with torch.no_grad():
        torch.testing.assert_close(calls[1](), calls[0]())
        plain, counts = _times(*calls), _counts(*calls)
        with torch.autocast("cpu"):
            cast = _times(*calls)
    if not case.trains:
        return [case.name, plain, cast, "", "", counts, ""]
    input.requires_grad_()
    outputs = [call() for call in calls]
    grad = torch.ones_like(outputs[0])
    back = [partial(torch.autograd.grad, y, input, grad, retain_graph=True) for y in outputs]
    return [case.name, plain, cast, _times(*calls), _times(*back), counts, _counts(*back)]


def tiny(device: str) -> None:
    print(f"\n### {device}: stock's microseconds and our extra; operators, as ours / stock's\n")
    print("| Call | Inference | Autocast | Recorded | Backward | Operators | Backward |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    built = list(cases())
    # The cost of threads would drown ours, and on the stand-ins so would oneDNN's.
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if device in DEVICES:
            stack.enter_context(standing_in(device))
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        for case in built:
            print(f"| {' | '.join(_row(case))} |", flush=True)


def _small_layer(seed: int) -> ConvLayer:
    """A seeded layer, shrunk to between 0.1 and 20 MFLOP."""
    rng = random.Random(seed)
    while True:
        layer = random_conv_layer(rng.randrange(10**6), transposed=seed % 3 == 0)
        reach = layer.per_axis(layer.dilation)[0] * layer.per_axis(layer.kernel)[0]
        layer = replace(layer, input=[rng.choice([1, 1, 2, 4]), *layer.input[1:]])
        most = 10 ** rng.uniform(5, 7.3)
        while layer.flops > most and max(layer.input[2:]) > 2 * reach:
            size = [each // 2 if each > 2 * reach else each for each in layer.input[2:]]
            layer = replace(layer, input=[*layer.input[:2], *size])
        if layer.flops <= most:
            return layer


def _step(model: nn.Module, input: Tensor, grad: Tensor) -> Any:
    return torch.autograd.grad(model(input), (input, *model.parameters()), grad)


def small(seeds: Sequence[int]) -> None:
    print("\n### Small layers under 0.9x\n\n| Layer | Pass | Ours, us | Stock, us | Speed-up |")
    print("|---|---|--:|--:|--:|")
    ratios: dict[str, list[float]] = {"forward": [], "frozen": [], "training": []}
    for seed in seeds:
        layer = _small_layer(seed)
        change = channels_last if seed % 2 else torch.clone
        ours, stock = layer.ours()._apply(change), layer.stock()._apply(change)
        x, frozen = change(torch.randn(layer.input)).requires_grad_(), tpe.freeze(ours)
        grad = torch.randn_like(stock(x))
        torch.testing.assert_close(ours(x), stock(x), rtol=1e-3, atol=1e-3)
        for name, first, second in (
            ("forward", partial(ours, x), partial(stock, x)),
            ("frozen", partial(frozen, x), partial(stock, x)),
            ("training", partial(_step, ours, x, grad), partial(_step, stock, x, grad)),
        ):
            with torch.set_grad_enabled(name == "training"):
                mine, theirs = race({"ours": first, "stock": second}, 0.03).values()
            if SMALL_SECONDS[0] <= theirs <= SMALL_SECONDS[1]:
                ratios[name].append(theirs / mine)
                if theirs < 0.9 * mine:
                    title = f"{layer}{', channels-last' * (seed % 2 and layer.rank > 1)}"
                    times = f"{mine * 1e6:.0f} | {theirs * 1e6:.0f} | {theirs / mine:.2f}"
                    print(f"| {title} | {name} | {times} |", flush=True)
    print("\n| Pass | Layers | Mean speed-up | Worst | Under 0.9x |\n|---|--:|--:|--:|--:|")
    for name, each in ratios.items():
        if each:
            summary = f"{geometric_mean(each):.2f} | {min(each):.2f} | {sum(r < 0.9 for r in each)}"
            print(f"| {name} | {len(each)} | {summary} |")


def main() -> None:
    suites = "cpu", *DEVICES, "small"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; all by default")
    parser.add_argument("--layers", type=int, default=150, help="how many small ones to draw")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")
    keep_heap_warm()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for suite in options.suites or suites:
        small(range(options.layers)) if suite == "small" else tiny(suite)


if __name__ == "__main__":
    main()
