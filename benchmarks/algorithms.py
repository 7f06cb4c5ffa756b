"""Times every algorithm on each layer, to show where the selector picks a slower one.

Run with: python -m benchmarks.algorithms [pass ...]

A cell holds milliseconds and, in brackets, the selector's estimate of them.
"""

import argparse
import functools
import timeit
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS, Choice

from . import options as shared
from .suites import check
from .timing import Call, geometric_mean, race
from .workloads import ConvLayer, channels_last

PASSES = "forward", "frozen", "input", "weight"
LAYOUTS = {"contiguous": Tensor.contiguous, "channels_last": channels_last}
# The direct sum would take minutes on a larger layer.
DIRECT_FLOPS = 3e7
# An algorithm whose first call takes this many times the chosen one's is not timed again.
HOPELESS = 5
# A loss that is smaller than this may be noise.
TOLERANCE = 1.1

_ops = torch.ops._torch_pad_ext


@dataclass(frozen=True)
class Outcome:
    title: str
    chosen: str
    seconds: dict[str, float]  # Of each algorithm that applies.
    stock: float

    @property
    def fastest(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)

    @property
    def loss(self) -> float:
        return self.seconds[self.chosen] / self.seconds[self.fastest]


def force(algorithm: str | None) -> None:
    """`settings.force`, without the dropping of shortcuts that would be timed with each call."""
    _ops.force(list((algorithm or "").encode()))


def one_pass(name: str, model: nn.Module, x: Tensor, grad: Tensor) -> Call:
    model.requires_grad_(name == "weight")
    if name in ("forward", "frozen"):
        return functools.partial(model, x)
    x = x.detach().requires_grad_(name == "input")
    y, wanted = model(x), [x] if name == "input" else list(model.parameters())
    return lambda: torch.autograd.grad(y, wanted, grad, retain_graph=True)[0]


def estimate(name: str, layer: ConvLayer, model: nn.Module, x: Tensor, grad: Tensor) -> str:
    """`explain` knows a layer's output, and an input gradient as the opposite layer's output."""
    modes = model._geometry(model.weight, *[[0]] * layer.transposed).modes
    if name == "weight" or (name == "input" and any(modes)):
        return ""
    source, target = (grad, x) if name == "input" else (x, grad)
    transposed = layer.transposed != (name == "input")
    offset = [before for before, _ in layer.pairs]
    geometry = model.stride, offset, model.dilation, layer.groups, modes
    answer = _ops.explain(source, model.weight, transposed, target.shape[2:], *geometry)
    return f" ({Choice.read(answer).seconds * 1e3:.2f})"


def measure(name: str, layer: ConvLayer, options: argparse.Namespace) -> Outcome:
    lay_out = LAYOUTS[options.layout]
    x = lay_out(layer.tensor())
    grad = lay_out(
        layer.conform(torch.randn(layer.input[0], layer.out_channels, *layer.output_size))
    )
    calls = {"stock": one_pass(name, layer.stock()._apply(lay_out), x, grad)}
    expected, ours = calls["stock"](), layer.ours()._apply(lay_out)
    seconds, estimates, chosen = {}, {}, ""

    def forced(algorithm: str | None, call: Call) -> object:
        force(algorithm)
        return call()

    for wanted in (None, *ALGORITHMS):
        if wanted == chosen or (wanted == "direct" and layer.flops > DIRECT_FLOPS):
            continue
        force(wanted)
        model = tpe.freeze(ours) if name == "frozen" else ours
        call = one_pass(name, model, x, grad)
        _ops.algorithms_run()
        result, bits = call(), _ops.algorithms_run()
        ran = ALGORITHMS[bits.bit_length() - 1] if bits else "aten"
        if wanted not in (None, ran):
            continue
        check(result, expected)
        chosen = chosen or ran
        seconds[ran] = timeit.timeit(call, number=1)
        estimates[ran] = estimate(name, layer, model, x, grad)
        if seconds[ran] < HOPELESS * seconds[chosen]:
            calls[ran] = functools.partial(forced, wanted, call)
    seconds |= race(calls, options.seconds, rounds=3)
    stock = seconds.pop("stock")
    outcome = Outcome(f"{layer}, {name}", chosen, seconds, stock)
    cells = ", ".join(
        f"{each} {seconds[each] * 1e3:.2f}{estimates[each]}"
        for each in sorted(seconds, key=seconds.__getitem__)
    )
    print(f"| {outcome.title} | {chosen} | {outcome.loss:.2f} | {stock * 1e3:.2f} | {cells} |")
    return outcome


def summarise(outcomes: list[Outcome]) -> None:
    mean = geometric_mean(outcome.loss for outcome in outcomes)
    print(f"\nThe chosen algorithm takes {mean:.3f} times the fastest's time, in the mean.\n")
    for outcome in sorted(outcomes, key=lambda outcome: -outcome.loss):
        if outcome.loss > TOLERANCE:
            print(f"- {outcome.title}: {outcome.chosen} is {outcome.loss:.2f}x {outcome.fastest}")
    for outcome in outcomes:
        if (loss := outcome.seconds[outcome.chosen] / outcome.stock) > TOLERANCE:
            print(f"- {outcome.title}: {outcome.chosen} is {loss:.2f}x stock")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("passes", nargs="*", help=f"of {', '.join(PASSES)}; all by default")
    parser.add_argument("--layout", choices=LAYOUTS, default="contiguous")
    options = shared.parse(parser, seconds=0.1)
    if unknown := set(options.passes) - set(PASSES):
        parser.error(f"no such pass: {', '.join(unknown)}")
    for kind, layers in shared.chosen_layers(options).items():
        if layers:
            print(f"\n### {kind}\n")
            print("| Layer, pass | Chosen | Over the fastest | Stock | Algorithms |")
            print("|---|---|--:|--:|---|")
            passes = options.passes or PASSES
            summarise([measure(name, layer, options) for layer in layers for name in passes])


if __name__ == "__main__":
    main()
