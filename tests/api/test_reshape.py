"""`reshape` and `Reshape` follow MXNet's codes."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import torch_pad_ext as tpe

CASES = [
    ((2, 3, 4), (4, 0, 2), False, (4, 3, 2)),
    ((2, 3, 4), (2, 0, 0), False, (2, 3, 4)),
    ((2, 3, 4), (6, 1, -1), False, (6, 1, 4)),
    ((2, 3, 4), (-1,), False, (24,)),
    ((2, 3, 4), (2, -2), False, (2, 3, 4)),
    ((2, 3, 4), (-2, 1, 1), False, (2, 3, 4, 1, 1)),
    ((2, 3, 4), (1, 1, 1, -1, -2), False, (1, 1, 1, 24)),
    ((2, 3, 4), (-3, 4), False, (6, 4)),
    ((2, 3, 4), (0, -3), False, (2, 12)),
    ((2, 3, 4, 5), (-3, -3), False, (6, 20)),
    ((2, 3, 4), (-4, 1, 2, -2), False, (1, 2, 3, 4)),
    ((2, 3, 4), (2, -4, -1, 3, -2), False, (2, 1, 3, 4)),
    ((2, 3, 4), (-1, 0, -4, 2, -1), False, (2, 3, 2, 2)),
    ((10, 5, 4), (-1, 0), False, (40, 5)),
    ((10, 5, 4), (-1, 0), True, (50, 4)),
    ((2, 3, 4), (-2, -3), True, (2, 12)),
    ((2, 3, 8), (-2, 2, -1, -4), True, (2, 3, 2, 4)),
    ((0, 6), (0, -4, -1, 2), False, (0, 3, 2)),
    ((1, 1), (), False, ()),
    ((), (-2, 1), False, (1,)),
]


@pytest.mark.parametrize("given, codes, reverse, expected", CASES)
def test_each_code_gives_a_view(given, codes, reverse, expected, device):
    x = torch.randn(given, device=device)
    layer = tpe.Reshape(codes, reverse=reverse)
    for y in (tpe.reshape(x, codes, reverse=reverse), layer(x), torch.jit.script(layer)(x)):
        assert torch.equal(y, x.view(expected))
        assert y.data_ptr() == x.data_ptr()


def test_strides_that_allow_no_view_give_a_copy_with_a_gradient(device):
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    y = tpe.reshape(x.transpose(1, 2), (0, -3))
    assert torch.equal(y, x.transpose(1, 2).flatten(1))
    assert torch.equal(torch.autograd.grad(y, x, y)[0], x)


def test_out_is_filled_and_returned(device):
    x, out = torch.randn(2, 3, 4, device=device), torch.empty(4, 6, device=device).T
    assert tpe.reshape(x, (-3, 0), out=out) is out
    assert torch.equal(out, x.flatten(0, 1))


@pytest.mark.parametrize(
    "codes, options, error, message",
    [
        ((-5, 2), {}, ValueError, "got -5 in"),
        ((-1, -1), {}, ValueError, r"only one size with -1, got \[-1, -1\]"),
        ((0, -4, 3), {}, ValueError, "-4 takes two sizes"),
        ((-4, -1, -1, -2), {}, ValueError, "-4 takes two sizes"),
        ((-4, 0, -1, -2), {}, ValueError, "-4 takes two sizes"),
        ((0, -4, 2, -1, 0), {}, RuntimeError, r"cannot split size 3 into \[2, -1\]"),
        ((0, 0, 0, 0), {}, RuntimeError, r"code 0 .* shape \[2, 3, 4\]"),
        ((0, 0, -3), {}, RuntimeError, "code -3"),
        ((5, -1), {}, RuntimeError, "invalid for input of size 24"),
        ((2.0, -1), {}, TypeError, "shape takes integers, got 2.0"),
        ((-1,), {"out": torch.empty(2, 24)}, RuntimeError, r"out must have shape \[24\]"),
        ((-1,), {"out": torch.empty(24).long()}, RuntimeError, "torch.int64"),
        ((-1,), {"out": [0]}, TypeError, "out must be a Tensor"),
    ],
)
def test_a_wrong_call_names_its_value(codes, options, error, message):
    with pytest.raises(error, match=message):
        tpe.reshape(torch.zeros(2, 3, 4), codes, **options)


def test_a_layer_checks_its_codes_at_once():
    with pytest.raises(ValueError, match="-4 takes two sizes"):
        tpe.Reshape((0, -4))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]).module()


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: model,
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: saved_and_loaded(torch.jit.script(model)),
        lambda model, x: saved_and_loaded(torch.jit.trace(model, x)),
        lambda model, x: torch.fx.symbolic_trace(model),
        exported,
    ],
    ids=["eager", "pickle", "script", "trace", "fx", "export"],
)
def test_a_generator_in_one_sequential_takes_any_batch(capture, device):
    linear, up = nn.Linear(5, 48), tpe.ConvTranspose1d(3, 2, 4, 2, 1)
    model = nn.Sequential(linear, tpe.Reshape((0, -4, -1, 16)), up, tpe.Reshape((-3, 0))).to(device)
    captured = capture(model, torch.randn(4, 5, device=device))
    x = torch.randn(7, 5, device=device)
    expected = torch.conv_transpose1d(linear(x).view(7, 3, 16), up.weight, up.bias, 2, 1)
    torch.testing.assert_close(captured(x), expected.flatten(0, 1))


def test_one_compiled_graph_serves_all_sizes(device):
    torch.compiler.reset()
    counter, layer = CompileCounter(), tpe.Reshape((-3, -4, -1, 4))
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 8), (5, 2, 20), (3, 3, 12)]:
        x = torch.randn(shape, device=device)
        assert torch.equal(compiled(x), x.view(shape[0] * shape[1], -1, 4))
    assert counter.frame_count == 1
