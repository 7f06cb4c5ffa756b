"""Our layers hand stock only what it makes correctly."""

import ast
import os
import subprocess
import sys

import hand_offs
import pytest
import torch
from enabled import forced, ran

import torch_pad_ext as tpe


def test_seeded_hand_offs_neither_crash_nor_go_wrong():
    command = [sys.executable, hand_offs.__file__, "0", "300"]
    environment = os.environ | {"MALLOC_PERTURB_": "85"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    last = result.stdout.splitlines()[-1]
    assert result.returncode == 0, (last, result.stderr)
    made = ast.literal_eval(last.partition(": ")[2])
    assert min(made["whole"], made["passes"], made["ours"]) > 50


def test_a_map_shorter_than_the_kernel_goes_to_stock_only_forwards():
    x, w = torch.randn(2, 16, 4, 9), torch.randn(16, 16, 7, 7, requires_grad=True)
    with forced("aten"):
        ran()
        output = tpe.conv2d(x, w, padding=3)
        assert not ran()
        output.backward(output.detach())
        assert ran()
    wanted = torch.conv2d(x.double(), w.double(), padding=3)
    torch.testing.assert_close(output, wanted, rtol=0, atol=1e-3, check_dtype=False)


def oddly_strided():
    layer = tpe.Conv2d(4, 8, (1, 3))
    layer.weight.data = torch.empty_strided((8, 4, 1, 3), (12, 1, 1, 4)).copy_(layer.weight.data)
    return layer


@pytest.mark.parametrize(
    ("make", "shape", "channels_last"),
    [
        (lambda: tpe.Conv2d(3, 16, 1, stride=2), (1, 3, 96, 96), True),
        (lambda: tpe.Conv3d(1, 64, 7, 2, 3), (1, 1, 6, 6, 6), False),
        (oddly_strided, (1, 4, 24, 24), True),
    ],
    ids=["crashes", "garbage", "raises"],
)
def test_a_layer_that_trips_stock_trains(make, shape, channels_last, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    layer, x = make(), torch.randn(shape)
    x = (x.contiguous(memory_format=torch.channels_last) if channels_last else x).requires_grad_()
    wide = [t.detach().double().contiguous().requires_grad_() for t in (x, *layer.parameters())]
    options = {"stride": layer.stride, "padding": layer.padding}
    wanted = torch.autograd.grad(hand_offs.expected(*wide, options, "zeros").square().sum(), wide)
    for candidate in "", "aten":
        with forced(candidate):
            found = torch.autograd.grad(layer(x).square().sum(), (x, *layer.parameters()))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "options"),
    [
        ((1, 8, 384, 384), (8, 1, 3, 3), torch.float32, {"groups": 8, "padding": 1}),
        ((2, 16, 33, 33), (16, 1, 3, 3), torch.bfloat16, {"groups": 16, "dilation": 2}),
        ((1, 24, 33, 33), (8, 24, 3, 3), torch.bfloat16, {"dilation": 2}),
        ((1, 16, 8, 8), (64, 16, 8, 8), torch.bfloat16, {"stride": 8}),
        ((1, 3, 96, 96), (16, 3, 1, 1), torch.float32, {"stride": 2}),
    ],
    ids=["long sums", "dilated groups", "dilated", "one window", "strided pointwise"],
)
def test_a_weight_gradient_that_stock_gets_wrong_stays_ours(shape, kernel, dtype, options):
    x = torch.rand(shape).to(dtype, memory_format=torch.channels_last)
    w = torch.rand(kernel, dtype=dtype, requires_grad=True)
    for function in tpe.conv2d, torch.conv2d:
        with tpe.enable(), forced("aten"):
            output = function(x, w, **options)
            ran()
            output.backward(output.detach())
            assert ran()
