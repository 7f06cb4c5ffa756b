"""The anti-aliased activation's operator, against stock in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from forcing import AVAILABLE, forced
from torch.utils.flop_counter import FlopCounterMode

from torch_pad_ext._rewrite.compile.antialias import antialiased_snake

each_instruction_set = pytest.mark.parametrize("instruction_set", AVAILABLE)


def repeated(signal, first, count):
    return signal[..., torch.arange(first, first + count).clamp(0, signal.shape[-1] - 1)]


def expected(input, up, down, alpha, inv_beta, gain, crop, doubled_size, pad, output_size):
    input, up, down, alpha, inv_beta = (t.double() for t in (input, up, down, alpha, inv_beta))
    margin, groups = abs(crop) + up.shape[-1], input.shape[1]
    padded = repeated(input, -margin, 2 * margin + doubled_size)
    y = gain * F.conv_transpose1d(padded, up, stride=2, groups=groups)
    y = y.narrow(2, 2 * margin + crop, doubled_size)
    snake = y + inv_beta * (y * alpha).sin() ** 2
    padded = repeated(snake, -pad, 2 * output_size - 2 + down.shape[-1])
    return F.conv1d(padded, down, stride=2, groups=groups)


def bigvgan(length, channels=3, batch=2):
    up, down = torch.randn(2, channels, 1, 12) / 4
    alpha, inv_beta = torch.rand(2, 1, channels, 1) + 0.5
    input = torch.randn(batch, channels, length)
    return [input, up, down, alpha, inv_beta, 2.0, 5, 2 * length, 5, length]


def check(arguments):
    result = antialiased_snake(*arguments).double()
    torch.testing.assert_close(result, expected(*arguments), rtol=1e-5, atol=1e-5, equal_nan=True)


@each_instruction_set
def test_every_length(instruction_set):
    with forced(instruction_set=instruction_set):
        for length in (*range(1, 36), 63, 64, 65, 129, 1023, 1024, 1025, 1027, 2500):
            check(bigvgan(length))


@each_instruction_set
def test_any_filters_crops_pads_and_strides(instruction_set):
    pick = random.Random(0)
    with forced(instruction_set=instruction_set):
        for _ in range(150):
            length, channels = pick.choice([1, 2, 7, 50, 1100]), pick.randint(1, 3)
            input = pick.choice(
                [
                    torch.randn(2, channels, length),
                    torch.randn(length, channels, 2).permute(2, 1, 0),
                ]
            )
            up, down = (
                (torch.randn(pick.choice([1, channels]), 1, 2 * taps) / (2 * taps**0.5))[
                    ..., ::2
                ].expand(channels, 1, taps)
                for taps in pick.choices([1, 2, 3, 7, 12, 41], k=2)
            )
            shapes = [(), (1,), (channels, 1), (1, channels, 1)]
            alpha, inv_beta = (torch.randn(pick.choice(shapes)) for _ in range(2))
            crop, pad = pick.choices([-2300, -9, -1, 0, 1, 4, 5, 40, 2300], k=2)
            doubled, outputs = (max(n * length + pick.randint(-9, 9), 1) for n in (2, 1))
            check([input, up, down, alpha, inv_beta, -1.5, crop, doubled, pad, outputs])


@each_instruction_set
@pytest.mark.parametrize("largest", [1e-3, 2, 100, 16384, 40000, 1e9, 1e30])
def test_the_sine_is_as_exact_as_float32(instruction_set, largest):
    """Powers of two keep the angle exact, and make the snake's linear part negligible."""
    angles = (2 * torch.rand(1, 1, 20001) - 1) * largest
    one, scale = torch.ones(1, 1, 1), torch.tensor(2.0**60)
    with forced(instruction_set=instruction_set):
        sizes = 0, 2 * angles.numel(), 0, angles.numel()
        result = antialiased_snake(angles / scale, one, one, scale, scale, 1.0, *sizes) / scale
    exact = angles.double().sin() ** 2 + angles.double() / 2.0**120
    torch.testing.assert_close(result.double(), exact, rtol=5e-7, atol=1e-7 * min(largest, 1) ** 2)


@each_instruction_set
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_reach_what_they_do_in_stock(instruction_set, value):
    arguments = bigvgan(1100)
    arguments[0][0, 0, [0, 500, 1024]] = arguments[0][1, 1, -1] = arguments[3][0, 2] = value
    with forced(instruction_set=instruction_set):
        check(arguments)


def test_threads_change_no_bit():
    arguments, results = bigvgan(5000, channels=11), []
    arguments[0][0, 0, 77] = 1e9
    for threads in (1, 2, 7):
        with forced(threads=threads):
            results.append(antialiased_snake(*arguments))
    assert all(torch.equal(each, results[0]) for each in results)


def test_an_empty_batch():
    assert antialiased_snake(*bigvgan(9, batch=0)).shape == (0, 3, 9)


def test_its_fake_and_its_flops():
    arguments = bigvgan(20)
    torch.library.opcheck(
        antialiased_snake, arguments, test_utils=("test_schema", "test_faketensor")
    )
    with FlopCounterMode(display=False) as counter:
        antialiased_snake(*arguments)
    assert counter.get_total_flops() == 2 * (2 * 3 * 20) * (12 + 12)


def freed():
    tensor = torch.ones(3, 1, 12)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "place, make, message",
    [
        (0, lambda: torch.ones(2, 3, 9).double(), "input must be a float32 CPU tensor"),
        (0, lambda: torch.ones(3, 9), r"input must have shape .* got shape \[3, 9\]"),
        (0, lambda: torch.ones(2, 3, 0), "input's length must be from 1 .* got 0"),
        (1, lambda: torch.ones(2, 1, 12), r"up must have shape \[3, 1, taps\]"),
        (1, lambda: torch.ones(3, 1, 0), "at least one tap"),
        (1, freed, "up of shape .* does not fit its storage"),
        (2, lambda: torch.ones(12), r"down must have shape .* got shape \[12\]"),
        (2, lambda: torch.ones(3, 1, 12).half(), "down must have input's type"),
        (3, lambda: torch.ones(3), r"alpha must broadcast to shape \[1, 3, 1\]"),
        (4, lambda: torch.ones(0, 1), "inv_beta must broadcast"),
        (6, lambda: 2**62, "crop must be from"),
        (7, lambda: 0, "doubled_size must be from 1 .* got 0"),
        (8, lambda: -(2**61), "pad must be from"),
        (9, lambda: -1, "output_size must be from 0 .* got -1"),
    ],
)
def test_bad_arguments(place, make, message):
    arguments = bigvgan(9)
    arguments[place] = make()
    with pytest.raises(RuntimeError, match=message):
        antialiased_snake(*arguments)
