"""Tensor subclasses see only stock operators, and other devices run without our kernels."""

import cases
import oracle
import pytest
import torch
from models import Extras, image, output_and_gradients, stock_and_ours
from torch.testing._internal.two_tensor import TwoTensor

import torch_pad_ext as tpe


class Logged(torch.Tensor):
    namespaces = set()  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.namespaces.add(getattr(function, "namespace", None))
        return super().__torch_function__(function, types, args, kwargs)


def test_a_function_subclass_keeps_its_type(device):
    model, x = Extras().to(device), image(device=device)
    for actual, expected in zip(model(x.as_subclass(Logged)), model(x), strict=True):
        assert type(actual) is Logged
        torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected)
    assert Logged.namespaces == {None}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_dispatch_subclass_trains(compiled, device):
    torch.compiler.reset()
    (stock, ours), x = stock_and_ours(device=device), image(device=device)
    ours.requires_grad_(False)
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    pair = TwoTensor(x, 2 * x).requires_grad_()
    y = run(pair)
    y.sin().sum().backward()
    expected, gradients = output_and_gradients(stock, 2 * x)
    torch.testing.assert_close((y.b, pair.grad.b), (expected, gradients[0]))


def test_the_stock_path_pads_as_the_oracle_does(device):
    for case in cases.pad_cases(150, seed=2):
        x, modes = case.input(device=device), [oracle.MODES[mode] for mode in case.modes]
        padded = tpe.pad(x.as_subclass(Logged), case.widths, modes)
        assert padded.tolist() == oracle.pad(x, case.widths, case.modes).tolist(), case
        assert padded.is_contiguous() == tpe.pad(x, case.widths, modes).is_contiguous(), case


def test_the_stock_path_convolves_as_the_oracle_does(device):
    checked = 0
    for case in cases.conv_cases(250, seed=3):
        axes = zip(
            case.size,
            case.kernel,
            case.stride,
            case.dilation,
            case.offset,
            case.output_size,
            strict=True,
        )
        after = [
            (n - 1) * s + (k - 1) * d + 1 - before - outputs for n, k, s, d, before, outputs in axes
        ]
        extra = [max(-crop, 0) for crop in after]
        if min(case.offset) < 0 or any(e >= s for e, s in zip(extra, case.stride, strict=True)):
            continue
        x, w, bias, _ = case.tensors(torch.float64, device)
        padding = [(before, max(crop, 0)) for before, crop in zip(case.offset, after, strict=True)]
        modes = [oracle.MODES[mode] for mode in case.modes]
        arguments = bias, case.stride, padding, extra, case.groups, case.dilation
        y = tpe.conv_transpose(x, w.as_subclass(Logged), *arguments, padding_mode=modes)
        assert type(y) is Logged
        oracle.assert_close(y, oracle.conv_transpose(x, w, bias, case.output_size, *case.geometry))
        checked += 1
    assert checked > 100


def test_fake_tensors_get_the_real_strides(device):
    model, x = Extras().to(device), image(device=device).to(memory_format=torch.channels_last)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = model(mode.from_tensor(x))
    assert [(y.shape, y.stride()) for y in fakes] == [(y.shape, y.stride()) for y in model(x)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("kind", [tpe.ConvTranspose2d, tpe.Conv2d])
@torch.no_grad()
def test_a_onednn_tensor_goes_to_stock(kind):
    layer, x = kind(2, 3, 4, 2, 1), image()
    torch.testing.assert_close(layer(x.to_mkldnn()).to_dense(), tpe.revert(layer)(x))


def test_another_device_runs_the_reference():
    """The lazy-tensor backend is a device that every build of torch has."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    (stock, ours), x = stock_and_ours(), image()
    y, gradients = output_and_gradients(ours.to("lazy"), x.to("lazy"))
    actual = y.cpu(), tuple(gradient.cpu() for gradient in gradients)
    torch.testing.assert_close(actual, output_and_gradients(stock, x), rtol=1e-4, atol=1e-4)
