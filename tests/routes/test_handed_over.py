"""A CPU call that goes to stock allows and refuses what our operator does, and has its layout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import called
from enabled import forced
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import OURS, force

REFLECTING = partial(tpe.Conv1d, 8, 8, 3, padding=1, padding_mode="reflect")
each_layer = pytest.mark.parametrize(
    "make",
    [
        partial(tpe.Conv1d, 8, 8, 3, padding=1),
        partial(tpe.ConvTranspose1d, 8, 8, 3, padding=1),
        REFLECTING,
    ],
    ids=["zeros", "transposed", "reflect"],
)


def signal():
    return torch.randn(1, 8, 100, requires_grad=True)


@each_layer
@pytest.mark.parametrize("trained", ["input", "weight", "bias"])
def test_a_factor_that_no_gradient_reads_may_be_overwritten(make, trained):
    layer, x = make().requires_grad_(False), signal().detach()
    leaf = (x if trained == "input" else getattr(layer, trained)).requires_grad_()
    with force(OURS):
        expected = torch.autograd.grad(layer(x).sum(), leaf)
    with forced("aten"):
        output = layer(x)
        with torch.no_grad():
            for unread in {"input": [x], "weight": [layer.weight]}.get(trained, [x, layer.weight]):
                unread.zero_()
        actual = torch.autograd.grad(output.sum(), leaf)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@each_layer
@pytest.mark.parametrize(
    ("name", "to", "message"),
    [("weight", "meta", "device"), ("bias", "meta", "device"), ("bias", torch.float64, "type")],
)
def test_a_wrong_parameter_is_refused_after_a_right_one(make, name, to, message):
    layer, x = make(), signal()
    with forced("aten"):
        assert "convolution" in called(layer, x)[1]
        setattr(layer, name, nn.Parameter(getattr(layer, name).detach().to(to)))
        with pytest.raises(RuntimeError, match=f"{name} must .* input's {message}"):
            layer(x)


@each_layer
def test_a_1d_layers_result_is_contiguous_for_any_weight(make):
    layer, x = make(), signal()
    layer.weight.data = layer.weight.data.mT.contiguous().mT
    with forced("aten"):
        assert layer(x).is_contiguous() and layer(x[0]).is_contiguous()


def test_a_layer_that_stock_cannot_express_stays_channels_last():
    layer = tpe.ConvTranspose3d(8, 8, 2, 2, "same")
    x = torch.randn(1, 5, 5, 5, 8).movedim(-1, 1).requires_grad_()
    with forced("aten"):
        output, names = called(layer, x)
    assert "convolution" in names and output.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_one_pad_serves_several_backward_passes(mode):
    x = signal()
    padded = tpe.pad(x, (1, 2), mode)
    (expected,) = torch.autograd.grad(F.pad(x, (1, 2), mode).sum(), x)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], expected)


def test_a_reflecting_layer_trains_where_saved_tensor_hooks_are_disabled():
    layer, x = REFLECTING(), signal()
    with forced("aten"):
        expected = torch.autograd.grad((x + layer(x)).sum(), x)
        with torch.autograd.graph.disable_saved_tensors_hooks("disabled"):
            h = x * 1
            h += layer(h)
            torch.testing.assert_close(torch.autograd.grad(h.sum(), x), expected)


def test_a_pass_under_a_fake_mode_leaves_no_fake_tensor_behind():
    layer, x = REFLECTING(), signal()
    with forced("aten"):
        with FakeTensorMode(allow_non_fake_inputs=True):
            torch.autograd.grad(layer(x).sum(), x)
        assert type(torch.autograd.grad(layer(x).sum(), x)[0]) is torch.Tensor


def test_compiled_autograd_takes_a_reflecting_layer_whole():
    layer, x = REFLECTING(), signal()
    compiler = torch.compile(backend="eager", fullgraph=True)
    with forced("aten"):
        for _ in range(2):  # The second compiled pass comes after an eager one.
            loss, x.grad = layer(x).sum(), None
            with torch._dynamo.compiled_autograd._enable(compiler):
                loss.backward()
            torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x).sum(), x)[0])
