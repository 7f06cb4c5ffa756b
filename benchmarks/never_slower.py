"""Times stock layers with `enable()` and without, and counts those that it slows down.

Run with: python -m benchmarks.never_slower [--tune] [--odd --random 250]

The layers are every distinct convolution of the backbones, in both dtypes and layouts: forward at
batch 1, and as a training step at batch 2. With --random they are seeded ones, as they are drawn.
"""

import argparse
import contextlib
import copy
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe

from . import options as shared
from .backbones import BACKBONES
from .suites import check
from .timing import Call, geometric_mean, race
from .workloads import channels_last

LAYOUTS = {"contiguous": Tensor.contiguous, "channels-last": channels_last}
# The host's noise exceeds a tenth, so a row under this is timed again, for longer.
LOSS, RETIMED_LONGER = 0.9, 15
# Under this many seconds, the few microseconds that `enable` adds to any call are a tenth of it.
TINY = 20e-6


@dataclass(frozen=True)
class Row:
    name: str
    stock: float
    ours: float

    @property
    def ratio(self) -> float:
        return self.stock / self.ours


@torch.no_grad()
def distinct_layers(options: argparse.Namespace) -> dict[str, tuple[nn.Module, torch.Size]]:
    found = {}

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        shape = inputs[0].shape[1:]
        found[f"{list(shape)}: {layer.extra_repr()}"] = layer, shape

    for name, build in BACKBONES.items():
        if shared.is_matched(name, options):
            model, input = build()
            layers = [each for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d)]
            hooks = [layer.register_forward_pre_hook(note) for layer in layers]
            model.eval()(input)
            for hook in hooks:
                hook.remove()
    return found


def one_step(layer: nn.Module, x: Tensor, trains: bool) -> Call:
    if not trains:
        layer.requires_grad_(False)
        return lambda: [layer(x)]
    leaves = [x.requires_grad_(), *layer.requires_grad_().parameters()]
    grad = torch.empty_like(layer(x)).uniform_(-1, 1)
    return lambda: [y := layer(x), *torch.autograd.grad(y, leaves, grad)]


def steps(options: argparse.Namespace) -> Iterator[tuple[str, str, Call]]:
    """Each with its group and its name."""
    if options.random:
        for kind, seeded in shared.chosen_layers(options).items():
            for each in seeded:
                yield f"Seeded, {kind}", str(each), one_step(each.stock(), each.tensor(), False)
        return
    layers = distinct_layers(options)
    for dtype, layout, work in itertools.product(options.dtypes, LAYOUTS, options.work):
        trains, number = work == "training", getattr(torch, dtype)
        for name, (stock, shape) in layers.items():
            if len(shape) > 2 or layout == "contiguous":
                layer = copy.deepcopy(stock).to(number)._apply(LAYOUTS[layout])
                x = LAYOUTS[layout](torch.randn(1 + trains, *shape, dtype=number))
                yield f"{dtype}, {layout}, {work}", name, one_step(layer, x, trains)


@contextlib.contextmanager
def setting(name: str, tunes: bool) -> Iterator[None]:
    with tpe.enable() if name == "ours" else contextlib.nullcontext(), tpe.tune(tunes):
        yield


def measure(name: str, step: Call, options: argparse.Namespace) -> Row:
    with setting("ours", options.tune):
        results = step()
    # Stock's sums in a half type can be too far off to judge ours by.
    if results[0].element_size() > 2:
        for actual, expected in zip(results, step(), strict=True):
            check(actual.detach(), expected.detach())

    def timed(seconds: float, rounds: int) -> Row:
        calls = {"stock": step, "ours": step}
        times = race(calls, seconds, rounds, setting=lambda name: setting(name, options.tune))
        return Row(name, **times)

    row = timed(options.seconds, 3)
    return row if row.ratio >= LOSS else timed(RETIMED_LONGER * options.seconds, 11)


def summarise(groups: dict[str, list[Row]]) -> None:
    print(f"\n| Work | Layers | Mean | Worst | Under {LOSS}x | Of those, tiny |")
    print("|---|--:|--:|--:|--:|--:|")
    everything = [row for rows in groups.values() for row in rows]
    for title, rows in {**groups, "All": everything}.items():
        ratios, lost = [row.ratio for row in rows], [row for row in rows if row.ratio < LOSS]
        print(
            f"| {title} | {len(rows)} | {geometric_mean(ratios):.2f}x | {min(ratios):.2f}x "
            f"| {len(lost)} | {sum(row.stock < TINY for row in lost)} |"
        )


@torch.no_grad()
def cost_of_tuning() -> None:
    print("\n| Model | First call under `tune()`, ms | Later calls | Untuned |\n|---|--:|--:|--:|")
    for name, build in BACKBONES.items():
        model, input = build()
        model.eval()(input)
        with setting("ours", True):
            start = time.perf_counter()
            model(input)
            first = time.perf_counter() - start
        calls = dict.fromkeys(["tuned", "untuned"], lambda model=model, input=input: model(input))
        times = race(calls, setting=lambda name: setting("ours", name == "tuned"))
        print(f"| {name} |", *(f"{each * 1e3:.1f} |" for each in (first, *times.values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", action="store_true", help="choose our kernels by timing")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--work", nargs="+", default=["forward", "training"])
    options = shared.parse(parser, seconds=0.01)
    if options.tune and not options.random:
        cost_of_tuning()
    groups: dict[str, list[Row]] = {}
    for group, name, step in steps(options):
        groups.setdefault(group, []).append(row := measure(name, step, options))
        if row.ratio < LOSS:
            print(f"- {row.ratio:.2f}x of {row.stock * 1e6:.0f} us, {group}: {name}", flush=True)
    summarise(groups)


if __name__ == "__main__":
    main()
