"""The backend makes BigVGAN's anti-aliased activation one call, and only where that is safe."""

import pytest
import torch
import torch.nn.functional as F
from rewritten import Rewritten, logged  # noqa: F401

ONE_PASS = "our antialiased_snake"


def upsample(x, taps, mode="replicate"):
    channels = x.shape[1]
    padded = F.pad(x, (5, 5), mode=mode)
    full = 2 * F.conv_transpose1d(padded, taps.expand(channels, -1, -1), stride=2, groups=channels)
    return full[..., 15:-15]


def downsample(y, taps, mode="replicate", stride=2, bias=None):
    channels = y.shape[1]
    padded = F.pad(y, (5, 6), mode=mode)
    return F.conv1d(padded, taps.expand(channels, -1, -1), bias, stride, groups=channels)


def snake(y, a, b):
    return y + b * torch.pow(torch.sin(y * a), 2)


def around(activation, up="replicate", **down):
    return lambda x, f, a, b: downsample(activation(upsample(x, f, up), a, b), f, **down)


def operands(length=37, dtype=torch.float32):
    shapes = (2, 3, length), (1, 1, 12), (1, 3, 1), (3, 1)
    return [torch.randn(shape, dtype=dtype) / 3 for shape in shapes]


def fused_calls(function, arguments):
    rewritten = Rewritten(function)
    ours, stocks = ([each.clone() for each in arguments] for _ in range(2))
    torch.testing.assert_close(rewritten.run(*ours), function(*stocks))
    return rewritten.calls().count(ONE_PASS)


@pytest.mark.parametrize(
    "activation",
    [
        snake,
        lambda y, a, b: (a * y).sin() ** 2 * b + y,
        lambda y, a, b: torch.add(y, (s := torch.sin(a * y)) * s * b),
        lambda y, a, b: y + b * (s := y.mul(a).sin()) * s,
        lambda y, a, b: y + (1.0 / (a.exp() + 1e-9)) * (y * a.exp()).sin().square(),
    ],
)
def test_each_spelling_is_one_pass(activation, logged):  # noqa: F811
    assert fused_calls(around(activation), operands()) == 1
    assert any("one pass" in line for line in logged())


def test_one_activation_may_feed_another():
    once = around(snake)
    assert fused_calls(lambda x, *rest: once(once(x, *rest), *rest), operands()) == 2


def test_one_graph_serves_every_length():
    rewritten = Rewritten(around(snake), dynamic=True)
    for length in (37, 50):
        arguments = operands(length)
        torch.testing.assert_close(rewritten.run(*arguments), around(snake)(*arguments))
    assert len(rewritten.graphs) == 1
    assert ONE_PASS in rewritten.calls()


def shares_the_sine(x, f, a, b):
    y = upsample(x, f)
    sine = (y * a).sin()
    return downsample(y + b * sine**2, f), sine


def writes_to(place):
    def function(x, f, a, b):
        activated = snake(upsample(x, f), a, b)
        (x, f, a, b)[place].mul_(2)
        return downsample(activated, f)

    return function


@pytest.mark.parametrize(
    "function",
    [
        shares_the_sine,
        *map(writes_to, range(4)),
        around(lambda y, a, b: y + b * (y * a).sin() ** 3),
        around(lambda y, a, b: y + b * (y * a).cos() ** 2),
        around(lambda y, a, b: y + (b * (y * a).sin()) ** 2),
        around(lambda y, a, b: 2 * y + b * (y * a).sin() ** 2),
        around(lambda y, a, b: y + b * (y * a).sin() * (y * b).sin()),
        around(lambda y, a, b: torch.add(y, b * (y * a).sin() ** 2, alpha=2)),
        around(lambda y, a, b: snake(y, a * torch.arange(2.0).view(2, 1, 1), b)),
        around(lambda y, a, b: snake(y, a, b * torch.arange(74.0))),
        around(snake, up="reflect"),
        around(snake, mode="reflect"),
        around(snake, stride=3),
        around(snake, bias=torch.ones(3)),
    ],
)
def test_anything_else_is_left(function):
    assert fused_calls(function, operands()) == 0


def test_float64_is_left():
    assert fused_calls(around(snake), operands(dtype=torch.float64)) == 0


@pytest.mark.parametrize("place", range(4))
def test_a_recorded_gradient_stops_it(place):
    arguments = operands()
    arguments[place].requires_grad_()
    assert fused_calls(around(snake), arguments) == 0


def test_every_activation_of_bigvgan_is_one_pass():
    modeling = pytest.importorskip("transformers.models.qwen2_5_omni.modeling_qwen2_5_omni")
    config = modeling.Qwen2_5OmniBigVGANConfig(
        upsample_initial_channel=16,
        upsample_rates=[5, 2],
        upsample_kernel_sizes=[11, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3, 5]],
    )
    model, mel = modeling.Qwen2_5OmniToken2WavBigVGANModel(config).eval(), torch.randn(1, 80, 6)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.15)
        rewritten = Rewritten(model)
        result, stocks = rewritten.run(mel), model(mel)
    assert (result - stocks).norm() < 1e-4 * stocks.norm()
    activations = sum(hasattr(each, "downsample") for each in model.modules())
    assert rewritten.calls().count(ONE_PASS) == activations == 13
