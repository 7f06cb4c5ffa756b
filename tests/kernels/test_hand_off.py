"""A layer that is handed to stock gives what our own direct sum gives, with the same strides."""

import contextlib
import random

import pytest
import torch
from enabled import PRIVATE, assert_same, forced, ran
from forcing import fused_layer
from torch.nn import functional as F

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import Choice
from torch_pad_ext._ops.shortcuts import forget
from torch_pad_ext._spec.neighbours import Activation, Epilogue, Norm

OPS = torch.ops.torch_pad_ext
NONE, MATRICES, DOT_PRODUCTS = range(3)


def laid_out(rng, shape, dtype):
    values = torch.randn(shape).to(dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.4 else values


def check(seed):
    """Returns whether the layer of this seed was handed over."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, transposed, groups = rng.randint(1, 3), rng.random() < 0.4, rng.choice([1, 1, 2])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    size, kernel, stride, dilation, offset, modes = (
        rng.choices(values, k=rank)
        for values in (
            [1, 4, 7, 7],
            [1, 2, 3],
            [1, 1, 1, 1, 2, 3],
            [1, 1, 2],
            [0] * 5 + [1] * 5 + [3, -1],
            [0] * (30 if transposed else 3) + [1, 2, 3, 4],
        )
    )
    result = []
    for n, k, s, d, before in zip(size, kernel, stride, dilation, offset, strict=True):
        reach, after = (k - 1) * d + 1, before + rng.choice([0, 0, 0, 0, -1, 1])
        both = before + after
        result.append(
            max((n - 1) * s + reach - both if transposed else (n + both - reach) // s + 1, 1)
        )
    batch, inputs, outputs = rng.choices([1, 2, 3], k=3)
    x = laid_out(rng, [batch, groups * inputs, *size], dtype)
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    w, bias = laid_out(rng, channels + kernel, dtype), torch.randn(groups * outputs).to(dtype)
    residual = laid_out(rng, [batch, groups * outputs, *result], dtype)
    input_slope, slope = rng.choices([0, 0.25, 1], k=2)
    epilogue = Epilogue(Norm(*torch.randn(2, groups * outputs)), residual, Activation(0, slope))
    geometry = result, stride, offset, dilation, groups, modes
    op, kept = OPS.conv_transpose if transposed else OPS.padded_conv, x.clone()

    to_input, to_weight = (
        (OPS.conv, OPS.conv_weight)
        if transposed
        else (OPS.padded_conv_input, OPS.padded_conv_weight)
    )

    def results():
        fused = fused_layer(x, w, bias, transposed, geometry, epilogue, input_slope)
        return [op(x, w, None, *geometry), fused]

    def gradients():
        both = to_weight(x, residual, seed % 2 == 0, kernel, *geometry[1:])
        return [to_input(residual, w, size, *geometry[1:]), *both]

    with forced("direct"):
        expected, expected_gradients = results(), gradients()
    ran()
    with forced("aten"), tpe.enable() if seed % 8 == 0 else contextlib.nullcontext():
        assert_same(results(), expected, f"seed {seed}")
        handed = Choice.read(PRIVATE.explain(x, w, transposed, *geometry)).name == "aten"
        assert handed == (not ran())
        assert_same(gradients(), expected_gradients, f"gradients of seed {seed}")
    assert torch.equal(x, kept)
    return handed


def test_random_layers():
    assert 200 < sum(check(seed) for seed in range(750)) < 750


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_explain_says_aten_and_gradients_still_flow(mode):
    layer, x = tpe.Conv2d(8, 8, 3, padding=1, padding_mode=mode), torch.randn(2, 8, 9, 9)
    padded = F.pad(x, (1, 1, 1, 1), "constant" if mode == "zeros" else mode)
    with forced("aten"):
        assert tpe.explain(layer, x) == ("aten", "aten", None)
        ours, stock = layer(x), F.conv2d(padded, layer.weight, layer.bias)
        grads = [torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in (ours, stock)]
    assert_same([ours, grads[0]], [stock, grads[1]])
    with forced("direct"):
        assert tpe.explain(layer, x).algorithm == "direct"


def test_autocast_does_not_reach_stocks_call():
    x, w = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3)
    geometry = [7, 7], [1, 1], [0, 0], [1, 1], 1, [0, 0]
    with forced("aten"), torch.autocast("cpu"):
        ours = PRIVATE.fused_conv(x, w, None, False, *geometry)
    assert_same([ours], [F.conv2d(x, w)])


@contextlib.contextmanager
def bfloat16_units(units):
    PRIVATE.force_bfloat16_units(units)
    forget()
    try:
        yield
    finally:
        PRIVATE.force_bfloat16_units(-1)
        forget()


DENSE = {
    "plain": lambda: tpe.Conv2d(32, 48, 3, padding=1),
    "causal": lambda: tpe.Conv1d(32, 32, 5, padding="causal"),
    "transposed": lambda: tpe.ConvTranspose2d(32, 16, 4, 2, 1),
    "stock": lambda: torch.nn.Conv2d(32, 48, 3, padding=1),
}


def training_step(layer, dtype):
    """Its results, and our algorithms that ran in it under `enable()`."""
    torch.manual_seed(0)
    layer = layer().to(dtype)
    size = [24, 24] if layer.weight.dim() == 4 else [600]
    x = torch.randn(1, layer.in_channels, *size, dtype=dtype, requires_grad=True)
    ran()
    with tpe.enable():
        y = layer(x)
        results = [y, *torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y))]
    return results, ran() - {"copy"}


@pytest.mark.parametrize("name", DENSE)
def test_dense_bfloat16_layers_go_to_stocks_matrix_units(name):
    with bfloat16_units(NONE):
        expected, algorithms = training_step(DENSE[name], torch.bfloat16)
        assert algorithms
    with bfloat16_units(MATRICES):
        actual, algorithms = training_step(DENSE[name], torch.bfloat16)
        assert not algorithms
        assert training_step(DENSE[name], torch.float32)[1]
    assert_same(actual, expected)


def test_matrix_units_leave_depthwise_layers_ours_and_reach_frozen_ones():
    x = torch.randn(1, 32, 24, 24, dtype=torch.bfloat16)
    frozen = tpe.freeze(DENSE["plain"]().bfloat16())
    with bfloat16_units(MATRICES):
        assert training_step(lambda: tpe.Conv2d(64, 64, 5, groups=64), torch.bfloat16)[1]
        assert tpe.explain(frozen, x).algorithm == "aten"
    with bfloat16_units(NONE):
        assert tpe.explain(frozen, x).algorithm != "aten"


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: tpe.Conv2d(960, 320, 1), (8, 960, 7, 7)),
        (lambda: tpe.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
    ],
    ids=["pointwise", "stem"],
)
def test_dot_products_take_the_bfloat16_layers_on_which_we_are_not_far_ahead(make, shape):
    layer = make().bfloat16()
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last)
    for units in NONE, DOT_PRODUCTS:
        with bfloat16_units(units):
            assert (tpe.explain(layer, x).algorithm == "aten") == (units != NONE)


@pytest.mark.parametrize("stride", [2**14, 2**20])
def test_a_stride_that_would_crash_stock_stays_ours(stride):
    x = torch.randn(2, 32, 100, 1).to(memory_format=torch.channels_last)
    w = torch.randn(32, 32, 3, 1)
    with forced("aten"):
        ours = OPS.conv_transpose(x, w, None, [100, 1], [1, stride], [1, 0], [1, 1], 1, [0, 0])
    torch.testing.assert_close(ours, F.conv_transpose2d(x, w, padding=(1, 0)), rtol=0, atol=1e-4)


def last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


# The input's shape, the weight's shape and strides, and the stride, padding and groups.
TRIPPING = {
    "only padding": ((16, 10, 4, 1), (10, 5, 3, 1), (15, 1, 5, 5), (1, 2), (0, 1), 2),
    "pointwise": ((16, 5, 8, 8), (16, 5, 1, 1), (5, 1, 5, 5), (2, 1), (0, 0), 1),
    "odd stride": ((1, 4, 1, 8), (32, 2, 1, 3), (6, 1, 1, 2), (1, 1), (1, 2), 2),
    "one channel": ((2, 1, 8, 4), (2, 1, 3, 4), (12, 1, 4, 1), (1, 3), (2, 0), 1),
    "short map": ((2, 16, 1, 13), (16, 1, 3, 1), (3, 1, 1, 1), (1, 3), (2, 1), 16),
}


@pytest.mark.parametrize("name", TRIPPING)
def test_a_layer_that_trips_stock_stays_ours(name):
    shape, kernel, strides, stride, padding, groups = TRIPPING[name]
    x, w = last(*shape), torch.empty_strided(kernel, strides).normal_()
    wide = [t.double().contiguous().requires_grad_() for t in (x, w)]
    expected = F.conv2d(*wide, None, stride, padding, 1, groups)
    grad, geometry = last(*expected.shape), (stride, padding, [1, 1], groups, [0, 0])
    with forced("aten"):
        ran()
        output = OPS.padded_conv(x, w, None, expected.shape[2:], *geometry)
        of_weight = OPS.padded_conv_weight(x, grad, False, kernel[2:], *geometry)[0]
        assert ran()
        gradients = [OPS.padded_conv_input(grad, w, shape[2:], *geometry), of_weight]
    expected.backward(grad.double())
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=1e-4)
    torch.testing.assert_close(gradients, [t.grad.float() for t in wide], rtol=0, atol=1e-3)


def test_the_weight_gradient_of_a_widely_padded_volume_stays_ours():
    x, grad = torch.randn(2, 16, 4, 4, 4), torch.randn(2, 16, 6, 6, 6)
    geometry = [3] * 3, [1] * 3, [2] * 3, [1] * 3, 1, [0] * 3
    with forced("aten"):
        ran()
        gradient = OPS.padded_conv_weight(x, grad, False, *geometry)[0]
        assert ran()
    expected = torch.nn.grad.conv3d_weight(x.double(), gradient.shape, grad.double(), padding=2)
    torch.testing.assert_close(gradient, expected.float(), rtol=0, atol=1e-3)
