"""Checks `report`'s advice on ten small models, against a race of all the routes.

python -m benchmarks.advice [MODEL...]

The line that `report` gives is run as a user would paste it.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe

from .timing import keep_heap_warm, race

Workload = tuple[nn.Module, Tensor]
LINES = {
    "stock": "",
    "enable": "tpe.enable()",
    "tune": "tpe.enable(); tpe.tune()",
    "convert": "tpe.convert(model, convolutions=True)",
    "freeze": "model = tpe.freeze(model)",
    "both": "model = tpe.freeze(model); tpe.enable()",
    "backend": 'model = tpe.freeze(model); model = torch.compile(model, backend="torch_pad_ext")',
}


def _normed(inputs: int, outputs: int, kernel: int, **keywords: Any) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **keywords)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU6()]


def dense() -> Workload:
    return nn.Sequential(*_normed(64, 64, 3), *_normed(64, 64, 3)), torch.randn(1, 64, 48, 48)


def mobile() -> Workload:
    layers = *_normed(24, 144, 1), *_normed(144, 144, 3, groups=144), nn.Conv2d(144, 24, 1)
    return nn.Sequential(*layers), torch.randn(1, 24, 56, 56)


def vocoder() -> Workload:
    up, act = nn.ConvTranspose1d(128, 64, 16, 8, 4), nn.LeakyReLU(0.1)
    dilated = nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 64, 7, dilation=3))
    return nn.Sequential(up, act, dilated, act, nn.Conv1d(64, 1, 7)), torch.randn(1, 128, 400)


def volume() -> Workload:
    layers = nn.Conv3d(16, 32, 3, padding=1), nn.ReLU(), nn.ConvTranspose3d(32, 8, 2, 2)
    return nn.Sequential(*layers), torch.randn(1, 16, 16, 16, 16)


def periodic() -> Workload:
    layers = [nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular") for _ in range(3)]
    return nn.Sequential(*layers), torch.randn(1, 8, 128, 128)


def deep() -> Workload:
    return nn.Sequential(*_normed(512, 512, 3), *_normed(512, 512, 1)), torch.randn(1, 512, 7, 7)


def tiny() -> Workload:
    return nn.Sequential(nn.Conv1d(4, 4, 3), nn.Tanh(), nn.Conv1d(4, 4, 3)), torch.randn(1, 4, 32)


def patches() -> Workload:
    head = nn.Linear(196, 2048), nn.ReLU(), nn.Linear(2048, 196)
    return nn.Sequential(nn.Conv2d(3, 192, 8, 8), nn.Flatten(2), *head), torch.randn(1, 3, 112, 112)


def traced() -> Workload:
    model, input = dense()
    return torch.jit.trace(model.eval(), input), input


def quantized() -> Workload:
    kinds = torch.ao.nn.quantized
    layers = kinds.Quantize(0.05, 64, torch.quint8), kinds.Conv2d(64, 64, 3), kinds.DeQuantize()
    return nn.Sequential(*layers), torch.randn(1, 64, 64, 64)


MODELS = dense, mobile, vocoder, volume, periodic, deep, tiny, patches, traced, quantized


def _pasted(line: str, model: nn.Module, input: Tensor) -> tuple[Callable[[], Any], bool, bool]:
    """The model's call after `line`, and whether that has enabled and tuned."""
    names = {"torch": torch, "tpe": tpe, "model": copy.deepcopy(model)}
    with tpe.disable(), tpe.tune(False):
        exec(line, names)
    return partial(names["model"], input), "enable" in line, "tune" in line


@torch.no_grad()
def check(make: Callable[[], Workload]) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, input = make()
    result = tpe.report(model.eval(), input)
    named = {line: name for name, line in LINES.items()}
    advice = named.get(result.line or "", "advice")
    lines = LINES | {advice: result.line or ""}
    if isinstance(model, torch.jit.ScriptModule):
        del lines["backend"]
    routes = {name: _pasted(line, model, input) for name, line in lines.items()}

    def setting(name: str) -> ExitStack:
        _, enables, tunes = routes[name]
        stack = ExitStack()
        stack.enter_context(tpe.enable() if enables else tpe.disable())
        stack.enter_context(tpe.tune(tunes))
        return stack

    for name, (call, *_) in routes.items():
        with setting(name):
            call(), call()
    times = race({name: route[0] for name, route in routes.items()}, 1.5, 25, setting=setting)
    best = min(times, key=times.__getitem__)
    ratios = f"{times[advice] / times[best]:.2f} | {times['stock'] / times[advice]:.2f}x"
    print(f"| {make.__name__} | {result.route} | {best} | {ratios} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    keep_heap_warm()
    print("| Model | Advice | Fastest | Its time over the fastest's | Against stock |")
    print("|---|---|---|--:|--:|")
    for each in MODELS:
        if each.__name__ in (sys.argv[1:] or [each.__name__]):
            check(each)
