"""A shortcut serves only the calls that it was made for, and gives way to stock on CPU."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from calls import called
from enabled import forced, ran
from torch import nn

import torch_pad_ext as tpe
from torch_pad_ext._ops import shortcuts
from torch_pad_ext._ops.settings import OURS, force


def test_a_repeated_call_is_made_once(monkeypatch):
    made, shortcut = [], shortcuts._made
    monkeypatch.setattr(shortcuts, "_made", lambda *a: made.append(a) or shortcut(*a))
    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3)
    shortcuts.forget()
    for call in (
        partial(tpe.pad, x, [1, 2], "reflect"),
        partial(tpe.pad_axes, x, {-1: (1, 2)}, value=2),
        partial(tpe.pad_to_multiple, x, 4),
        partial(tpe.conv1d, x, w, padding=[(1, 0)]),
        partial(tpe.conv_transpose, x, w, stride=2),
        partial(tpe.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), x),
        partial(tpe.ConvTranspose1d(2, 2, 3, 2), x, output_size=[12]),
    ):
        made.clear()
        first = call()
        with torch.device("cpu"):
            assert torch.equal(call(), first)
        assert torch.equal(call(), first) and len(made) == 1


@pytest.mark.parametrize("wrong", [1.0, True])
def test_an_equal_argument_of_a_wrong_type_is_still_refused(wrong):
    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3)
    for call in (
        lambda one: tpe.pad(x, (one, one)),
        lambda one: tpe.conv1d(x, w, stride=one),
        lambda one: tpe.conv_transpose1d(x, w, dilation=(one,)),
    ):
        call(1)
        with pytest.raises(TypeError, match="integers"):
            call(wrong)


def test_fills_that_compare_equal_or_share_their_bytes_stay_apart():
    x = torch.ones(1)
    for value in 0.0, -0.0, np.float32(1), np.float32(1).view(np.int32), 1:
        expected = torch.tensor(float(value))
        assert tpe.pad(x, (1, 0), value=value)[0].view(torch.int32) == expected.view(torch.int32)


def test_edits_to_a_layer_and_to_its_arguments_are_seen():
    stock, x = nn.Conv1d(2, 2, 3, padding=[1]), torch.randn(1, 2, 9)
    ours = tpe.convert(copy.deepcopy(stock), convolutions=True)
    for edit in (
        lambda layer: None,
        lambda layer: setattr(layer, "padding", [2]),
        lambda layer: layer.padding.__setitem__(0, 3),
        lambda layer: setattr(layer, "stride", (2,)),
        lambda layer: setattr(layer.weight, "data", layer.weight.data[..., :2]),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: setattr(layer, "padding_mode", "reflect"),
    ):
        edit(stock), edit(ours)
        torch.testing.assert_close(ours(x), stock(x))
    widths = [1, 1]
    tpe.pad(x, widths)
    widths[0] = 4
    assert tpe.pad(x, [1, 1]).shape[-1] == 11 and tpe.pad(x, widths).shape[-1] == 14


def test_the_table_is_bounded(monkeypatch):
    monkeypatch.setattr(shortcuts, "CAPACITY", 8)
    for size in range(1, 30):
        assert tpe.pad(torch.ones(size), (1, 0)).sum() == size
    assert len(shortcuts._known) <= 8


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("shape", "mode", "trains", "in_stock"),
    [
        ((2, 4, 20, 20), "constant", True, True),
        ((2, 4, 20, 20), "constant", False, False),
        ((2, 4, 20, 20), "reflect", True, False),
        ((2, 4, 60, 60), "reflect", True, False),
        ((2**13, 2, 4, 4), "constant", True, False),
        ((1, 128, 6, 6), "replicate", False, torch.channels_last),
        ((torch.get_num_threads(), 8, 3, 256), "reflect", False, torch.contiguous_format),
        ((1, 128, 9, 9), "replicate", True, False),
    ],
)
def test_which_cpu_pads_go_to_stock(shape, mode, trains, in_stock, layout):
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_(trains)
    layer = tpe.PadNd({-1: (1, 2), -2: (0, 1)}, mode)
    with force(OURS):
        expected, names = called(layer, x)
    assert names == ["pad"]
    actual, names = called(layer, x)
    in_stock = in_stock is True or in_stock is layout
    assert (names != ["pad"]) == in_stock == (tpe.explain(layer, x).algorithm == "aten")
    assert torch.equal(actual, expected) and actual.stride() == expected.stride()
    with torch.autocast("cpu"):
        assert layer(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_handed_over_call_is_stocks_own_with_our_layout(rank):
    for transposed, mode, last in itertools.product([0, 1], ["zeros", "reflect"], [0, 1]):
        if transposed and mode != "zeros":
            continue
        function = partial(
            tpe.conv_transpose if transposed else tpe.conv, padding=1, padding_mode=mode
        )
        x = torch.randn(2, *[5] * rank, 4).movedim(-1, 1)
        w = torch.randn(4, 4, *[3] * rank, requires_grad=True)
        x = (x if last else x.contiguous()).requires_grad_()
        for input in x, x[0]:
            with forced("direct"):
                expected = function(input, w)
            ran()
            with forced("aten"):
                actual, names = called(function, input, w)
                grad = torch.autograd.grad(actual.square().sum(), x)
            # A tensor with unusual strides goes to stock inside our operator, which copies it.
            is_usual = input.is_contiguous() or (rank > 1 and input is x)
            assert ("convolution" in names) == is_usual and not ran()
            torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-4)
            wanted = torch.autograd.grad(expected.square().sum(), x)
            torch.testing.assert_close(grad, wanted, rtol=1e-4, atol=1e-2)


def test_a_brief_dense_layer_trains_in_stock():
    x = torch.randn(1, 16, 40, requires_grad=True)
    dense = tpe.Conv1d(16, 16, 3, padding=1, padding_mode="reflect")
    h = x * 1
    output, names = called(dense, h)
    assert (
        names == ["reflection_pad1d", "convolution"] and tpe.explain(dense, h).algorithm == "aten"
    )
    h += output
    expected = x + F.conv1d(F.pad(x, (1, 1), "reflect"), dense.weight, dense.bias)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), (x, dense.weight)) for y in (h, expected))
    )
    for layer, input in [
        (tpe.Conv1d(16, 16, 31, padding=15, groups=16), x),
        (tpe.Conv1d(16, 16, 3).bfloat16(), x[..., :5].bfloat16()),
        (tpe.Conv1d(64, 64, 7), torch.randn(1, 64, 4000)),
    ]:
        assert called(layer, input)[1] == ["padded_conv"]
    with forced("phase_gemm"):
        assert "padded_conv" in called(dense, x)[1]


def test_a_frozen_layer_follows_the_selector():
    layer, x = tpe.freeze(nn.Conv2d(8, 8, 3, padding=1)), torch.randn(1, 8, 9, 9)
    expected = F.conv2d(x, layer.weight, layer.bias, padding=1)
    ran()
    for candidate in "aten", "direct", "aten":
        with forced(candidate), torch.no_grad():
            torch.testing.assert_close(layer(x), expected)
        assert ran() == {candidate} - {"aten"}


def test_a_freed_storage_raises_in_a_call_that_stock_has_made_before():
    layer, x = tpe.Conv2d(8, 8, 3), torch.randn(1, 8, 9, 9, requires_grad=True)
    with forced("aten"):
        for call, freed in (partial(layer, x), layer.bias), (partial(tpe.pad, x, (1, 1)), x):
            call()
            freed.untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match="storage"):
                call()


def test_allow_winograd_drops_the_selectors_answers():
    tpe.pad(torch.ones(2), (1, 1))
    with tpe.allow_winograd(False):
        assert not shortcuts._known
        tpe.pad(torch.ones(2), (1, 1))
    assert not shortcuts._known
