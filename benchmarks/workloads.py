"""The layers that the benchmarks time: samples of real models, and seeded random ones."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_pad_ext as tpe

Sizes = int | list[int]


def channels_last(tensor: Tensor) -> Tensor:
    """The same values in channels-last strides, where the rank has that format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


class _StockPad(nn.Module):
    def __init__(self, pairs: list[list[int]], mode: str) -> None:
        super().__init__()
        self.widths = [width for pair in reversed(pairs) for width in pair]
        self.mode = "constant" if mode == "zeros" else mode

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.widths, self.mode)


@dataclass(frozen=True)
class ConvLayer:
    name: str
    family: str
    source: str
    input: list[int]
    out_channels: int
    kernel: Sizes
    stride: Sizes
    padding: int | list[list[int]]
    output_padding: Sizes = 0
    groups: int = 1
    dilation: Sizes = 1
    padding_mode: str = "zeros"
    transposed: bool = True

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def pairs(self) -> list[list[int]]:
        """The padding before and after each axis."""
        return self.padding if isinstance(self.padding, list) else [[self.padding] * 2] * self.rank

    def per_axis(self, sizes: Sizes) -> list[int]:
        return sizes if isinstance(sizes, list) else [sizes] * self.rank

    def __str__(self) -> str:
        """Its name, and for a seeded layer, which no file lists, its geometry."""
        if self.source != "seeded":
            return self.name
        return (
            f"{self.name}: {self.input} to {self.out_channels}, k{self.kernel} s{self.stride} "
            f"d{self.dilation} g{self.groups}, {self.padding_mode} {self.pairs[0]}"
        )

    def _build(self, library: Any, padding: Any, mode: str) -> nn.Module:
        """The weights are seeded, so every form of a layer has the same."""
        torch.manual_seed(0)
        kind = getattr(library, f"Conv{'Transpose' * self.transposed}{self.rank}d")
        options = {"groups": self.groups, "dilation": self.dilation, "padding_mode": mode}
        if self.transposed:
            options["output_padding"] = self.output_padding
        layer: nn.Module = kind(
            self.input[1], self.out_channels, self.kernel, self.stride, padding, **options
        )
        return layer

    def ours(self) -> nn.Module:
        return self._build(tpe, self.padding, self.padding_mode)

    def stock(self) -> nn.Module:
        """The stock layer, after the `F.pad` that it needs for uneven widths."""
        if all(before == after for before, after in self.pairs):
            return self._build(nn, [before for before, _ in self.pairs], self.padding_mode)
        return nn.Sequential(_StockPad(self.pairs, self.padding_mode), self._build(nn, 0, "zeros"))

    @property
    def output_size(self) -> list[int]:
        lists = map(self.per_axis, (self.kernel, self.stride, self.dilation, self.output_padding))
        return [
            (size - 1) * stride + dilation * (taps - 1) + 1 - sum(pair) + extra
            if self.transposed
            else (size + sum(pair) - dilation * (taps - 1) - 1) // stride + 1
            for size, pair, taps, stride, dilation, extra in zip(
                self.input[2:], self.pairs, *lists, strict=True
            )
        ]

    @property
    def flops(self) -> int:
        """Of the direct sum."""
        batch, inputs, *size = self.input
        positions = batch * math.prod(size if self.transposed else self.output_size)
        taps = math.prod(self.per_axis(self.kernel))
        return 2 * positions * taps * inputs * self.out_channels // self.groups


@dataclass(frozen=True)
class PadLayer:
    name: str
    source: str
    input: list[int]
    pad: list[int]
    dtype: str
    channels_last: bool

    def tensor(self) -> Tensor:
        torch.manual_seed(0)
        values = (torch.rand(self.input) * 255).to(getattr(torch, self.dtype))
        return channels_last(values) if self.channels_last else values


def _listed(kind: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())[kind]
    return rows


def conv_layers(transposed: bool = True) -> list[ConvLayer]:
    rows = _listed("conv_transpose" if transposed else "conv")
    return [ConvLayer(**row, transposed=transposed) for row in rows]


def pad_layers() -> list[PadLayer]:
    return [PadLayer(**row) for row in _listed("pad")]


def _between(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _channels(rng: random.Random, family: str) -> tuple[int, int, int]:
    """The inputs, outputs and groups."""
    inputs, outputs = (
        _between(rng, 8, 512) if rng.random() < 0.5 else 2 ** rng.randint(4, 9) for _ in range(2)
    )
    if family == "depthwise":
        return inputs, inputs, inputs
    if family == "grouped":
        groups = rng.choice([2, 4, 8, 16])
        return groups * max(inputs // groups, 2), groups * max(outputs // groups, 2), groups
    if family == "few_inputs":
        return rng.randint(1, 4), outputs, 1
    return inputs, rng.randint(1, 4) if family == "few_outputs" else outputs, 1


def _size(rng: random.Random, rank: int) -> list[int]:
    return [_between(rng, 2, [20000, 200, 40][rank - 1]) for _ in range(rank)]


def _draw_transposed(rng: random.Random, name: str, rank: int) -> ConvLayer:
    family = rng.choice(["dense"] * 5 + ["depthwise", "grouped", "few_outputs"])
    stride = rng.choice([[1, 2, 2, 3, 4, 5, 8], [1, 2, 2, 2, 3, 4], [1, 2, 2]][rank - 1])
    kernel = rng.choice([max(stride, 2), stride + 1, stride + 2, 2 * stride, 2 * stride + 1])
    inputs, outputs, groups = _channels(rng, family)
    size = _size(rng, rank)
    padding = rng.choice([0, (kernel - stride + 1) // 2])
    shape = [rng.choice([1, 1, 2, 4, 16]), inputs, *size]
    return ConvLayer(name, family, "seeded", shape, outputs, kernel, stride, padding, 0, groups)


def _draw_plain(rng: random.Random, name: str, rank: int) -> ConvLayer:
    others = ["strided", "strided", "pointwise", "depthwise", "depthwise", "grouped"]
    family = rng.choice(["dense"] * 6 + others + ["few_inputs", "few_outputs"])
    kernel = rng.choice([[2, 3, 3, 5, 7, 7, 9, 11, 15], [2, 3, 3, 3, 3, 5, 7], [3, 3, 5]][rank - 1])
    stride = dilation = 1
    if family == "pointwise":
        kernel = 1
    elif family == "strided" or (family != "dense" and rng.random() < 0.25):
        stride = rng.choice([[2, 2, 3, 4, 5, 8], [2, 2, 2, 3, 4], [2]][rank - 1])
        kernel = rng.choice([stride, stride + 1, 2 * stride, 2 * stride + 1])
    elif rng.random() < 0.3:
        dilation = rng.choice([[2, 3, 5, 9, 27, 64], [2, 3, 4, 6, 12], [2, 3]][rank - 1])
    inputs, outputs, groups = _channels(rng, family)
    total = max(dilation * (kernel - 1) + 1 - stride, 0)
    pairs = [[(total + 1) // 2] * 2] * rank
    pairs = rng.choice([pairs, pairs, pairs, [[total, 0], *pairs[1:]], [[0, 0]] * rank])
    mode = rng.choice(["zeros"] * 5 + ["reflect", "reflect", "replicate", "circular"])
    # Stock's pads take no more than an axis holds.
    size = [max(each, total + stride) for each in _size(rng, rank)]
    shape = [rng.choice([1, 1, 2, 4, 16]), inputs, *size]
    geometry = kernel, stride, pairs, 0, groups, dilation, mode if pairs[0][0] else "zeros"
    return ConvLayer(name, family, "seeded", shape, outputs, *geometry, transposed=False)


def random_conv_layer(seed: int, transposed: bool = True) -> ConvLayer:
    """A layer of up to 2 GFLOP and 32 MB a tensor, with odd sizes and channel counts."""
    rng, draw = random.Random(seed), _draw_transposed if transposed else _draw_plain
    while True:
        layer = draw(rng, f"random_{seed}", rng.choice([1, 1, 2, 2, 2, 3]))
        outputs = layer.input[0] * layer.out_channels * math.prod(layer.output_size)
        if 1e6 < layer.flops < 2e9 and 4 * max(outputs, math.prod(layer.input)) < 32e6:
            return layer
