"""Seeded data on which a sum's error shows if it follows anything but its own terms.

Nothing here uses the package. The answers and the bounds come from stock's layers in float64.
"""

import copy
import math
import random

import torch
from torch import nn

TOLERANCE = 1e-4
KINDS = "holes", "mask", "fill", "silence", "loud", "sparse", "dead", "spike", "ordinary"


def _block(rng, shape):
    """A box of positions, in every channel."""
    chosen = torch.zeros(shape[0], 1, *shape[2:], dtype=torch.bool)
    starts = [rng.choice([0, rng.randrange(size)]) for size in shape[2:]]
    spans = [
        slice(a, a + rng.randint(1, max(2 * n // 3, 1)))
        for a, n in zip(starts, shape[2:], strict=True)
    ]
    chosen[(slice(None), slice(None), *spans)] = True
    return chosen


def tensor(rng, kind, shape):
    values = torch.randn(shape)
    values = rng.choice([values, values, values.relu(), values.abs() + 1])
    positions = torch.rand(shape[0], 1, *shape[2:])
    if kind == "holes":
        return values * (positions < rng.choice([0.01, 0.1, 0.5]))
    if kind == "mask":
        return values * _block(rng, shape)
    if kind == "fill":
        fill = rng.choice([-1, 1]) * 10 ** rng.choice([4, 4, 5, 9, 20, 37])
        some = torch.rand(shape[1], *[1] * len(shape[2:])) < rng.choice([0.1, 1, 1])
        return values.masked_fill(_block(rng, shape) & some, float(fill))
    if kind == "silence":
        return values * ~_block(rng, shape)
    if kind == "loud":
        loud = rng.choice([_block(rng, shape), positions < 0.02])
        return values * torch.where(loud, 2 ** rng.uniform(4, rng.choice([9, 30])), 1)
    if kind == "sparse":
        return values * (torch.rand(shape) < rng.choice([0.002, 0.03]))
    if kind == "spike":
        values.view(-1)[rng.randrange(values.numel())] = 10.0 ** rng.choice([3, 5, 6, 9, 20])
    if kind == "dead":  # A few channels are zero nearly everywhere, as behind a ReLU.
        alive = torch.rand(shape[1], *[1] * len(shape[2:])) < 0.85
        return values * (alive | (torch.rand(shape) < 3 / positions.numel()))
    return values


def layer(rng, rank, transposed, channels):
    """One that Winograd's schemes can take, and its input's shape."""
    kernel, stride, dilation = rng.choice(
        [(3, 1, 1), (3, 1, 1), (3, 1, 2), (4, 2, 1), (5, 1, 1), (7, 1, 1), (11, 1, 3), (6, 2, 1)][
            : [8, 6, 4][rank - 1]
        ]
    )
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    padding = rng.choice([0, 1, dilation * (kernel // 2)])
    made = kind(*rng.choices(channels, k=2), kernel, stride, padding, dilation=dilation)
    size = [rng.randint(*[(300, 500), (22, 33), (9, 11)][rank - 1]) for _ in range(rank)]
    return made, (rng.choice([1, 2]), made.in_channels, *size)


def case(seed, channels):
    """A layer, its input, and its output's gradient."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    made, shape = layer(rng, 1 + seed % 3, seed % 2 == 1, channels)
    kind = KINDS[seed // 3 % len(KINDS)]
    x = tensor(rng, kind, shape)
    reach = _pass(made, x.abs().amax(1, True), torch.ones(1, 1, *made.kernel_size))
    shape = shape[0], made.out_channels, *reach.shape[2:]
    grad = tensor(rng, rng.choice([kind, rng.choice(KINDS)]), shape)
    if rng.random() < 0.5:  # The loss leaves out whatever the loudest inputs reach.
        grad = grad * (reach < x.abs().max() / 2)
    if rng.random() < 0.3 and x.dim() > 3:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        made, x = made.to(memory_format=layout), x.contiguous(memory_format=layout)
    return made, x, grad


def _pass(layer, x, weight):
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
    return torch.convolution(x, weight, None, *geometry, 1)


def step(model, x, grad):
    """The output, and the gradients of the input and the weight."""
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, [x, model.weight], grad.to(y.dtype))


def _window_peaks(layer, x, grad):
    """For each output, and each element of the input's gradient. One-hot weights part the taps."""
    taps = math.prod(layer.kernel_size)
    apart = torch.eye(taps, dtype=torch.float64).view(taps, 1, *layer.kernel_size)
    outward, inward = (apart, apart.transpose(0, 1))[:: -1 if layer.transposed else 1]
    probe = x.new_zeros(len(x), taps, *x.shape[2:], requires_grad=True)
    (back,) = torch.autograd.grad(_pass(layer, probe, inward), probe, grad.amax(1, True))
    return _pass(layer, x.amax(1, True), outward).amax(1, True), back.amax(1, True)


class Answers:
    """The right results of `step`, and how far each element may be from them."""

    def __init__(self, layer, x, grad):
        wide, x, grad = copy.deepcopy(layer).double(), x.double(), grad.double()
        self.results = step(wide, x, grad)
        x, grad, weight = x.abs(), grad.abs(), wide.weight.detach().abs()
        spread = [1] * (x.dim() - 2)
        sums = [weight.transpose(0, a).flatten(1).sum(1).view(-1, *spread) for a in (0, 1)]
        of_outputs, of_inputs = sums[:: -1 if layer.transposed else 1]
        forward, backward = _window_peaks(wide, x, grad)
        (terms,) = torch.autograd.grad(_pass(wide, x, wide.weight), wide.weight, grad)
        self.scales = forward * of_outputs, backward * of_inputs, terms
        # Adding a bias rounds once more.
        self.slack = (forward > 0) * wide.bias.detach().abs().view(-1, *spread) * 2**-23, 0, 0

    def errors(self, results):
        """Of each result: the worst error over its bound. Sums that may overflow are left out."""
        worst = []
        for actual, expected, scale, slack in zip(
            results, self.results, self.scales, self.slack, strict=False
        ):
            error = (actual.double() - expected).abs().nan_to_num(math.inf)
            shares = torch.where(error == 0, 0, error / (TOLERANCE * scale + slack))
            worst.append(shares.masked_fill(scale > 1e38, 0).max().item())
        return worst
