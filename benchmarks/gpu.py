"""Times our layers against stock's on a GPU, with the host's time counted.

    python -m benchmarks.gpu [--kinds KIND ...] [--sizes SIZE ...] [--compile] [--autocast]

A sample is the wall time of a burst of calls, until the GPU has finished them. As in a model, the
slower of the host and the GPU sets that. The host's part is the time until the last is queued.
TF32 is as torch has it by default: on in cuDNN, and off in matrix products.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import OURS, force

from .workloads import ConvLayer, PadLayer, channels_last, conv_layers, pad_layers

ROUNDS, BURST = 7, 16
# Of an H100: the least speed-up of any row. Then, for our kernels on large inputs, a pad's share of
# a copy's bandwidth and a depthwise layer's speed-up.
ROW_TARGET, PAD_TARGET, DEPTHWISE_TARGET = 0.95, 0.85, 3.0
KINDS, SIZES = ["pads", "transposed", "plain"], ["listed", "large"]
COLUMNS = (
    "Layer | Size | Pass | Runs on | Ours, us | Host | Stock, us | Host | Speed-up | Copy | Target"
)


class Micros(NamedTuple):
    total: float
    host: float


@dataclass
class Row:
    labels: list[str]
    is_ours: bool
    micros: dict[str, Micros]
    target: float

    @property
    def speedup(self) -> float:
        return self.micros["stock"].total / self.micros["ours"].total

    @property
    def share_of_copy(self) -> float | None:
        copy = self.micros.get("copy")
        return copy.total / self.micros["ours"].total if copy else None

    @property
    def met(self) -> bool:
        return self.speedup >= self.target and (self.share_of_copy or 1) >= PAD_TARGET

    def __str__(self) -> str:
        times = [f"{each:.1f}" for name in ("ours", "stock") for each in self.micros[name]]
        share = f"{self.share_of_copy:.0%}" if self.share_of_copy else ""
        kernels = "ours" if self.is_ours else "stock"
        cells = [*self.labels, kernels, *times, f"{self.speedup:.2f}x", share]
        return f"| {' | '.join(cells)} | {'met' if self.met else 'MISSED'} |"


def sample(call: Callable[[], Any], device: torch.device) -> Micros:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    queued = time.perf_counter()
    wait()
    return Micros(*(1e6 * (end - start) / BURST for end in (time.perf_counter(), queued)))


def race(calls: dict[str, Callable[[], Any]], device: torch.device) -> dict[str, Micros]:
    """The medians of contenders that take turns. The first round compiles and tunes."""
    rounds = [
        {name: sample(call, device) for name, call in calls.items()} for _ in range(1 + ROUNDS)
    ]
    samples = {name: [each[name] for each in rounds[1:]] for name in calls}
    return {
        name: Micros(*map(statistics.median, zip(*each, strict=True)))
        for name, each in samples.items()
    }


def infer(layer: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [layer(x)]


def train(layer: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def check(actual: list[Tensor], expected: list[Tensor]) -> None:
    """Compares whole tensors, with room for TF32 and for stock's sums in half types."""
    limit = 2e-2 if expected[0].element_size() == 2 else 2e-3
    for ours, stock in zip(actual, expected, strict=True):
        error = (ours.float() - stock.float()).norm() / stock.float().norm()
        if not error < limit:
            raise RuntimeError(f"a result of shape {list(ours.shape)} is off by {error:.2g}")


def runs_our_kernels(call: Callable[[], Any]) -> bool:
    # It gives a bit for each of the CUDA library's algorithms that has run since it was last asked.
    ran = getattr(torch.ops._torch_pad_ext, "force_cuda", lambda _: 0)
    ran(-1)
    call()
    return ran(-1) != 0


class Pad(nn.Module):
    def __init__(self, function: Callable[..., Tensor], widths: list[int], mode: str) -> None:
        super().__init__()
        self.function, self.widths, self.mode = function, widths, mode

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input, self.widths, self.mode)


def past_l2(x: Tensor) -> Tensor:
    """`x` with its batch repeated until it no longer fits in L2."""
    cache = torch.cuda.get_device_properties(x.device).L2_cache_size if x.is_cuda else 0
    return torch.cat([x] * (cache // x.nbytes + 1))


def rows(layer: ConvLayer | PadLayer, mode: str, size: str, options: Any) -> Iterator[Row]:
    x, name = layer.tensor().to(options.device), f"{layer.name}, {mode}"
    if isinstance(layer, PadLayer):
        modules = [Pad(function, layer.pad, mode) for function in (tpe.pad, F.pad)]
    else:
        x = x.to(getattr(torch, options.dtype))
        modules = [each.to(x.device, x.dtype) for each in (layer.ours(), layer.stock())]
    # A layer of few positions would stop being one.
    if size == "large" and getattr(layer, "family", None) != "few_positions":
        x = past_l2(x)
    x = (channels_last(x) if layer.channels_last else x).requires_grad_(x.is_floating_point())
    (y,) = infer(modules[1], x)
    passes = {"forward": infer}
    if x.requires_grad:
        passes["training"] = partial(train, grad=torch.randn_like(y))
    if options.compile:
        torch.compiler.reset()
        modules = [torch.compile(each) for each in modules]
    for step, run in passes.items():
        calls = {
            who: partial(run, each, x) for who, each in zip(["ours", "stock"], modules, strict=True)
        }
        check(calls["ours"](), calls["stock"]())
        is_ours, target = runs_our_kernels(calls["ours"]), ROW_TARGET
        if is_ours and size == "large" and isinstance(layer, PadLayer):
            moved = (x.nbytes + y.nbytes) * (2 if step == "training" else 1)
            calls["copy"] = x.new_empty(moved // 2, dtype=torch.uint8).clone
        elif is_ours and size == "large" and layer.family == "depthwise":
            target = DEPTHWISE_TARGET
        yield Row([name, size, step], is_ours, race(calls, x.device), target)


def parse() -> tuple[Any, list[tuple[ConvLayer | PadLayer, str]]]:
    """The options, and each layer with its padding mode."""
    parser = argparse.ArgumentParser(description="Times the layers of workloads.json on a GPU.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the layers to time")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="large is past L2")
    modes = ["constant", "reflect", "replicate", "circular"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="of pads")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16, for both sides")
    parser.add_argument("--compile", action="store_true", help="both sides, with Inductor")
    parser.add_argument("--force", action="store_true", help="our kernels, where stock would run")
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu is a dry run")
    options = parser.parse_args()
    listed: dict[str, list[tuple[ConvLayer | PadLayer, str]]] = {
        "pads": [(layer, mode) for layer in pad_layers() for mode in options.modes],
        "transposed": [(layer, layer.padding_mode) for layer in conv_layers()],
        "plain": [(layer, layer.padding_mode) for layer in conv_layers(transposed=False)],
    }
    jobs = [job for kind in options.kinds for job in listed[kind]]
    if unknown := set(options.only or ()) - {layer.name for layer, _ in jobs}:
        parser.error(f"--only takes names from workloads.json, got {sorted(unknown)}")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    return options, [job for job in jobs if options.only is None or job[0].name in options.only]


def main() -> None:
    options, jobs = parse()
    device = options.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "A dry run"
    print(f"{name}, torch {torch.__version__}, TF32 in cuDNN {torch.backends.cudnn.allow_tf32}\n")
    print(f"| {COLUMNS} |", "|---" * len(COLUMNS.split("|")) + "|", sep="\n", flush=True)
    table = []
    # A model casts its weights again at each step.
    autocast = torch.autocast(device.type, torch.bfloat16, options.autocast, cache_enabled=False)
    with autocast, force(OURS) if options.force else contextlib.nullcontext():
        for layer, mode in jobs:
            for size in options.sizes:
                for row in rows(layer, mode, size, options):
                    print(row, flush=True)
                    table.append(row)
    print(f"\n{sum(row.met for row in table)} of {len(table)} rows meet the targets for an H100.")
    if speedups := [row.speedup for row in table if row.is_ours]:
        print(f"Geometric mean speed-up of our kernels: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
