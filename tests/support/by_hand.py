"""Boundaries and crops as a model's author writes them, from stock operators."""

import torch
import torch.nn.functional as F

MODES = ("constant", "reflect", "symmetric", "replicate", "circular")


def pad_axis(x, axis, before, after, mode, value=0.0):
    """The widths must be less than the size of the axis."""
    x = x.movedim(axis, -1)
    if mode == "symmetric":
        x = torch.cat([x[..., :before].flip(-1), x, x.flip(-1)[..., :after]], -1)
    elif mode in ("constant", "zeros"):
        x = F.pad(x, (before, after), value=value)
    else:
        x = F.pad(x.flatten(0, -2), (before, after), mode).unflatten(0, x.shape[:-1])
    return x.movedim(-1, axis)


def upsample(x, weight, bias, stride, crops, modes, groups=1, dilation=None):
    """Pads by more than a kernel reaches, applies stock's transposed convolution, and slices."""
    rank, kept = len(stride), [...]
    dilation = dilation or [1] * rank
    for a, (before, after) in enumerate(crops):
        span = (weight.shape[a + 2] - 1) * dilation[a]
        width = span // stride[a] + 1
        x = pad_axis(x, a + 2, width, width, modes[a])
        kept.append(slice(before + width * stride[a], -(after + width * stride[a])))
    convolve = getattr(F, f"conv_transpose{rank}d")
    return convolve(x, weight, bias, stride, groups=groups, dilation=dilation)[tuple(kept)]


def assert_same(ours, theirs, *leaves):
    """Two results computed from `leaves` are equal, and so are their gradients."""
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(*[torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)])


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def pad_and_convolve(x, weight, bias, stride, pairs, modes, dilation=1, groups=1):
    for a, (pair, mode) in enumerate(zip(pairs, modes, strict=True)):
        x = pad_axis(x, a + 2, *pair, mode)
    return getattr(F, f"conv{len(pairs)}d")(x, weight, bias, stride, 0, dilation, groups)
