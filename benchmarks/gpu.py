"""Times stock's layers and models on a GPU: as they are, as an expert sets them, and with us.

    python -m benchmarks.gpu [--kinds KIND ...] [--only NAME ...] [--dtype DTYPE] [--seconds N]

Ours is the same module under `enable()` and `tune()`. The expert's has `cudnn.benchmark` and
channels-last tensors, and runs in a process of its own, since cuDNN's choices are remembered
whatever the setting. A sample is the wall time of a burst of calls, until the GPU has finished
them. As in a model, the slower of the host and the GPU sets that.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe
from torch_pad_ext._ops import cuda

from . import networks
from .workloads import ConvLayer, PadLayer, channels_last, conv_layers, pad_layers

ROUNDS, BURST_SECONDS, MOST_IN_BURST = 5, 0.01, 16
# For an H100 in bfloat16: the least speed-up of any row, and those of forward passes.
FLOOR, TARGETS = 0.97, {"depthwise": 2.0, "narrow": 1.5, "dense model": 1.3}
SHARE_OF_COPY = 0.85  # Of a pad's forward pass.
NARROW = 128  # The most channels of a narrow dense layer.
KINDS = ["pads", "transposed", "plain", "models"]
COLUMNS = (
    "Workload | Pass | Stock, us | Expert, us | Ours, us | To stock | To expert | Copy | Target"
    " | Our kernels"
)

Call = Callable[[], list[Tensor]]


class Job(NamedTuple):
    name: str
    layer: ConvLayer | PadLayer | None = None  # None is the model of that name.
    mode: str = ""  # Of a pad.

    def __str__(self) -> str:
        return f"{self.name}, {self.mode}" if self.mode else self.name

    @property
    def family(self) -> str:
        if isinstance(self.layer, ConvLayer):
            channels = self.layer.input[1], self.layer.out_channels
            if self.layer.groups > 1:
                return "depthwise" if {*channels} == {self.layer.groups} else "grouped"
            return "narrow" if max(channels) <= NARROW else "wide"
        if self.layer:
            return "pad"
        is_dense = networks.BUILDERS[self.name] in networks.GROUPS["main"]
        return "dense model" if is_dense else "other model"


@dataclass
class Row:
    job: Job
    step: str
    seconds: dict[str, float]
    kernels: str

    def speedup(self, over: str = "stock") -> float:
        return self.seconds[over] / self.seconds["ours"]

    @property
    def met(self) -> bool:
        target = TARGETS.get(self.job.family, FLOOR) if self.step == "forward" else FLOOR
        near_copy = "copy" not in self.seconds or self.speedup("copy") >= SHARE_OF_COPY
        return near_copy and self.speedup() >= target

    def __str__(self) -> str:
        cells = [str(self.job), self.step]
        cells += [f"{1e6 * self.seconds[who]:.1f}" for who in ("stock", "expert", "ours")]
        cells += [f"{self.speedup(who):.2f}x" for who in ("stock", "expert")]
        cells += [f"{self.speedup('copy'):.0%}" if "copy" in self.seconds else ""]
        return f"| {' | '.join(cells)} | {'met' if self.met else 'MISSED'} | {self.kernels} |"


class Pad(nn.Module):
    def __init__(self, widths: list[int], mode: str) -> None:
        super().__init__()
        self.widths, self.mode = widths, mode

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.pad(input, self.widths, self.mode)


def infer(module: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [module(x)]


def train(module: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    y = module(x)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], grad)]


def passes(job: Job, options: Any, is_expert: bool = False) -> dict[str, Call]:
    """A layer's batch grows until its input is past L2, unless it is one of few positions."""
    if job.layer is None:
        module, x = networks.build(job.name)
        repeats = options.batch
    else:
        module = (
            Pad(job.layer.pad, job.mode) if isinstance(job.layer, PadLayer) else job.layer.stock()
        )
        x, repeats = job.layer.tensor(), 1
    dtype = getattr(torch, options.dtype)
    x = x.to(options.device, dtype if x.is_floating_point() else None)
    module.to(options.device, dtype)
    if job.layer and x.is_cuda and getattr(job.layer, "family", None) != "few_positions":
        repeats = torch.cuda.get_device_properties(x.device).L2_cache_size // x.nbytes + 1
    x = torch.cat([x] * repeats)
    if is_expert or (job.layer and job.layer.channels_last):
        x = channels_last(x)
        module._apply(channels_last)
    found: dict[str, Call] = {"forward": partial(infer, module, x)}
    if x.is_floating_point() and (job.layer or job.name in networks.TRAINED):
        grad = torch.randn_like(infer(module, x)[0])
        found["training"] = partial(train, module, x.detach().requires_grad_(), grad)
    return found


@contextlib.contextmanager
def setting(contender: str) -> Iterator[None]:
    if contender != "ours":
        yield
        return
    with tpe.enable(), tpe.tune():
        yield


def sample(call: Callable[[], object], count: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def race(calls: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """The median seconds of contenders that take turns, once each has chosen its kernels."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    counts = dict.fromkeys(calls, 1)
    for _ in range(2 + ROUNDS):
        for name, call in calls.items():
            with setting(name):
                samples[name].append(sample(call, counts[name], device))
            counts[name] = min(int(BURST_SECONDS / samples[name][-1]) + 1, MOST_IN_BURST)
    return {name: statistics.median(seconds[2:]) for name, seconds in samples.items()}


def time_expert(job: Job, options: Any) -> dict[str, float]:
    torch.backends.cudnn.benchmark = True
    return race({**passes(job, options, is_expert=True)}, options.device)


def check(job: Job, call: Call) -> None:
    """Compares all results as one vector, with room for TF32 and for a model's many roundings."""
    expected = call()
    with setting("ours"):
        call()
        actual = call()
    limit = (2e-2 if expected[0].element_size() == 2 else 2e-3) * (1 if job.layer else 10)
    ours, stock = (torch.cat([t.flatten().float() for t in each]) for each in (actual, expected))
    error = (ours - stock).norm() / stock.norm()
    if not error < limit:
        raise ArithmeticError(f"our result is off by {error:.2g}")


def kernels_of(call: Call) -> str:
    """The CUDA kernels that tuning has chosen. Where there are none, stock made the whole call."""
    if not cuda.IS_LOADED:
        return ""
    torch.ops._torch_pad_ext.cuda_algorithms_run()
    with setting("ours"):
        call()
    return bytes(torch.ops._torch_pad_ext.cuda_algorithms_run()).decode().strip()


def rows(job: Job, options: Any, experts: ProcessPoolExecutor) -> Iterator[Row]:
    found = passes(job, options)
    expert = experts.submit(time_expert, job, options).result()
    for step, call in found.items():
        check(job, call)
        calls: dict[str, Callable[[], object]] = {"stock": call, "ours": call}
        if job.family == "pad" and step == "forward":
            calls["copy"] = call()[0].clone
        yield Row(
            job, step, race(calls, options.device) | {"expert": expert[step]}, kernels_of(call)
        )


def parse() -> tuple[Any, list[Job]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--kinds", nargs="+", choices=KINDS, default=KINDS)
    add("--only", nargs="+", metavar="NAME", help="the layers and models to time")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--batch", type=int, default=8, help="how many times a model's input is repeated")
    add("--seconds", type=float, default=float("inf"), help="after which no more rows start")
    add("--device", type=torch.device, default="cuda", help="cpu is a dry run")
    options = parser.parse_args()
    modes = "reflect", "replicate"  # The pads that `enable` reaches.
    listed = {
        "pads": [Job(layer.name, layer, mode) for layer in pad_layers() for mode in modes],
        "transposed": [Job(layer.name, layer) for layer in conv_layers()],
        "plain": [Job(layer.name, layer) for layer in conv_layers(transposed=False)],
        "models": [Job(name) for name in networks.BUILDERS],
    }
    # The kinds take turns, so that a run that is cut short has some of each.
    turns = itertools.zip_longest(*(listed[kind] for kind in options.kinds))
    jobs = [job for turn in turns for job in turn if job]
    if unknown := set(options.only or ()) - {job.name for job in jobs}:
        parser.error(f"--only takes the names of layers and models, got {sorted(unknown)}")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    return options, [job for job in jobs if options.only is None or job.name in options.only]


def summarise(table: list[Row]) -> None:
    print("\n| Family | Pass | Rows | Met | To stock | To expert |\n|---|---|--:|--:|--:|--:|")
    for family, step in sorted({(row.job.family, row.step) for row in table}):
        own = [row for row in table if (row.job.family, row.step) == (family, step)]
        stock, expert = (
            statistics.geometric_mean(row.speedup(who) for row in own)
            for who in ("stock", "expert")
        )
        met = sum(row.met for row in own)
        print(f"| {family} | {step} | {len(own)} | {met} | {stock:.2f}x | {expert:.2f}x |")


def main() -> None:
    options, jobs = parse()
    deadline, device = time.monotonic() + options.seconds, options.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "A dry run"
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{name}, {versions}, {options.dtype}\n")
    print(f"| {COLUMNS} |", "|---" * len(COLUMNS.split("|")) + "|", sep="\n", flush=True)
    table, skipped, failures = [], [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as experts:
        for job in jobs:
            if time.monotonic() > deadline:
                skipped.append(f"{job} (no time)")
                continue
            try:
                for row in rows(job, options, experts):
                    print(row, flush=True)
                    table.append(row)
            except ImportError as error:
                skipped.append(f"{job} (needs {error.name})")
            except (ArithmeticError, RuntimeError) as error:  # One visit should show every row.
                failures.append(f"FAILED {job}: {error}")
    summarise(table)
    print(f"\nSkipped: {'; '.join(skipped) or 'nothing'}.")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
