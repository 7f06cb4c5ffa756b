"""Inputs on which stock or another implementation fails."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import torch_pad_ext as tpe


@pytest.fixture
def x(device):
    return torch.tensor([[[1.0, 2.0, 3.0, 4.0]]], device=device)


@pytest.mark.parametrize(
    ("mode", "widths", "expected"),
    [
        ("symmetric", (2, 2), [2, 1, 1, 2, 3, 4, 4, 3]),
        ("reflect", (0, 7), [1, 2, 3, 4, 3, 2, 1, 2, 3, 4, 3]),
        ("circular", (5, 2), [4, 1, 2, 3, 4, 1, 2, 3, 4, 1, 2]),
        ("reflect", (-2, 3), [3, 4, 3, 2, 1]),
        ("circular", (-2, 3), [3, 4, 3, 4, 3]),
    ],
)
def test_wide_and_cropping_pads(x, mode, widths, expected):
    assert tpe.pad(x, widths, mode).tolist() == [[expected]]


def test_a_circular_crop_of_everything_is_an_error(x):
    with pytest.raises(RuntimeError, match=r"\(-4, 2\) leave nothing to extend"):
        tpe.pad(x, (-4, 2), "circular")


@pytest.mark.parametrize("shape", [(5,), (4, 5), (3, 4, 3, 5)])
def test_every_axis_can_be_reflected(shape, device):
    x = torch.randn(shape)
    padded = tpe.pad(x.to(device), (2, 1) * len(shape), "reflect")
    assert padded.tolist() == np.pad(x.numpy(), (2, 1), "reflect").tolist()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e4m3fn], ids=str)
def test_replicate_takes_any_dtype(x, dtype):
    padded = tpe.pad((x > 2).to(dtype), (1, 1), "replicate")
    assert padded.dtype == dtype
    assert padded.float().tolist() == [[[0, 0, 0, 1, 1, 1]]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**53 + 1),
        (torch.int64, 2**63 - 1),
        (torch.int64, -(2**63)),
        (torch.uint64, 2**64 - 1),
        (torch.complex128, 0.1 - 0.3j),
    ],
)
def test_the_fill_is_exact(x, dtype, value):
    assert tpe.pad(x.to(dtype), (1, 0), value=value).tolist() == [[[value, 1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, -1e9),
        (torch.int64, 2**63),
        (torch.int64, -(2**63) - 1),
        (torch.uint64, 2**64),
        (torch.uint64, -1),
    ],
)
def test_a_fill_out_of_range_is_an_error(x, dtype, value):
    with pytest.raises(RuntimeError, match="without overflow"):
        tpe.pad(x.to(dtype), (1, 0), value=value)


@pytest.mark.parametrize(
    "widths",
    [
        (np.int32(1), np.int64(2)),
        np.array([1, 2]),
        (torch.tensor(1), torch.tensor(2)),
        [1, 2],
        torch.Size([1, 2]),
    ],
)
def test_spellings_of_the_widths(x, widths):
    assert tpe.pad(x, widths, "reflect").tolist() == [[[2, 1, 2, 3, 4, 3, 2]]]


def test_a_pads_gradient_is_summed_in_float32(device):
    x = torch.ones(1, 1, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    tpe.pad(x, (0, 4095), "replicate").sum().backward()
    assert x.grad.tolist() == [[[1, 4096]]]


def test_more_rows_than_a_grid_axis_holds(device):
    x = torch.ones(65536, 2, device=device, requires_grad=True)
    padded = tpe.pad(x, (1, 1), "reflect")
    padded.sum().backward()
    assert padded.shape == (65536, 4) and (padded == 1).all() and (x.grad == 2).all()


def test_more_than_two_to_the_31_elements(device):
    row = (torch.arange(2**16, device=device) % 251).to(torch.uint8)
    huge = tpe.pad(row.expand(2**15 + 1, -1), (1, 2), "reflect")
    expected = torch.cat([row[1:2], row, row[-3:-1].flip(0)])
    assert huge.numel() > 2**31
    assert (huge[:: 2**10] == expected).all()
    corners = tpe.pad(huge[:: 2**15, -2:], (1, 0), "symmetric")
    assert corners.tolist() == [expected[[-2, -2, -1]].tolist()] * 2


def test_a_long_kernel_is_summed_in_float32(device):
    ones = torch.ones(1, 1, 4096, dtype=torch.bfloat16, device=device)
    assert tpe.conv_transpose1d(ones, ones)[0, 0, 4095] == 4096


def test_parameter_gradients_are_summed_in_float32(device):
    layer = tpe.ConvTranspose1d(1, 1, 1, dtype=torch.bfloat16, device=device)
    layer(torch.ones(4096, 1, 1, dtype=torch.bfloat16, device=device)).sum().backward()
    assert layer.weight.grad.item() == layer.bias.grad.item() == 4096


def test_an_infinite_weight_makes_no_nan(x):
    w = x.new_tensor([[[1, torch.inf, 1]]])
    inf = torch.inf
    assert tpe.conv_transpose1d(x, w, stride=2).tolist() == [[[1, inf, 3, inf, 5, inf, 7, inf, 4]]]


def test_a_complex_product_keeps_its_small_part(device):
    z = torch.tensor([[[1e8 + 1j]]], dtype=torch.complex64, device=device)
    assert tpe.conv_transpose1d(z, torch.ones_like(z)).item() == 1e8 + 1j


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("batch", [0, 1, 2])
def test_an_empty_output_is_returned(batch, dtype, device):
    x, w = (torch.ones(shape, dtype=dtype, device=device) for shape in ((batch, 2, 2), (2, 4, 3)))
    assert tpe.conv_transpose1d(x, w, padding=2).shape == (batch, 4, 0)


def test_meta_tensors_get_the_error_of_real_ones(device):
    for where in (device, "meta"):
        x = torch.ones(1, 1, 4, device=where)
        with pytest.raises(RuntimeError, match=r"output_padding must be .* got \[2\]"):
            tpe.conv_transpose1d(x, x, stride=2, output_padding=2)


def test_a_worked_example(x):
    w, b = x.new_tensor([[[1, 10, 100]]]), x.new_tensor([0.5])
    assert tpe.conv_transpose1d(x[..., :2], w, b, 2, 1, 1).tolist() == [
        [[10.5, 102.5, 20.5, 200.5]]
    ]


def test_expanded_and_sliced_operands(device):
    x = torch.randint(-4, 5, (2, 6, 20), device=device).float()[:, ::2, 1::3]
    w = torch.tensor([1.0, 2.0, 3.0], device=device).expand(3, 2, 3)
    expected = torch.conv_transpose1d(x.contiguous(), w.contiguous(), stride=2)
    assert torch.equal(tpe.conv_transpose1d(x, w, stride=2), expected)


MEMORY = """
import torch, torch_pad_ext as tpe

def mebibytes(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) / 1024

torch.set_num_threads(2)
torch.set_grad_enabled(False)
layer, signal = tpe.ConvTranspose1d(64, 32, 16, 8, 4), torch.ones(1, 64, 600)
for length in (600, 599, 598):
    layer(signal[..., :length])
start = mebibytes("VmRSS")
for length in range(200, 600):
    layer(signal[..., :length])
print(mebibytes("VmRSS") - start)

x, w = torch.ones(1, 4, 40, 40, 40).double(), torch.ones(4, 16, 5, 5, 5).double()
start = mebibytes("VmRSS")
y = tpe.conv_transpose3d(x, w, padding=2)
print(mebibytes("VmHWM") - start - y.nbytes / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_and_scratch_small():
    printed = subprocess.check_output([sys.executable, "-c", MEMORY], text=True)
    growth_over_400_lengths, scratch = map(float, printed.split())
    assert growth_over_400_lengths < 8
    assert scratch < 16
