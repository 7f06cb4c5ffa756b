"""Seeded cases for the raw operators. The same seed and count always give the same cases."""

import math
import random
from dataclasses import dataclass, replace

import oracle
import torch

CONSTANT, REFLECT, SYMMETRIC, REPLICATE, CIRCULAR = range(5)
LAYOUTS = ("contiguous", "channels_last", "sliced", "permuted", "expanded")
FAMILIES = ("overlap", "tile", "depthwise", "few_outputs", "few_positions", "general")
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def laid_out(tensor, layout):
    """A tensor of the same shape with other strides. Only "expanded" changes values."""
    rank = tensor.dim()
    if layout == "contiguous" or rank == 0 or tensor.numel() == 0:
        return tensor
    if layout == "expanded":
        return tensor[:1].expand(tensor.shape)
    if layout == "sliced":  # Off the allocator's alignment, with gaps between elements and rows.
        room = tensor.new_zeros((*tensor.shape[:-1], 2 * tensor.shape[-1] + 3))
        return room[..., 1:-2:2].copy_(tensor)
    order = [0, *range(2, rank), 1] if layout == "channels_last" and rank > 1 else range(rank)[::-1]
    return torch.empty_permuted(
        tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def random_tensor(shape, seed, dtype=torch.float32, device="cpu", layout="contiguous"):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=wide)
    else:
        values = torch.randint(2 if dtype == torch.bool else 128, shape, generator=generator)
    return laid_out(values.to(dtype).to(device), layout)


def is_valid_pad(size, before, after, mode):
    kept, padded = size + min(before, 0) + min(after, 0), size + before + after
    if mode == CONSTANT:
        return kept >= 0
    if mode == CIRCULAR:
        return kept > 0 or (kept == 0 and padded == 0)
    return padded == 0 or (padded > 0 and size > 0)


@dataclass(frozen=True)
class PadCase:
    shape: tuple
    widths: tuple
    modes: tuple
    layout: str = "contiguous"
    seed: int = 0

    @property
    def padded_shape(self):
        added = [sum(self.widths[2 * p : 2 * p + 2]) for p in range(len(self.shape))]
        return tuple(size + more for size, more in zip(self.shape, added[::-1], strict=True))

    def input(self, dtype=torch.float32, device="cpu"):
        return random_tensor(self.shape, self.seed, dtype, device, self.layout)

    def grad(self, dtype=torch.float32, device="cpu"):
        return random_tensor(self.padded_shape, self.seed + 1, dtype, device, self.layout)


def pad_cases(count, seed=0):
    """Ranks 1 to 6, rows around the vector widths, crops, over-wide pads and mixed modes."""
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        rank = rng.choice([1, 2, 3, 4, 4, 4, 5, 6])
        shape = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(rank)]
        shape[rng.choice([-1, -1, rng.randrange(rank)])] = rng.choice([1, 3, 7, 8, 16, 17, 33, 70])
        pairs = rng.randint(1, rank)
        modes = [rng.randrange(5) for _ in range(pairs)]
        if rng.random() < 0.6:
            modes = modes[:1] * pairs
        widths = [rng.choice([0, 0, 1, 1, 1, 2, 3, 4, -1, -2, 9, 20]) for _ in range(2 * pairs)]
        case = PadCase(
            tuple(shape), tuple(widths), tuple(modes), rng.choice(LAYOUTS), rng.randrange(2**31)
        )
        axes = zip(shape[::-1], widths[::2], widths[1::2], modes, strict=False)
        if all(is_valid_pad(*axis) for axis in axes) and math.prod(case.padded_shape) <= 50_000:
            cases.append(case)
    return cases


@dataclass(frozen=True)
class ConvCase:
    """`in_channels` and `out_channels` are those of one group."""

    batch: int
    groups: int
    in_channels: int
    out_channels: int
    size: tuple
    kernel: tuple
    output_size: tuple
    stride: tuple
    offset: tuple
    dilation: tuple
    modes: tuple
    bias: bool = True
    layouts: tuple = ("contiguous",) * 3  # Of x, w and y.
    seed: int = 0

    @property
    def geometry(self):
        return self.stride, self.offset, self.dilation, self.groups, self.modes

    def tensors(self, dtype=torch.float32, device="cpu"):
        """Random x, w, bias (or None) and y."""
        inputs, outputs = self.groups * self.in_channels, self.groups * self.out_channels
        shapes = (
            (self.batch, inputs, *self.size),
            (inputs, self.out_channels, *self.kernel),
            (self.batch, outputs, *self.output_size),
        )
        x, w, y = (
            random_tensor(shape, self.seed + n, dtype, device, layout)
            for n, (shape, layout) in enumerate(zip(shapes, self.layouts, strict=True))
        )
        bias = random_tensor((outputs,), self.seed + 3, dtype, device, self.layouts[1])
        return x, w, bias if self.bias else None, y

    def calls(self, dtype=torch.float32, device="cpu"):
        """The arguments of each of the three operators, by its name."""
        x, w, bias, y = self.tensors(dtype, device)
        return {
            "conv_transpose": (x, w, bias, self.output_size, *self.geometry),
            "conv": (y, w, self.size, *self.geometry),
            "conv_weight": (x, y, self.bias, self.kernel, *self.geometry),
        }


def _conv_axis(rng, family, rank, mode):
    stride = rng.choice([1, 2, 2, 2, 3, 4] if rank > 1 else [1, 2, 2, 3, 4, 5, 8])
    kernel = rng.choice([stride + 1, 2 * stride, 2 * stride, 2 * stride + 1, rng.randint(1, 7)])
    dilation = rng.choice([1, 1, 2, 3]) if family in ("general", "depthwise") else 1
    sizes = {1: [1, 2, 5, 8, 17, 33, 50, 130], 2: [1, 2, 3, 7, 9, 18], 3: [1, 2, 3, 5, 9]}
    size = rng.choice([1, 1, 2] if family == "few_positions" else sizes.get(rank, [1, 2, 3]))
    kernel = stride if family == "tile" else kernel
    span = (kernel - 1) * dilation
    before, after = (rng.choice([0, rng.randint(0, span), rng.randint(-3, span + 3)]) for _ in "ab")
    if rng.random() < 0.4:
        before = after = max(span + 1 - stride, 0) // 2
    outputs = (size - 1) * stride + span + 1 - before - after
    return size, kernel, max(outputs, 1), stride, before, dilation, mode


def conv_cases(count, seed=0, family=None):
    """Ranks 1 to 4, signed offsets, free output sizes, every mode and layout, and no empty tensor.

    `family` is one of `FAMILIES`; by default they take turns.
    """
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        kind = family or FAMILIES[len(cases) % len(FAMILIES)]
        rank = rng.choice([1, 1, 1, 2, 2, 2, 3, 4])
        groups = rng.choice([1, 1, 1, 2, 3])
        channels = [rng.choice([1, 2, 3, 5, 8, 16, 17, 24, 35]) for _ in range(2)]
        if kind == "depthwise":
            groups, channels = rng.choice([1, 2, 3, 8, 17, 35]), [1, rng.choice([1, 1, 1, 2])]
        elif kind == "few_outputs":
            channels[1] = rng.randint(1, 3)
        extends = rng.random() < 0.35
        axes = [_conv_axis(rng, kind, rank, rng.randrange(5) * extends) for _ in range(rank)]
        layouts = [rng.choice(LAYOUTS[:2])] * 3 if rng.random() < 0.6 else rng.choices(LAYOUTS, k=3)
        case = ConvCase(
            rng.choice([1, 1, 2, 3]),
            groups,
            *channels,
            *zip(*axes, strict=True),
            rng.random() < 0.7,
            tuple(layouts),
            rng.randrange(2**31),
        )
        taps, outputs = math.prod(case.kernel), math.prod(case.output_size)
        products = case.batch * groups * math.prod(channels) * taps * math.prod(case.size)
        if taps <= 150 and products <= 2_000_000 and outputs * groups * channels[1] <= 100_000:
            cases.append(case)
    return cases


def check_conv_case(case, dtype=torch.float32, device="cpu", operators=None):
    """Holds the three operators to the oracle. `operators` has them as attributes."""
    for name, arguments in case.calls(dtype, device).items():
        actual = getattr(operators or torch.ops.torch_pad_ext, name)(*arguments)
        expected = getattr(oracle, name)(*arguments)
        if name != "conv_weight":
            actual, expected = [actual], [expected]
        try:
            for tensor, array in zip(actual, expected, strict=True):
                assert tensor.dtype == dtype
                oracle.assert_close(tensor, array)
        except AssertionError as error:
            raise AssertionError(f"{name} in {dtype} on {case}") from error


LAST = ("channels_last",) * 3


def layer(batch, groups, inputs, outputs, size, kernel, stride, offset, **options):
    rank = len(size)
    output = tuple((length - 1) * stride + kernel - 2 * offset for length in size)
    lists = (kernel,) * rank, output, (stride,) * rank, (offset,) * rank, (1,) * rank
    return ConvCase(batch, groups, inputs, outputs, size, *lists, (0,) * rank, **options)


def family_for(algorithm):
    """The family of `conv_cases` that an algorithm takes, or None for all."""
    return "depthwise" if algorithm.startswith(("depthwise", "small_groups")) else None


def suited(algorithm, case):
    """The case, changed as far as an algorithm that takes few needs."""
    options = {"bias": case.bias, "seed": case.seed}
    channels = case.in_channels, case.out_channels
    if algorithm in ("depthwise_pixels", "small_groups"):
        members = 1 if algorithm == "depthwise_pixels" else (2, 2, 4, 8)[case.seed % 4]
        groups = (16 + case.seed % 21) // members
        return replace(case, layouts=LAST, groups=groups, in_channels=members, out_channels=members)
    if algorithm == "pixel_gemm":
        inputs, outputs = (max(count, 2) for count in channels)
        modes = (0,) * len(case.size)
        # A source of a few channels may lie in planes.
        x, y = ("contiguous" if n < 4 and case.seed % 2 else LAST[0] for n in (inputs, outputs))
        layouts = x, LAST[1], y
        return replace(case, layouts=layouts, modes=modes, in_channels=inputs, out_channels=outputs)
    if algorithm == "matrix_vector":
        size = (*[1] * (len(case.size) - 1), 1 + case.seed % 5)
        return layer(
            case.batch, 1, *(3 * n for n in channels), size, 1, 1, 0, layouts=LAST, **options
        )
    if algorithm != "pointwise":
        return case
    size = *case.size[:-1], case.size[-1] + 16
    return layer(case.batch, case.groups, *channels, size, 1, 1, 0, **options)
