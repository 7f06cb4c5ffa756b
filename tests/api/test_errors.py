"""A wrong call raises stock's type of error, names the value, and leaves the input alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_pad_ext as tpe

# Each call takes a namespace, an input of shape (1, 2, 4) and a weight of shape (2, 3, 3).
WRONG_CALLS = [
    (lambda f, x, w: f.pad(x, (1,)), r"pair .* got \[1\]"),
    (lambda f, x, w: f.pad(x, (1, 1) * 4), "at most 3 axes"),
    (lambda f, x, w: f.pad(x, 1), "pad must be a sequence of integers, got 1"),
    (lambda f, x, w: f.pad(x, (1.0, 1)), "pad takes integers, got 1.0"),
    (lambda f, x, w: f.pad(x, (True, 1)), "pad takes integers, got True"),
    (lambda f, x, w: f.pad(x, (-5, 3)), r"\(-5, 3\) crop more than axis 2 of size 4"),
    (lambda f, x, w: f.pad(x[..., :0], (1, 1), "replicate"), "nothing to extend on axis 2"),
    (lambda f, x, w: f.pad(x, (1, 1), "mirror"), "mode must be one of .* got 'mirror'"),
    (lambda f, x, w: f.pad(x, (1, 1), 1), "mode must be a string.* got 1"),
    (lambda f, x, w: f.pad(x, (1, 1), "reflect", 2.5), "value is only for .* got 2.5"),
    (lambda f, x, w: f.pad(x, (1, 1), value="a"), "value must be a number, got 'a'"),
    (
        lambda f, x, w: f.pad(x.byte(), (1, 1), value=-1),
        "value -1 cannot be converted to type Byte",
    ),
    (lambda f, x, w: f.pad([1.0], (1, 1)), "input must be a Tensor, got list"),
    (lambda f, x, w: f.conv_transpose1d([1.0], w), "input must be a Tensor, got list"),
    (lambda f, x, w: f.conv_transpose1d(x, None), "weight must be a Tensor, got NoneType"),
    (lambda f, x, w: f.conv_transpose1d(x, w, 1.0), "bias must be a Tensor or None, got float"),
    (lambda f, x, w: f.conv_transpose1d(x[0, 0], w), r"input must have 3 axes.* \[4\]"),
    (lambda f, x, w: f.conv_transpose2d(x, w), r"weight must have 4 axes, got shape \[2, 3, 3\]"),
    (lambda f, x, w: f.conv_transpose1d(x[:, :1], w), r"2 channels .* got shape \[1, 1, 4\]"),
    (lambda f, x, w: f.conv_transpose1d(x[..., :0], w), r"empty spatial axis.* \[1, 2, 0\]"),
    (lambda f, x, w: f.conv_transpose1d(x, w[..., :0]), r"weight must not have an empty kernel"),
    (lambda f, x, w: f.conv_transpose1d(x, w.double()), "input's type Float, got Double"),
    (
        lambda f, x, w: f.conv_transpose1d(x, w, x[0, 0]),
        r"bias must have shape \[3\], got shape \[4\]",
    ),
    (lambda f, x, w: f.conv_transpose1d(x, w, stride=0), r"stride must be at least 1, got \[0\]"),
    (lambda f, x, w: f.conv_transpose1d(x, w, stride=1.0), "stride takes integers, got 1.0"),
    (lambda f, x, w: f.conv_transpose1d(x, w, stride=(1, 1)), r"stride must hold .* \[1, 1\]"),
    (lambda f, x, w: f.conv_transpose1d(x, w, padding=-1), "padding must not be negative, got -1"),
    (lambda f, x, w: f.conv_transpose1d(x, w, padding=0.5), "padding takes integers, got 0.5"),
    (
        lambda f, x, w: f.conv_transpose1d(x, w, padding=(1, 2)),
        "pair for each of 1 axes, got 2 items",
    ),
    (lambda f, x, w: f.conv_transpose1d(x, w, padding=4), r"padding .*\[4\].* \[-2\]"),
    (lambda f, x, w: f.conv_transpose1d(x, w, output_padding=1), r"output_padding .* got \[1\]"),
    (lambda f, x, w: f.conv_transpose1d(x, w, output_padding=-1), r"output_padding .* got \[-1\]"),
    (
        lambda f, x, w: f.conv_transpose1d(x, w, dilation=0),
        r"dilation must be at least 1, got \[0\]",
    ),
    (lambda f, x, w: f.conv_transpose1d(x, w, groups=0), "groups must be at least 1, got 0"),
    (lambda f, x, w: f.conv_transpose1d(x, w, groups=3), "groups must divide .* got 3"),
    # The input serves as the weight of a plain convolution.
    (lambda f, x, w: f.conv1d([1.0], x), "input must be a Tensor, got list"),
    (lambda f, x, w: f.conv1d(x, None), "weight must be a Tensor, got NoneType"),
    (lambda f, x, w: f.conv1d(x, x, 1.0), "bias must be a Tensor or None, got float"),
    (lambda f, x, w: f.conv1d(x[0, 0], x), r"input must have 3 axes.* \[4\]"),
    (lambda f, x, w: f.conv2d(x, x), r"weight must have 4 axes, got shape \[1, 2, 4\]"),
    (lambda f, x, w: f.conv1d(x, w), r"3 channels .* got shape \[1, 2, 4\]"),
    (lambda f, x, w: f.conv1d(x[..., :3], x), r"kernel of size \[4\] .* shape \[1, 2, 3\]"),
    (lambda f, x, w: f.conv1d(x[..., :0], x, padding=2), r"empty spatial axis.* \[1, 2, 0\]"),
    (lambda f, x, w: f.conv1d(x, x[..., :0]), r"empty kernel, got shape \[1, 2, 0\]"),
    (lambda f, x, w: f.conv1d(x, x.double()), "input's type Float, got Double"),
    (lambda f, x, w: f.conv1d(x, x, x[0, 0]), r"bias must have shape \[1\], got shape \[4\]"),
    (lambda f, x, w: f.conv1d(x, x, stride=0), r"stride must be at least 1, got \[0\]"),
    (lambda f, x, w: f.conv1d(x, x, stride=1.0), "stride takes integers, got 1.0"),
    (lambda f, x, w: f.conv1d(x, x, padding=-1), "padding must not be negative, got -1"),
    (lambda f, x, w: f.conv1d(x, x, padding=(1, 2)), "pair for each of 1 axes, got 2 items"),
    (lambda f, x, w: f.conv1d(x, x, dilation=0), r"dilation must be at least 1, got \[0\]"),
    (lambda f, x, w: f.conv1d(x, x, groups=0), "groups must be at least 1, got 0"),
    (lambda f, x, w: f.conv1d(x, x, groups=2), "groups must divide .* got 2"),
]


@pytest.mark.parametrize(("call", "message"), WRONG_CALLS, ids=[row[1] for row in WRONG_CALLS])
def test_a_wrong_call_fails_as_stocks_does(call, message, device):
    x, w = torch.ones(1, 2, 4), torch.ones(2, 3, 3)
    with pytest.raises((RuntimeError, TypeError)) as stock:
        call(F, x, w)
    x, w = x.to(device), w.to(device)
    with pytest.raises(stock.type, match=message) as real:
        call(tpe, x, w)
    assert real.type is stock.type
    assert (x == 1).all() and (w == 1).all()
    with pytest.raises(stock.type) as meta:
        call(tpe, x.to("meta"), w.to("meta"))
    assert str(meta.value) == str(real.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.ConvTranspose1d(3, 2, 1, groups=2), "in_channels must be divisible"),
        (lambda m: m.ConvTranspose1d(2, 2, 1, groups=0), "groups must be"),
        (lambda m: m.ConvTranspose1d(2, 2, 1, padding_mode="mirror"), "got 'mirror'"),
        (lambda m: m.Conv1d(2, 2, 1, padding_mode="mirror"), "got 'mirror'"),
        (lambda m: m.Conv1d(2, 2, 1, padding="full"), "got 'full'"),
        (lambda m: m.Conv1d(3, 2, 1, groups=2), "in_channels must be divisible"),
        (
            lambda m: m.ConvTranspose1d(1, 1, 3, 2)(torch.ones(1, 1, 4), [11]),
            r"\[9\] to \[10\], got \[11\]",
        ),
        (lambda m: m.ConvTranspose1d(1, 1, 3, 2)(torch.ones(1, 1, 4), [9, 9]), r"got \[9, 9\]"),
    ],
)
def test_a_wrong_layer_fails_as_stocks_does(call, message):
    with pytest.raises(ValueError):
        call(nn)
    with pytest.raises(ValueError, match=message):
        call(tpe)


def test_operands_on_two_devices_are_refused(device):
    x = torch.ones(1, 1, 4, device=device)
    with pytest.raises(RuntimeError, match="weight must be on input's device, got meta"):
        tpe.conv_transpose1d(x, x.to("meta"))


def test_convert_takes_only_a_module():
    with pytest.raises(TypeError, match="got list"):
        tpe.convert([nn.ZeroPad1d(1)])
