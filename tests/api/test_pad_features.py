"""The pads that stock lacks equal compositions of stock operators."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from by_hand import MODES, assert_same, leaf, pad_axis
from torch import nn

import torch_pad_ext as tpe


@pytest.mark.parametrize("rows, columns", list(itertools.product(MODES, MODES)))
def test_a_mode_for_each_axis_in_every_spelling(rows, columns, device):
    x, value = leaf(2, 3, 5, 6, device=device), 1.5 if "constant" in (rows, columns) else 0
    pairs, modes = [(0, 0), (0, 0), (2, 1), (0, 3)], [rows, rows, rows, columns]
    keyed = {-1: (0, 3), 2: (2, 1)}
    for y in (
        tpe.pad(x, (0, 3, 2, 1), (columns, rows), value),
        tpe.pad_axes(x, pairs, modes, value),
        tpe.pad_axes(x, keyed, (columns, rows), value),
        tpe.PadNd(keyed, {2: rows, -1: columns}, value)(x),
        tpe.PadNd(tpe.PadDescriptor(pairs, value, modes))(x),
    ):
        assert_same(y, pad_axis(pad_axis(x, 2, 2, 1, rows, value), 3, 0, 3, columns, value), x)


def test_a_mode_for_each_axis_is_one_call():
    x = torch.zeros(4, 4)
    with torch.profiler.profile() as profile:
        tpe.pad(x, (1, 1, 1, 1), ("circular", "reflect"))
    calls = [event.name for event in profile.events() if event.cpu_parent is None]
    assert calls == ["torch_pad_ext::pad"]


def test_pad_axes_reaches_the_first_axis_and_skips_others(device):
    x = leaf(4, 3, 2, device=device)
    assert_same(tpe.pad_axes(x, {0: (1, 2)}, "reflect"), pad_axis(x, 0, 1, 2, "reflect"), x)


def test_a_descriptor_is_a_value():
    plain = tpe.PadDescriptor([[1, 2], [0, 3]])
    assert (plain.pad_list, plain.value, plain.mode) == (((1, 2), (0, 3)), 0, "constant")
    assert tpe.PadDescriptor().pad_list == ()
    same = tpe.PadDescriptor(((1, 2), (0, 3)), 0.0, ["constant"] * 2)
    changes = {"value": 1}, {"mode": "reflect"}, {"pad_list": [(2, 1), (0, 3)]}
    others = [dataclasses.replace(plain, **change) for change in changes]
    assert plain == same and plain not in others and len({plain, same, *others}) == 4
    assert plain.output_shape((4, 5)) == (7, 8) == tpe.PadNd(plain)(torch.zeros(4, 5)).shape
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.value = 1


@pytest.mark.parametrize(
    "call",
    [
        lambda pairs: tpe.PadDescriptor(pairs).output_shape((2, 3, 4)),
        lambda pairs: tpe.PadNd(tpe.PadDescriptor(pairs))(torch.zeros(2, 3, 4)),
        lambda pairs: tpe.pad_axes(torch.zeros(2, 3, 4), pairs),
    ],
)
def test_a_list_of_another_rank_is_an_error_that_says_so(call):
    with pytest.raises(ValueError, match="each of the input's 3 axes, got 2"):
        call([(1, 1), (1, 1)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "side, rows, columns",
    [("after", (0, 3), (0, 2)), ("before", (3, 0), (2, 0)), ("both", (1, 2), (1, 1))],
)
def test_pad_to_multiple(mode, side, rows, columns, device):
    x, arguments = leaf(2, 5, 7, device=device), ((2, 4, 3), (0, 1, -1), mode, None, side)
    for y in (tpe.pad_to_multiple(x, *arguments), tpe.PadToMultiple(*arguments)(x)):
        assert_same(y, pad_axis(pad_axis(x, 1, *rows, mode), 2, *columns, mode), x)


@pytest.mark.parametrize(
    "modes",
    [("symmetric",), ("zeros", "circular"), ("symmetric", "reflect", "replicate")],
    ids=len,
)
@pytest.mark.parametrize("padding", [2, "same"])
def test_a_convolution_behind_our_modes(modes, padding, device):
    rank, options = len(modes), {"device": device, "dtype": torch.float64}
    layer = getattr(tpe, f"Conv{rank}d")(2, 4, 4, padding=padding, padding_mode=modes, **options)
    x = padded = leaf(2, 2, *[5, 4, 6][:rank], device=device)
    for a, mode in enumerate(modes):
        padded = pad_axis(padded, a + 2, 1 if padding == "same" else 2, 2, mode)
    expected = getattr(F, f"conv{rank}d")(padded, layer.weight, layer.bias)
    assert_same(layer(x), expected, x, *layer.parameters())


def saved_bytes(layer, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(sizes.values())


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_convolution_saves_one_copy_of_its_input_where_stock_saves_two(mode, device):
    layer = nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode, device=device)
    x = torch.randn(2, 4, 16, 16, device=device, requires_grad=True)
    stock = saved_bytes(layer, x)
    assert saved_bytes(tpe.convert(layer), x) == x.nbytes + layer.weight.nbytes <= stock - x.nbytes
