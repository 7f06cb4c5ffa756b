"""The private operator that makes a run of layers in one call, and the code that describes the run.

csrc/cpu/network/program.h defines both. The code is an argument like any other, so a compiled graph
that holds it can be cached and needs nothing else from the process that made it.
"""

import array
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._spec.geometry import Geometry, PaddedGeometry, output_size, padded_output_size
from .._spec.neighbours import Activation, Epilogue, Norm
from . import library  # noqa: F401 (it defines the operator)

run_program = torch.ops._torch_pad_ext.run_program.default
_registry = torch.library.Library("_torch_pad_ext", "IMPL")
_registry.impl(run_program, torch.library.fallthrough_kernel, "Autograd")


class Op(enum.IntEnum):
    """In the order of `Step::Kind`."""

    CONV = 0
    MAP = 1
    GROUP_NORM = 2
    LAYER_NORM = 3
    MAX_POOL = 4
    MEAN = 5
    JOIN = 6
    RELAYOUT = 7


@dataclass(eq=False)
class Step:
    """An operand is an earlier step, or anything else that stands for a tensor of the call."""

    op: Op
    input: Any
    epilogue: Epilogue = field(default_factory=Epilogue)
    other: Any = None
    weight: Any = None
    bias: Any = None
    kernel: list[int] = field(default_factory=list)
    geometry: Geometry = field(default_factory=lambda: Geometry([], [], [], [], 1, []))
    transposed: bool = False
    input_slope: float = 1.0
    is_channels_last: bool = False
    is_output: bool = False

    def operands(self) -> list[Any]:
        """In the code's order, with None for those that it lacks."""
        norm, residual, activation = self.epilogue
        rows = *norm[:4], activation.alpha, activation.inv_beta
        return [self.input, self.other, residual, *rows, self.weight, self.bias]


def encode(steps: list[Step]) -> tuple[list[Any], list[int], list[float]]:
    """The operator's arguments."""
    operands = [each for step in steps for each in step.operands() if each is not None]
    tensors = list({id(each): each for each in operands if not isinstance(each, Step)}.values())
    places = {id(None): -1} | {id(each): place for place, each in enumerate([*tensors, *steps])}
    numbers: dict[str, int] = {}  # By their text, which tells -0.0 from 0.0.
    fields = [len(steps)]
    for step in steps:
        norm, _, activation = step.epilogue
        stride, before, after, dilation, groups, modes = step.geometry
        fields += step.op, step.is_channels_last, step.is_output
        fields += [places[id(each)] for each in step.operands()]
        for number in norm.eps, norm.factor, step.input_slope, activation.first, activation.second:
            fields.append(numbers.setdefault(repr(float(number)), len(numbers)))
        fields += activation.kind, step.transposed, groups, len(step.kernel)
        fields += *step.kernel, *stride, *dilation, *before, *after, *modes
    data = bytearray()
    for value in fields:
        bits = 2 * value if value >= 0 else 2 * ~value + 1
        while bits > 127:
            data.append(bits & 127 | 128)
            bits >>= 7
        data.append(bits)
    return tensors, array.array("q", data + bytes(-len(data) % 8)).tolist(), [*map(float, numbers)]


def _fields(code: list[int]) -> Iterator[int]:
    bits = shift = 0
    for byte in array.array("q", code).tobytes():
        bits, shift = bits | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield ~(bits >> 1) if bits & 1 else bits >> 1
            bits = shift = 0


def decode(tensors: list[Any], code: list[int], numbers: list[float]) -> list[Step]:
    fields, values = _fields(code), list(tensors)

    def take(count: int) -> list[Any]:
        return [next(fields) for _ in range(count)]

    for _ in range(next(fields)):
        op, is_channels_last, is_output = take(3)
        operands = [None if place < 0 else values[place] for place in take(11)]
        input, other, residual, scale, shift, mean, variance, *snake, weight, bias = operands
        eps, factor, slope, first, second = [numbers[place] for place in take(5)]
        kind, transposed, groups, rank = take(4)
        kernel, stride, dilation, before, after, modes = [take(rank) for _ in range(6)]
        norm = Norm(scale, shift, mean, variance, eps, factor)
        epilogue = Epilogue(norm, residual, Activation(kind, first, second, *snake))
        geometry = Geometry(stride, before, after, dilation, groups, modes)
        layer = weight, bias, kernel, geometry, bool(transposed), slope
        values.append(Step(Op(op), input, epilogue, other, *layer, is_channels_last, is_output))
    return values[len(tensors) :]


def shapes(steps: list[Step]) -> Iterator[tuple[Step, list[Any], list[Any]]]:
    """Each step of a decoded program, with the shapes of its input and its result."""
    known: dict[Step, list[Any]] = {}

    def shape(value: Any) -> list[Any]:
        return known[value] if isinstance(value, Step) else list(getattr(value, "shape", value))

    for step in steps:
        batch, channels, *sizes = given = shape(step.input)
        if step.op is Op.CONV:
            first, second = shape(step.weight)[:2]
            channels = second * step.geometry.groups if step.transposed else first
        elif step.op is Op.JOIN:
            channels = channels + shape(step.other)[1]
        elif step.op is Op.MEAN:
            sizes = [1] * len(sizes)
        if step.transposed:
            sizes = output_size(given, [0, 0, *step.kernel], step.geometry)
        elif step.kernel:
            geometry = PaddedGeometry(*step.geometry, "")
            sizes = padded_output_size(given, [0, 0, *step.kernel], geometry)
        known[step] = [batch, channels, *sizes]
        yield step, given, known[step]


@torch.library.register_fake(run_program)
def _fake(tensors: list[Tensor], code: list[int], numbers: list[float]) -> list[Tensor]:
    outputs = []
    like: dict[Step, Tensor] = {}  # The given tensor whose dtype each result has.
    for step, _, shape in shapes(decode(tensors, code, numbers)):
        like[step] = like[step.input] if isinstance(step.input, Step) else step.input
        if step.is_output:
            batch, channels, *sizes = range(len(shape))
            order = (
                [batch, *sizes, channels] if step.is_channels_last else [batch, channels, *sizes]
            )
            outputs.append(torch.empty_permuted(shape, order, dtype=like[step].dtype, device="cpu"))
    return outputs
