"""Under autocast, convolutions take its dtype as stock's do, and pads keep their input's."""

import pytest
import torch
from models import image, output_and_gradients, stock_and_ours
from torch import nn

import torch_pad_ext as tpe

half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@half_types
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["ConvTranspose2d", "Conv2d"])
def test_a_training_step(name, dtype, compiled, device):
    torch.compiler.reset()
    stock, ours = (getattr(package, name)(2, 3, 4, 2, 1, device=device) for package in (nn, tpe))
    ours.load_state_dict(stock.state_dict())
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    lowered, x = torch.autocast(device, dtype), image(device=device)
    y, gradients = output_and_gradients(ours, x, lowered(run))
    assert y.dtype == lowered(stock)(x).dtype == dtype
    assert all(gradient.dtype == torch.float32 for gradient in gradients)
    tolerance = 8 * torch.finfo(dtype).eps
    expected = output_and_gradients(stock, x)
    torch.testing.assert_close((y.float(), gradients), expected, rtol=tolerance, atol=tolerance)


@half_types
def test_a_whole_model_in_inference_mode(dtype, device):
    (stock, ours), x = stock_and_ours(device=device), image(device=device)
    with torch.inference_mode(), torch.autocast(device, dtype):
        torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_doubles_and_complex_numbers_are_not_lowered(dtype, device):
    layer = tpe.ConvTranspose2d(2, 3, 3, device=device, dtype=dtype)
    x = image(device=device, dtype=dtype)
    assert torch.equal(torch.autocast(device, torch.bfloat16)(layer)(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_pad_keeps_its_dtype(dtype, device):
    with torch.autocast(device, torch.bfloat16):
        assert tpe.pad(image(device=device, dtype=dtype), (1, 1, 1, 1), "reflect").dtype == dtype


def test_vmap_keeps_autocast(device):
    layer = torch.autocast(device, torch.bfloat16)(tpe.ConvTranspose2d(2, 3, 3, device=device))
    x = image(device=device)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))


def test_a_float32_layer_stays_so_when_backward_runs_under_autocast(device):
    layer, x = tpe.ConvTranspose2d(2, 3, 3, device=device), image(device=device)
    expected = output_and_gradients(layer, x)
    with torch.autocast(device, torch.bfloat16):
        actual = output_and_gradients(layer, x, torch.autocast(device, enabled=False)(layer))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
