"""Times pads and convolutions on a GPU, against stock eager and stock compiled.

    python -m benchmarks.gpu [--only NAME ...] [--modes MODE ...] [--dtype DTYPE] [--tf32]

Each batch is grown until the input is larger than L2, except for layers of few positions, which
would stop being that. L2 is also flushed before each timed call. The flush keeps the GPU busy while
the call is queued, so these are times of the GPU and leave out those of Python.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_pad_ext as tpe

from .workloads import ConvLayer, PadLayer, channels_last, conv_layers, pad_layers

DEVICE = "cuda"
ROUNDS = 9
# Of an H100: a pad's share of a copy's bandwidth, and the least speed-ups over stock.
PAD_TARGET, DEPTHWISE_TARGET, ROW_TARGET = 0.85, 3.0, 0.95

COLUMNS = "Layer | Pass | Kernels | Ours, us | Eager, us | Compiled, us | Speed-up | Copy | Target"

Function = Callable[[Tensor], Tensor]


@dataclass
class Row:
    name: str
    step: str
    kernels: str
    micros: dict[str, float]
    target: float = ROW_TARGET

    @property
    def speedup(self) -> float:
        return min(self.micros["eager"], self.micros["compiled"]) / self.micros["ours"]

    @property
    def share_of_copy(self) -> float | None:
        return self.micros["copy"] / self.micros["ours"] if "copy" in self.micros else None

    @property
    def met(self) -> bool:
        return self.speedup >= self.target and (self.share_of_copy or 1) >= PAD_TARGET

    def __str__(self) -> str:
        times = [f"{self.micros[name]:.1f}" for name in ("ours", "eager", "compiled")]
        share = f"{self.share_of_copy:.0%}" if self.share_of_copy else ""
        cells = [self.name, self.step, self.kernels, *times, f"{self.speedup:.2f}x", share]
        return f"| {' | '.join(cells)} | {'met' if self.met else 'MISSED'} |"


class Timer:
    def __init__(self) -> None:
        self.l2_bytes: int = torch.cuda.get_device_properties(DEVICE).L2_cache_size
        self.filler = torch.ones(self.l2_bytes, device=DEVICE)

    def past_l2(self, tensor: Tensor) -> Tensor:
        """The tensor with its batch repeated until it no longer fits in L2."""
        return torch.cat([tensor] * (self.l2_bytes // tensor.nbytes + 1))

    def time(self, call: Callable[[], Any]) -> tuple[float, Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(16):  # Reading leaves no dirty lines for the timed call to write back.
            self.filler.sum()
        start.record()
        result = call()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end), result

    def race(
        self, ours: Function, stock: Function, inputs: Sequence[Tensor], with_copy: bool = False
    ) -> Iterator[tuple[str, dict[str, float]]]:
        """The median microseconds of each contender, for each pass. `inputs[0]` is the argument."""
        torch.compiler.reset()
        contenders = {"ours": ours, "eager": stock, "compiled": torch.compile(stock)}
        x, expected = inputs[0], stock(inputs[0])
        grad = torch.randn_like(expected) if x.requires_grad else None
        check(ours(x), expected, inputs, grad)
        copied = torch.empty((x.nbytes + expected.nbytes) // 2, dtype=torch.uint8, device=DEVICE)

        samples: dict[str, dict[str, list[float]]] = {"forward": {}, "backward": {}}
        for _ in range(1 + ROUNDS):
            for name, function in contenders.items():
                micros, y = self.time(partial(function, x))
                samples["forward"].setdefault(name, []).append(micros)
                if grad is not None:
                    micros, _ = self.time(partial(torch.autograd.grad, y, inputs, grad))
                    samples["backward"].setdefault(name, []).append(micros)
            for times in samples.values():
                if with_copy and times:
                    times.setdefault("copy", []).append(self.time(copied.clone)[0])
        for step, times in samples.items():
            if times:  # The first round compiles and tunes.
                yield step, {name: statistics.median(ts[1:]) for name, ts in times.items()}


def check(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor], grad: Tensor | None) -> None:
    """Compares whole tensors, with room for TF32 and for stock's sums in half types."""
    pairs = [(actual, expected)]
    if grad is not None:
        gradients = (torch.autograd.grad(y, inputs, grad) for y in (actual, expected))
        pairs += zip(*gradients, strict=True)
    for ours, stock in pairs:
        error = (ours.float() - stock.float()).norm() / stock.float().norm()
        if not error < (2e-2 if ours.element_size() == 2 else 2e-3):
            raise RuntimeError(f"a result of shape {list(ours.shape)} is off by {error:.2g}")


def pad_rows(timer: Timer, layer: PadLayer, mode: str) -> Iterator[Row]:
    x = timer.past_l2(layer.tensor().to(DEVICE))
    x = (channels_last(x) if layer.channels_last else x).requires_grad_(x.is_floating_point())
    ours, stock = (lambda x: tpe.pad(x, layer.pad, mode)), (lambda x: F.pad(x, layer.pad, mode))
    for step, micros in timer.race(ours, stock, [x], with_copy=True):
        yield Row(f"{layer.name}, {mode}", step, "ours", micros)


def conv_rows(timer: Timer, layer: ConvLayer, dtype: torch.dtype) -> Iterator[Row]:
    stock = layer.stock().to(DEVICE, dtype)
    x = torch.randn(layer.input, dtype=dtype, device=DEVICE)
    x = (x if layer.family == "few_positions" else timer.past_l2(x)).requires_grad_()
    weight, bias = stock.parameters()
    options: dict[str, Any] = {"dilation": layer.dilation, "groups": layer.groups}
    if layer.transposed:
        function = partial(tpe.conv_transpose, output_padding=layer.output_padding)
    else:  # The module would also copy its input, which it lets the caller overwrite.
        function = partial(tpe.conv, padding_mode=layer.padding_mode)
    to_cudnn = tpe.explain(layer.ours().to(DEVICE, dtype), x).algorithm == "aten"
    for step, micros in timer.race(
        lambda x: function(x, weight, bias, layer.stride, layer.padding, **options),
        stock,
        [x, weight, bias],
    ):
        target = DEPTHWISE_TARGET if layer.family == "depthwise" else ROW_TARGET
        yield Row(layer.name, step, "cuDNN" if to_cudnn else "ours", micros, target)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the layers of workloads.json on a GPU.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the layers to time")
    modes = ["constant", "reflect", "replicate", "circular"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=["reflect"], help="of pads")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tf32", action="store_true", help="allow TF32, for every contender")
    options = parser.parse_args()
    pads, convolutions = pad_layers(), conv_layers()
    # With zero padding, a plain convolution is stock's own call.
    convolutions += [each for each in conv_layers(transposed=False) if each.padding_mode != "zeros"]
    if unknown := set(options.only or ()) - {layer.name for layer in [*pads, *convolutions]}:
        parser.error(f"--only takes names from workloads.json, got {sorted(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.tf32

    timer, dtype = Timer(), getattr(torch, options.dtype)
    jobs = [(layer, pad_rows(timer, layer, mode)) for layer in pads for mode in options.modes]
    jobs += [(layer, conv_rows(timer, layer, dtype)) for layer in convolutions]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TF32 {options.tf32}\n")
    print(f"| {COLUMNS} |", "|---" * len(COLUMNS.split("|")) + "|", sep="\n")
    rows = []
    for layer, job in jobs:
        if options.only is None or layer.name in options.only:
            for row in job:
                print(row, flush=True)
                rows.append(row)
    print(f"\n{sum(row.met for row in rows)} of {len(rows)} rows meet the targets for an H100.")
    if speedups := [row.speedup for row in rows if row.kernels == "ours"]:
        print(f"Geometric mean speed-up of our kernels: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
