"""`conv` is a pad and then an unpadded convolution, however the padding is spelled."""

import itertools
import math
import random

import cases
import oracle
import pytest
import torch
import torch.nn.functional as F
from by_hand import MODES, assert_same, leaf, pad_and_convolve

import torch_pad_ext as tpe


class Subclass(torch.Tensor):
    """It sends a call down the path of stock operators."""


both_paths = pytest.mark.parametrize("kind", [torch.Tensor, Subclass], ids=["kernel", "stock"])


def convolved(kind, x, *arguments, **options):
    return tpe.conv(x.as_subclass(kind), *arguments, **options).as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("zeros", [100, 210, 321, 32, 3]),
        ("reflect", [123, 212, 321, 232, 123]),
        ("symmetric", [112, 211, 321, 332, 233]),
        ("replicate", [111, 211, 321, 332, 333]),
        ("circular", [132, 213, 321, 132, 213]),
    ],
)
def test_each_mode_spells_out_its_window(mode, expected, device):
    x, w = (torch.tensor([[values]], device=device) for values in ([1.0, 2, 3], [1.0, 10, 100]))
    assert tpe.conv1d(x, w, padding=2, padding_mode=mode).tolist() == [[expected]]


@both_paths
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_layers_and_their_gradients_equal_a_pad_and_stock(rank, kind, device):
    rng = random.Random(rank)
    for _ in range(25):
        kernel, stride, dilation = ([rng.randint(1, n) for _ in range(rank)] for n in (3, 3, 2))
        pairs = [(rng.randint(0, 4), rng.randint(0, 4)) for _ in range(rank)]
        modes, groups = rng.choices(MODES, k=rank), rng.randint(1, 3)
        x = leaf(2, 2 * groups, *(rng.randint(5, 7) for _ in range(rank)), device=device)
        w, bias = leaf(3 * groups, 2, *kernel, device=device), leaf(3 * groups, device=device)
        ours = convolved(kind, x, w, bias, stride, pairs, dilation, groups, padding_mode=modes)
        theirs = pad_and_convolve(x, w, bias, stride, pairs, modes, dilation, groups)
        assert_same(ours, theirs, x, w, bias)


@both_paths
@pytest.mark.parametrize("rank", [1, 2, 4, 5])
def test_any_rank_and_pads_wider_than_the_axis_equal_numpy(rank, kind, device):
    rng = random.Random(rank)
    for _ in range(8):
        size, kernel, stride, dilation = ([rng.randint(1, 2) for _ in range(rank)] for _ in "skSd")
        pairs = [(rng.randint(1, 12 // rank), rng.randint(1, 2)) for _ in range(rank)]
        modes = rng.choices(range(5), k=rank)
        x, w, bias = (
            leaf(*shape, device=device) for shape in ((2, 4, *size), (2, 2, *kernel), [2])
        )
        names = [MODES[mode] for mode in modes]
        y = convolved(kind, x, w, bias, stride, pairs, dilation, 2, padding_mode=names)
        padded = oracle.pad(x, [width for pair in pairs[::-1] for width in pair], modes[::-1])
        axes = zip(padded.shape[2:], kernel, stride, dilation, strict=True)
        outputs = [len(range((k - 1) * d, n, s)) for n, k, s, d in axes]
        zeros = [0] * rank
        oracle.assert_close(
            y, oracle.padded_conv(padded, w, bias, outputs, stride, zeros, dilation, 2, zeros)
        )


@both_paths
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_named_paddings(mode, kind, device):
    for size, taps, stride, dilation in itertools.product(
        range(5, 9), (1, 2, 3), (1, 2, 4), (1, 2)
    ):
        x, w = leaf(1, 2, size, device=device), leaf(3, 2, taps, device=device)
        reach, same = dilation * (taps - 1) + 1, math.ceil(size / stride)
        total = max((same - 1) * stride + reach - size, 0)  # As TensorFlow defines it.
        pairs = {
            "valid": (0, 0),
            "same": (total // 2, total - total // 2),
            "causal": (max(reach - stride, 0), 0),
        }
        for name, pair in pairs.items():
            y = convolved(kind, x, w, None, stride, name, dilation, padding_mode=mode)
            assert_same(y, pad_and_convolve(x, w, None, stride, [pair], [mode], dilation), x, w)
            if name == "same" or (name == "causal" and reach >= stride):
                assert y.shape[2] == (same if name == "same" else size // stride)


@both_paths
@pytest.mark.parametrize(
    ("input", "weight", "padding", "output"),
    [
        ((0, 2, 5), (3, 2, 3), 1, (0, 3, 3)),
        ((2, 2, 5), (0, 2, 3), 1, (2, 0, 3)),
        ((2, 0, 5), (3, 0, 3), 1, (2, 3, 3)),
        ((2, 2, 1), (3, 2, 3), "causal", (2, 3, 0)),
        ((2, 2, 0), (3, 2, 3), "same", (2, 3, 0)),
    ],
)
def test_an_empty_operand_gives_the_bias(input, weight, padding, output, kind, device):
    x, w, bias = (leaf(*shape, device=device) for shape in (input, weight, weight[:1]))
    y = convolved(kind, x, w, bias, 2, padding)
    assert torch.equal(y, bias[:, None].expand(output))
    dx, dw, db = torch.autograd.grad(y.sum(), (x, w, bias))
    assert not dx.any() and not dw.any() and (db == output[0] * output[2]).all()


@both_paths
@pytest.mark.parametrize("weight", [(16, 0, 3), (0, 4, 3)])
def test_a_pruned_transposed_weight_gives_the_bias(weight, kind, device):
    x, w, bias = (leaf(*shape, device=device) for shape in ((2, weight[0], 5), weight, weight[1:2]))
    y = tpe.conv_transpose(x.as_subclass(kind), w, bias, 2).as_subclass(torch.Tensor)
    assert torch.equal(y, bias[:, None].expand(2, -1, 11))
    dx, dw, db = torch.autograd.grad(y.sum(), (x, w, bias))
    assert not dx.any() and dw.shape == weight and (db == 22).all()


@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64, torch.complex128], ids=str)
def test_dtypes_are_summed_wide_and_rounded_once(dtype):
    shapes = (2, 8, 20), (4, 8, 5), (4,)
    x, w, bias = (cases.random_tensor(shape, n, dtype) for n, shape in enumerate(shapes))
    y = tpe.conv(x, w, bias, 2, [(3, 1)], padding_mode="reflect")
    assert y.dtype == dtype
    oracle.assert_close(y, oracle.padded_conv(x, w, bias, [10], [2], [3], [1], 1, [cases.REFLECT]))


def test_complex_gradients_equal_stocks(device):
    x, w, bias = (
        torch.randn(shape, dtype=torch.complex128, device=device, requires_grad=True)
        for shape in ((2, 2, 6), (3, 2, 3), (3,))
    )
    theirs = pad_and_convolve(x, w, bias, 1, [(2, 0)], ["circular"])
    assert_same(tpe.conv(x, w, bias, 1, "causal", padding_mode="circular"), theirs, x, w, bias)


def test_integers_go_to_stock():
    x, w = torch.tensor([[[2**60, 1, 2]]]), torch.tensor([[[1, 1]]])
    y = tpe.conv(x, w, padding="same", padding_mode="circular")
    assert y.tolist() == [[[2**60 + 1, 3, 2**60 + 2]]]


@pytest.mark.parametrize("layouts", list(itertools.product(cases.LAYOUTS[:4], cases.LAYOUTS[:2])))
def test_the_output_is_channels_last_if_an_operand_is(layouts, device):
    x, w = leaf(2, 3, 5, 6, device=device).detach(), leaf(4, 3, 2, 3, device=device).detach()
    y = tpe.conv(*map(cases.laid_out, (x, w), layouts), padding=1, padding_mode="reflect")
    torch.testing.assert_close(y, F.conv2d(F.pad(x, [1] * 4, "reflect"), w))
    last = "channels_last" in layouts
    assert y.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def test_an_input_without_a_batch(device):
    x, w = leaf(2, 5, 6, device=device), leaf(3, 2, 3, 3, device=device)
    assert_same(tpe.conv2d(x, w, None, (1, 2), (2, 1)), F.conv2d(x, w, None, (1, 2), (2, 1)), x, w)


def test_no_padded_copy_is_made_or_saved():
    x, w, saved = leaf(1, 2, 9), leaf(2, 2, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tpe.conv(x, w, padding=2, padding_mode="reflect")
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), w.data_ptr()]
