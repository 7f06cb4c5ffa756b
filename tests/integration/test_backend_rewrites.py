"""Each rewrite of the compile backend fires where it is right, and only there."""

import math
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same, leaf
from rewritten import (  # noqa: F401
    CONV,
    UP,
    Rewritten,
    pads_of_any_size,
    stock_convolutions,
    table,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_pad_ext as tpe

pytestmark = pytest.mark.usefixtures("pads_of_any_size")
aten, up = torch.ops.aten, partial(F.conv_transpose1d, stride=2)


def check(function, expected, shapes=((2, 4, 9), (4, 4, 4))):
    def inside(x, w):
        """Keeps the input and the result from the caller, whose reach would stop folds."""
        return function(-x, w).neg()

    leaves, rewritten = [leaf(*shape) for shape in shapes], Rewritten(inside)
    used = leaves[:1] if "conv" not in " ".join(expected) else leaves
    assert_same(rewritten.run(*leaves), inside(*leaves), *used)
    assert rewritten.calls() == expected


def mirrored(x, *widths):
    return F.pad(x, widths, "reflect")


@table(
    (lambda x, w: F.pad(x, (1, 2), "reflect"), ["our pad"]),
    (lambda x, w: F.pad(mode="circular", pad=[1, 2], input=x), ["our pad"]),
    (lambda x, w: nn.ReplicationPad2d((1, -2, 1, 0))(x), ["our pad"]),
    (lambda x, w: aten.reflection_pad1d.default(self=x, padding=[1, 2]), ["our pad"]),
    (lambda x, w: aten.pad(x, [1, 2], "replicate"), ["our pad"]),
    (lambda x, w: F.pad(x, (1, 2), value=3), ["pad"]),
    (lambda x, w: F.conv_transpose1d(x, w), [UP]),
    (lambda x, w: torch.conv_transpose1d(x[0], w, w[0, 0], [3], [2], [1], 1, [2]), ["slice", UP]),
    (lambda x, w: F.conv_transpose1d(groups=2, stride=(2,), weight=w, input=x, padding=1), [UP]),
    (lambda x, w: aten.conv_transpose2d.input(x[None].mT, w.view(2, 2, 4, 4), None, [2]), [UP]),
    (lambda x, w: torch.convolution(x, w, None, [2], [1], [1], True, [1], 1), [UP]),
    (lambda x, w: checkpoint(up, x, w, use_reentrant=False), [UP]),
)
def test_pads_and_transposed_convolutions_in_each_spelling(function, expected):
    check(function, expected)


@table(
    (lambda x, w: F.conv1d(x, w), [CONV]),
    (lambda x, w: F.conv1d(x.sum(0), w[:, :1], w.sum((1, 2)), 3, 2, 2, 4), ["slice", CONV]),
    (lambda x, w: F.conv1d(x, w, padding="same"), [CONV]),
    (lambda x, w: torch.convolution(x, w, None, [2], [1], [1], False, [0], 1), [CONV]),
    (lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, None, 2, "valid"), [CONV]),
    (lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, None, 3, 2), [CONV]),
    (lambda x, w: F.conv1d(mirrored(x, 1, 2), w, None, 2), [CONV]),
    (lambda x, w: F.conv1d(F.pad(x, (9, 2), "circular"), w, dilation=3), [CONV]),
    (lambda x, w: F.conv1d(F.pad(F.pad(x, (1, 2), "replicate"), (3, 0), "replicate"), w), [CONV]),
    (lambda x, w: F.conv2d(mirrored(x, 1, 2, 0, 0), w.view(2, 2, 4, 4), None, 1, (1, 0)), [CONV]),
    (lambda x, w: F.conv2d(F.pad(mirrored(x, 0, 0, 3, 1), (2, 0)), w.view(2, 2, 4, 4)), [CONV]),
    (lambda x, w: F.conv3d(F.pad(x[None], (1, 1, 1, 1, 2, 0)), w.view(2, 1, 2, 4, 4)), [CONV]),
    (lambda x, w: F.conv1d(mirrored(x, 1, 1), w, padding=1), ["our pad", CONV]),
    (lambda x, w: F.conv1d(mirrored(mirrored(x, 1, 1), 2, 2), w), ["our pad", CONV]),
    (lambda x, w: F.conv1d(mirrored(F.pad(x, (1, 1)), 2, 2), w), ["pad", CONV]),
    (lambda x, w: F.conv1d(mirrored(x, -1, 2), w), ["our pad", CONV]),
    (lambda x, w: F.conv1d(F.pad(x, (1, 1), value=1), w), ["pad", CONV]),
    (lambda x, w: F.conv1d(p := mirrored(x, 1, 1), p) + w.sum(), ["our pad", CONV]),
)
def test_a_pad_of_any_mode_folds_into_our_convolution(function, expected):
    check(function, expected)


def our_up(x, w, **options):
    return tpe.conv_transpose1d(x, w, stride=2, **options)


@table(
    (lambda x, w: tpe.conv1d(mirrored(x, 3, 0), w, stride=2), [CONV]),
    (lambda x, w: tpe.conv1d(F.pad(x, (1, 2)), w, stride=3, padding="causal"), [CONV]),
    (lambda x, w: F.conv1d(tpe.pad(x, (20, 11), "symmetric"), w), [CONV]),
    (lambda x, w: F.conv1d(tpe.pad(x, (2, 1), value=0), w), [CONV]),
    (lambda x, w: F.conv1d(tpe.pad(x, (2, 1), value=2), w), ["our pad", CONV]),
    (lambda x, w: tpe.conv1d(mirrored(x, 1, 1), w, padding=1), ["our pad", CONV]),
    (
        lambda x, w: tpe.conv1d(F.pad(x, (1, 1)), w, None, 1, 1, padding_mode="reflect"),
        ["pad", CONV],
    ),
    (lambda x, w: our_up(tpe.pad(x, (2, 2), "symmetric"), w)[..., 3:-3], [UP]),
    (lambda x, w: our_up(x, w, padding=1, padding_mode="reflect")[..., 1:], [UP]),
    (lambda x, w: our_up(F.pad(x, (1, 1)), w, padding_mode="reflect"), ["pad", UP]),
    (lambda x, w: tpe.pad(F.pad(x, (0, 0, 1, 1), value=3), (12, 1), "symmetric"), ["our pad"]),
)
def test_folds_into_calls_that_are_ours_already(function, expected):
    check(function, expected)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("layer", [tpe.conv1d, tpe.conv_transpose1d, F.conv1d])
def test_one_graph_with_a_folded_pad_serves_all_sizes(layer, stride):
    def model(x, w):
        return layer(F.pad(-x, (2, 1)), w, None, stride, 1).neg()

    rewritten, w = Rewritten(model, dynamic=True), nn.Parameter(leaf(4, 4, 4))
    for length in (20, 21, 22):
        x = leaf(2, 4, length)
        assert_same(rewritten.run(x, w), model(x, w), x, w)
    assert len(rewritten.graphs) == 1 and rewritten.calls() in ([CONV], [UP])


def changed_in_between(x, w):
    source = x * 1
    padded = F.pad(source, (1, 1))
    source[0].neg_()
    return F.conv1d(padded, w)


def padded_without_gradient(x, w):
    with torch.no_grad():
        padded = F.pad(x, (1, 1))
    return F.conv1d(padded, w) + x.sum()


@table(
    (lambda x, w: F.conv1d(F.pad(x, (2, 2)), w * 2, padding=1), ["conv"]),
    (lambda x, w: F.conv1d(torch.constant_pad_nd(x, (2, 1)), w, padding="same"), ["conv"]),
    (lambda x, w: F.conv2d(nn.ZeroPad2d((2, 2, 1, 1))(x), w.view(2, 2, 4, 4)), ["conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (3, 0)), w), ["pad", "conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (1, 1), value=1), w), ["pad", "conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (-1, -1)), w), ["our pad", "conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (1, 1), "reflect"), w), ["our pad", "conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (1, 1, 0, 0, 1, 1)), w), ["pad", "conv"]),
    (lambda x, w: F.conv1d(F.pad(x, (0, 0, 2, 2)), w.view(2, 8, 4)), ["pad", "conv"]),
    (lambda x, w: F.conv1d(p := F.pad(x, (1, 1)), w) + p.sum(), ["pad", "conv"]),
    (lambda x, w: F.conv1d(p := F.pad(x, (1, 1)), p) + w.sum(), ["pad", "conv"]),
    (lambda x, w: F.conv2d(mirrored(x, 1, 1, 1, 1), w.view(2, 2, 4, 4)), ["our pad", "conv"]),
    (changed_in_between, ["pad", "conv"]),
    (padded_without_gradient, ["pad", "conv"]),
)
@pytest.mark.usefixtures("stock_convolutions")
def test_a_zero_pad_folds_into_stocks_convolution(function, expected):
    check(function, expected)


def lowest(x, *widths):
    return F.pad(x, widths, value=-math.inf)


@table(
    (lambda x, w: F.max_pool1d(lowest(x, 1, 1), 3, 2), ["pad", "pool"]),
    (lambda x, w: F.avg_pool1d(F.pad(x, (1, 1)), 3, count_include_pad=False), ["pool"]),
    (lambda x, w: F.avg_pool2d(F.pad(x, (1, 1)), 3, 1, (1, 0), divisor_override=2), ["pool"]),
    (lambda x, w: F.avg_pool1d(F.pad(x, (1, 1)), 4, 1, 1, False, False), ["pad", "pool"]),
    (lambda x, w: F.avg_pool3d(F.pad(x[None], [1] * 6), 3), ["pad", "pool"]),
)
def test_a_neutral_pad_folds_into_a_pool(function, expected):
    check(function, expected)


@table(
    (lambda x, w: F.max_pool1d(lowest(x, 1, 1), 3, 2), ["pool"]),
    (lambda x, w: nn.MaxPool2d((2, 4), padding=(0, 1))(lowest(x, 1, 1, 1, 1)), ["pool"]),
    (lambda x, w: F.max_pool1d(F.pad(x, (1, 1)), 3), ["pad", "pool"]),
    (lambda x, w: F.max_pool1d(lowest(x, 0, 1), 3), ["pad", "pool"]),
    (lambda x, w: F.max_pool1d(lowest(x, 2, 2), 3), ["pad", "pool"]),
    (lambda x, w: F.max_pool1d(lowest(x, 1, 1), 2, ceil_mode=True), ["pad", "pool"]),
    (lambda x, w: F.max_pool1d(lowest(x, 1, 1), 3, dilation=2), ["pad", "pool"]),
    (lambda x, w: operator.mul(*F.max_pool1d_with_indices(lowest(x, 1, 1), 3)), ["pad", "pool"]),
)
def test_a_neutral_pad_folds_into_a_max_pool_without_gradients(function, expected):
    x, rewritten = torch.randn(2, 4, 9), Rewritten(function)
    assert torch.equal(rewritten.run(x, None), function(x, None))
    assert rewritten.calls() == expected


def sliced_without_gradient(x, w):
    full = up(x, w)
    with torch.no_grad():
        cropped = full[..., 1:]
    return cropped * x.sum() * w.sum()


@table(
    (lambda x, w: up(x, w)[..., 1:-2], [UP]),
    (lambda x, w: up(x, w)[:, :, -7:99][..., :3], [UP]),
    (lambda x, w: up(x, w).narrow(-1, -6, 4), [UP]),
    (lambda x, w: aten.slice.Tensor(up(x, w), 2, 3), [UP]),
    (lambda x, w: ((2 * up(x, w))[..., 1:].div(3).mul_(x.sum()))[..., :-2], [UP]),
    (lambda x, w: up(x, w)[..., 1::2], [UP, "slice"]),
    (lambda x, w: up(x, w)[..., 3], [UP, "slice"]),
    (lambda x, w: up(x, w)[..., 5:2], [UP, "slice"]),
    (lambda x, w: up(x, w)[:, 1:, 1:], [UP, "slice"]),
    (lambda x, w: up(x, w)[..., 1:, None], [UP, "slice"]),
    (lambda x, w: F.group_norm(up(x, w), 1)[..., 1:], [UP, "slice"]),
    (lambda x, w: (up(x, w) * torch.arange(20))[..., 1:], [UP, "slice"]),
    (lambda x, w: (y := up(x, w))[..., 1:] + y.mean(), [UP, "slice"]),
    (lambda x, w: ((y := up(x, w)) / y.norm())[..., 1:], [UP, "slice"]),
    (lambda x, w: (y := 2 * up(x, w))[..., 1:] + y.mean(), [UP, "slice"]),
    (sliced_without_gradient, [UP, "slice"]),
)
def test_a_slice_folds_into_a_transposed_convolution(function, expected):
    check(function, expected)


@table(
    (lambda x, w: (2 * up(F.pad(x, (1, 1), "replicate"), w))[..., 3:-3], [UP]),
    (lambda x, w: up(mirrored(x, 3, 0), w, padding=2), [UP]),
    (lambda x, w: up(F.pad(x, (2, 1), "circular"), w)[..., 2:-2], [UP]),
    (lambda x, w: up(F.pad(x, (2, 1)), w, w.sum((0, 2))), [UP]),
    (lambda x, w: up(mirrored(x, 1, 1), w)[..., 1:-2], ["our pad", UP]),
    (lambda x, w: up(mirrored(x, 1, 0), w)[..., 2:-1], ["our pad", UP]),
    (lambda x, w: up(mirrored(x, -1, 1), w, padding=3), ["our pad", UP]),
    (lambda x, w: up(mirrored(mirrored(x, 1, 1), 2, 2), w, padding=7), ["our pad", UP]),
    (lambda x, w: up(F.pad(x, (1, 1), value=2), w, padding=3), ["pad", UP]),
    (lambda x, w: up(p := mirrored(x, 1, 1), w, padding=3) + p.sum(), ["our pad", UP]),
)
def test_a_boundary_pad_folds_into_a_transposed_convolution(function, expected):
    check(function, expected)


@table(
    (lambda x, w: F.pad(F.pad(x, (1, 2), value=2), (0, 1, 1, 1), value=2.0), ["pad"]),
    (lambda x, w: F.pad(F.pad(x, (1, 2), "replicate"), (3, 0), "replicate"), ["our pad"]),
    (lambda x, w: mirrored(F.pad(x, (1, -2), "circular"), 0, 0, 2, 1), ["our pad"]),
    (lambda x, w: mirrored(F.pad(x, (0, 0, 1, 1), value=7), 2, 2), ["our pad"]),
    (lambda x, w: mirrored(mirrored(x, 2, 2), 2, 2), ["our pad", "our pad"]),
    (lambda x, w: F.pad(mirrored(x, 2, 2), (1, 1)), ["our pad", "pad"]),
    (lambda x, w: F.pad(F.pad(x, (1, 1), value=1), (0, 0, 1, 1)), ["pad", "pad"]),
    (lambda x, w: F.pad(F.pad(x, (1, 1), value=-0.0), (1, 1)), ["pad", "pad"]),
    (lambda x, w: F.pad(F.pad(x, (-2, 0)), (2, 0)), ["our pad", "pad"]),
    (lambda x, w: F.pad(p := F.pad(x, (1, 1)), (1, 1)) + p.sum(), ["pad", "pad"]),
)
def test_consecutive_pads_merge(function, expected):
    check(function, expected)
