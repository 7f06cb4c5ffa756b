"""Our passes around stock's convolution: on a GPU, or on the host stand-in."""

from dataclasses import replace

import cuda_cases
import oracle
import pytest
import torch
from cases import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, ConvCase
from cuda_cases import NARROW, assert_matches, calls_of, forced, layer, ops, watching

pytestmark = cuda_cases.needs_kernels


def whole(tensor):
    """Small integers, whose sums stock cannot round differently."""
    return tensor.round().clamp(-1, 1) if isinstance(tensor, torch.Tensor) else tensor


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        layer((3, 8, 131), 72, 3, 1, 1, mode=REFLECT),
        layer((2, 16, 5, 9), 8, 4, 2, 1, groups=2),
        layer((1, 8, 7, 10), 8, 3, 1, 1, mode=CIRCULAR),
        layer((1, 8, 3, 4, 5), 16, 3, 1, 1, mode=REPLICATE),
        # Causal, with zeros.
        ConvCase(2, 1, 8, 8, (11,), (3,), (11,), (1,), (4,), (2,), (0,)),
    ],
)
def test_the_way_round_a_channels_last_kernel(case, dtype):
    calls, taken = calls_of(case, dtype), set()
    for name in "padded_conv", "conv_transpose", "conv", "padded_conv_input":
        arguments = [*map(whole, calls[name])]
        with forced("channels_last") as ran:
            actual = getattr(ops, name)(*arguments)
        assert actual.is_contiguous()
        assert_matches(actual, getattr(oracle, name)(*arguments), name)
        taken |= {name} if "channels_last" in ran else set()
    assert "padded_conv" in taken and (len(taken) == 4 or case.offset == (4,))


def test_channels_that_fill_no_pack_do_not_take_it():
    with forced("channels_last") as ran:
        ops.conv(*calls_of(layer((1, 8, 9), 6, 3, 1))["conv"])
    assert "channels_last" not in ran


@pytest.mark.parametrize(
    "case",
    [
        layer((2, 4, 9, 5), 3, 4, 2, 1, groups=2),
        layer((2, 3, 9), 1, 12, 2, 5, groups=3, mode=REPLICATE),
        layer((1, 2, 5, 6), 3, 3, 2, 1, mode=SYMMETRIC),
        # A transposed layer that is cropped at its end alone, and one at its start alone.
        replace(layer((1, 2, 7), 3, 6, 2), output_size=(14,)),
        replace(layer((1, 2, 7), 3, 6, 2), output_size=(14,), offset=(4,)),
    ],
)
def test_by_default_a_raw_operator_sums_in_stock(case):
    for name, arguments in calls_of(case).items():
        with watching() as ran:
            actual = getattr(ops, name)(*arguments)
        assert_matches(actual, getattr(oracle, name)(*arguments), name)
        assert not ran & {*cuda_cases.GEMMS, "depthwise", "channels_last"}, name


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (layer((1, 8, 2, 2, 2, 2), 8, 2, 2), "general"),
        (layer((1, 8, 40), 8, 3, 1, -2), "general"),
        (layer((4, 8, 400), 1, 3, 1, -2, groups=8), "depthwise"),
    ],
)
def test_what_stock_cannot_express_is_ours_without_the_tensor_cores(case, expected):
    arguments = calls_of(case, torch.bfloat16)["conv_transpose"]
    with watching() as ran:
        assert_matches(ops.conv_transpose(*arguments), oracle.conv_transpose(*arguments))
    assert ran == {expected}
