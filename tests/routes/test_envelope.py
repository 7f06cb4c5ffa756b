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


def test_a_depthwise_weight_gradient_with_long_sums_stays_ours():
    x = torch.rand(1, 8, 384, 384)
    w = torch.rand(8, 1, 3, 3, requires_grad=True)
    for function in tpe.conv2d, torch.conv2d:
        with tpe.enable(), forced("aten"):
            ran()
            output = function(x, w, padding=1, groups=8)
            assert not ran()
            output.backward(x)
            assert ran()
