"""A subclass that passes stock's calls on reaches our kernels, and any other keeps its meaning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_pad_ext as tpe

aten = torch.ops.aten
ROUTES = {
    "convert": lambda model: tpe.convert(copy.deepcopy(model), convolutions=True),
    "freeze": tpe.freeze,
}


class Noted(Tensor):
    """Carries the names of the pads and convolutions that made it."""

    notes = ()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Noted) and result is not args[0]:
            name = function.__name__
            result.notes = args[0].notes + ((name,) if "conv" in name or "pad" in name else ())
        return result


class Bare(Tensor):
    pass


class Unwrapping(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args = [each.as_subclass(Tensor) if isinstance(each, cls) else each for each in args]
        result = function(*args, **(kwargs or {}))
        return result.as_subclass(cls) if isinstance(result, Tensor) else result


class Binarised(Tensor):
    """Gives convolutions another meaning."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.conv_transpose2d):
            args = args[0], args[1].sign() / 16, *args[2:]
        return super().__torch_function__(function, types, args, kwargs)


class Operators(TorchDispatchMode):
    """Lists the pads and convolutions that run."""

    def __enter__(self):
        self.names = []
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "conv" in op.__name__ or "pad" in op.__name__:
            self.names.append(str(op.overloadpacket))
        return op(*args, **(kwargs or {}))


def network():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.ReflectionPad2d(1),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular"),
        nn.ConvTranspose2d(8, 4, 4, 2, 1),
    ).eval()


@pytest.mark.parametrize("kind", [Bare, Noted, Unwrapping, Binarised])
@pytest.mark.parametrize("route", ROUTES)
def test_a_subclass_gets_stocks_result_from_our_kernels(route, kind, device):
    stock, x = network().to(device), torch.randn(2, 4, 6, 7, device=device).as_subclass(kind)
    ours = ROUTES[route](stock)
    with torch.no_grad():
        expected = stock(x)
        with Operators() as names:
            actual = ours(x)
    assert type(actual) is kind
    assert getattr(actual, "notes", None) == getattr(expected, "notes", None)
    assert_close(actual.as_subclass(Tensor), expected.as_subclass(Tensor))
    assert len(names) == (4 if kind is Bare else 5), names  # Only it lets a layer's pad be fused.
    assert all("torch_pad_ext" in name for name in names), names


@pytest.mark.parametrize("kind", [Bare, Noted])
def test_a_subclass_trains_on_our_kernels(kind, device):
    stock, x = network().to(device), torch.randn(2, 4, 6, 7, device=device, requires_grad=True)
    ours = ROUTES["convert"](stock)
    loss = ours(x.as_subclass(kind)).square().mean()
    with Operators() as names:
        actual = torch.autograd.grad(loss, [x, *ours.parameters()])
    expected = torch.autograd.grad(stock(x).square().mean(), [x, *stock.parameters()])
    assert_close([each.as_subclass(Tensor) for each in actual], list(expected))
    assert names and all("torch_pad_ext" in name for name in names), names


@pytest.mark.parametrize("route", ROUTES)
def test_a_monai_network_keeps_its_metadata(route, device):
    monai = pytest.importorskip("monai")
    stock = monai.networks.nets.UNet(3, 1, 2, (4, 8), (2,), num_res_units=1).eval().to(device)
    affine = torch.diag(torch.tensor([2.0, 3, 4, 1]))
    scans = [monai.data.MetaTensor(torch.randn(1, 8, 8, 8), affine, {"id": id}) for id in "ab"]
    x, ours = monai.data.list_data_collate(scans).to(device), ROUTES[route](stock)
    with torch.no_grad():
        expected = stock(x)
        with Operators() as names:
            actual = ours(x)
    assert type(actual) is monai.data.MetaTensor and actual.is_batch
    assert actual[1].meta["id"] == "b" and torch.equal(actual.affine, expected.affine)
    assert_close(actual.as_tensor(), expected.as_tensor(), rtol=1e-4, atol=1e-4)
    assert names and all("torch_pad_ext" in name for name in names), names


@pytest.mark.parametrize("kind", [Noted, Binarised])
@pytest.mark.parametrize("route", ROUTES)
def test_the_backend_reaches_our_kernels_whether_or_not_dynamo_follows(route, kind, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module)
    stock = nn.Sequential(nn.Conv2d(32, 32, 3)).eval()
    x = torch.randn(1, 32, 24, 24).as_subclass(kind)
    torch.compiler.reset()
    ours = torch.compile(ROUTES[route](stock), backend="torch_pad_ext", fullgraph=kind is Binarised)
    with torch.no_grad():
        expected = stock(x)
        ours(x)
        with torch.profiler.profile() as profile:
            actual = ours(x)
    assert type(actual) is kind
    assert getattr(actual, "notes", None) == getattr(expected, "notes", None)
    assert_close(actual.as_subclass(Tensor), expected.as_subclass(Tensor), rtol=1e-4, atol=1e-4)
    names = {event.name for event in profile.events()}
    assert any("torch_pad_ext::" in name for name in names) and "aten::conv2d" not in names


class Functional(nn.Conv2d):
    def forward(self, x):
        return tpe.conv2d(x, self.weight, self.bias, padding=1, padding_mode="symmetric")


@pytest.mark.parametrize(
    "make, size",
    [
        (lambda: tpe.Conv2d(2, 4, 3), (4, 4)),
        (lambda: tpe.Conv2d(2, 4, 3, 2, 1, groups=2, bias=False, padding_mode="reflect"), (5, 5)),
        (lambda: tpe.Conv1d(2, 4, 4, padding="same"), (7,)),
        (lambda: tpe.Conv1d(2, 4, 3, padding="causal", dilation=2), (7,)),
        (lambda: tpe.Conv3d(2, 4, 2, padding=1, padding_mode="circular"), (3, 3, 3)),
        (lambda: Functional(2, 4, 3), (4, 4)),
    ],
)
def test_per_sample_gradients_are_those_of_each_sample_alone(make, size):
    layer, x = make().double(), torch.randn(3, 2, *size, dtype=torch.float64)
    call_for_per_sample_grads(layer)(x).square().sum().backward()
    parameters = list(layer.parameters())
    for index, sample in enumerate(x):
        expected = torch.autograd.grad(layer(sample).square().sum(), parameters)
        assert_close([each.grad_sample[index] for each in parameters], list(expected))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "saved, repeated",
    [
        ([], {"pad", "padded_conv", "conv_transpose"}),
        ([aten.convolution.default], {"pad"}),
        ([aten.convolution.default, aten.reflection_pad2d.default], set()),
    ],
)
def test_a_policy_that_saves_stocks_operators_saves_ours(saved, repeated, compiled, device):
    layers = nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 4, 2)
    stock = nn.Sequential(*layers, nn.Tanh()).to(device)
    ours, x = ROUTES["convert"](stock), torch.randn(2, 4, 6, 7, device=device)

    def contexts():
        return create_selective_checkpoint_contexts(saved)

    def run(x):
        return checkpoint(ours, x, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    loss = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x).sum()
    with Operators() as names:
        actual = torch.autograd.grad(loss, list(ours.parameters()))
    assert_close(actual, torch.autograd.grad(stock(x).sum(), list(stock.parameters())))
    forward = {"pad", "padded_conv", "conv_transpose"}
    assert {name.removeprefix("torch_pad_ext.") for name in names} & forward == repeated
