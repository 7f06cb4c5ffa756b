"""A layer with a stock namesake takes what stock takes, and can be viewed where stock's can."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe


def stock_layers(rank):
    for name, width in itertools.product(
        ["Zero", "Reflection", "Replication", "Circular"], [-1, 1]
    ):
        yield getattr(nn, f"{name}Pad{rank}d")(width)
    for kernel, stride, groups in (3, 2, 1), (1, 1, 1), (2, 2, 4), (4, 1, 1):
        yield getattr(nn, f"ConvTranspose{rank}d")(4, 4, kernel, stride, groups=groups)
    for mode in "zeros", "reflect", "replicate", "circular":
        yield getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1, padding_mode=mode)


def layouts(x):
    """`x`, with each of its axes innermost in turn."""
    return [x.movedim(axis, -1).contiguous().movedim(-1, axis) for axis in range(x.dim())]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_result_is_contiguous_where_stocks_is(rank, dtype, device):
    for stock, batch in itertools.product(stock_layers(rank), [(), (1,), (2,)]):
        ours = copy.deepcopy(stock.to(device, dtype))
        ours.__class__ = getattr(tpe, type(stock).__name__)
        whole = torch.randn(*batch, 4, *(4, 5, 3)[:rank], dtype=dtype, device=device)
        for layer, x in itertools.product([ours, tpe.freeze(ours)], layouts(whole)):
            assert layer(x).is_contiguous() or not stock(x).is_contiguous(), (stock, x.stride())


def test_channels_last_is_kept_where_stock_keeps_it():
    volume = layouts(torch.randn(2, 4, 4, 5, 3))[1]
    for stock in nn.ConvTranspose3d(4, 4, 3, 2), nn.ReflectionPad3d(1), nn.ZeroPad3d(1):
        assert stock(volume).stride() == tpe.convert(stock)(volume).stride()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "capture",
    [
        lambda layer: layer,
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    ],
)
def test_a_captured_result_can_be_viewed_too(capture):
    torch.compiler.reset()
    for stock, x in [
        (nn.CircularPad2d(1), torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2)),
        (nn.CircularPad3d(1), torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2)),
        (nn.ConvTranspose3d(3, 2, 2).double(), layouts(torch.randn(2, 3, 2, 2, 2).double())[1]),
    ]:
        expected = stock(x).view(2, -1)
        assert_close(capture(nn.Sequential(tpe.convert(stock)))(x).view(2, -1), expected)


@pytest.mark.parametrize("rewrite", [tpe.convert, tpe.freeze])
@pytest.mark.parametrize("name", ["stride", "padding", "output_padding", "dilation", "groups"])
def test_attributes_take_every_spelling_that_stock_takes(name, rewrite):
    x, taken, n = torch.randn(1, 2, 4, 5), 0, 2 if name in ("stride", "dilation") else 1
    for value in (
        n,
        [n, n],
        (n,),
        [n],
        np.int64(n),
        (np.int32(n),) * 2,
        torch.Size([n, n]),
        torch.tensor(n),
    ):
        stock = nn.ConvTranspose2d(2, 3, 3, stride=3)
        ours = rewrite(copy.deepcopy(stock))
        for layer in stock, ours:
            setattr(layer, name, value)
        try:
            expected = stock(x)
        except (AssertionError, TypeError):
            continue
        taken += 1
        assert_close(ours(x), expected)
        assert_close(ours(x, output_size=expected.shape), expected)
        assert_close(torch.fx.symbolic_trace(nn.Sequential(ours))(x), expected)
        assert_close(copy.deepcopy(ours).float()(x), expected)
        assert type(tpe.revert(ours)) is nn.ConvTranspose2d
    assert taken >= 2


def test_a_pads_attributes_take_other_spellings():
    stock, x = nn.ConstantPad2d(1, 0), torch.randn(1, 2, 4, 5)
    ours = tpe.convert(copy.deepcopy(stock))
    for padding, value in (
        ([1, 2], None),
        (torch.Size([1, 0, 2, 1]), True),
        ((np.int64(1), 2), np.float32(2)),
    ):
        for layer in stock, ours:
            layer.padding, layer.value = padding, value
        assert torch.equal(ours(x), stock(x))
