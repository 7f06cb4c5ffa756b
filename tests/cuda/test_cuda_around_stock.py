"""The epilogue, and our passes around stock's convolution: on a GPU, or on the host stand-in."""

from dataclasses import replace

import cuda_cases
import oracle
import pytest
import torch
import torch.nn.functional as F
from cases import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, ConvCase
from cuda_cases import NARROW, assert_matches, calls_of, forced, layer, ops, private, watching

from torch_pad_ext._spec.neighbours import ACTIVATIONS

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


FOLLOWERS = [
    *[(name, ()) for name in ("relu", "relu6", "hardswish", "hardsigmoid", "silu", "gelu")],
    *[("sigmoid", ()), ("tanh", ()), ("leaky_relu", (0.25,)), ("gelu", ("tanh",)), ("elu", (2.0,))],
]


@pytest.mark.parametrize(
    "algorithm", ["gemm_64x128", "depthwise", "channels_last", "general", "aten"]
)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_the_epilogue(algorithm, dtype):
    groups = 8 if algorithm == "depthwise" else 1
    for n, (name, numbers) in enumerate(FOLLOWERS):
        transposed, width = n % 2 == 0, 8 if n % 3 else 7
        case = layer((2, 8, 3, width), 8 // groups, 3, 1, 1, groups)
        if algorithm == "aten" and n % 4 == 3:
            case = replace(case, layouts=("channels_last",) * 3)
        plain = "conv_transpose" if transposed else "padded_conv"
        x, w, bias, *rest = map(whole, calls_of(case, dtype)[plain])
        # Each row is a strided view, and they are float32 or of the input's dtype.
        rows = (torch.rand(8, 4, device=x.device) + 0.5).to(dtype if n % 2 else None).unbind(1)
        scale, shift, mean, variance = rows[: 4 if n < 8 else 0] or [None] * 4
        with forced(algorithm) as ran:
            activation = ACTIVATIONS[name](*numbers)[:3]
            norm = scale, shift, mean, variance, 1e-3
            actual = private.fused_conv(x, w, bias, transposed, *rest, *norm, *activation)
        assert ran == {algorithm} - {"aten"}
        expected = torch.from_numpy(getattr(oracle, plain)(x, w, bias, *rest))
        if scale is not None:
            wide = [row.cpu().double() for row in (mean, variance, scale, shift)]
            expected = F.batch_norm(expected, *wide, eps=1e-3)
        options = {"approximate": numbers[0]} if name == "gelu" and numbers else {}
        expected = getattr(F, name)(expected, *([] if options else numbers), **options)
        assert_matches(actual, expected.numpy(), name)


def test_an_epilogue_that_our_kernels_lack_is_refused():
    for case, dtype, message in [
        (layer((1, 2, 5), 2, 3, 1), torch.float64, "must not be float64"),
        (layer((0, 2, 5), 2, 3, 1), torch.float32, "may be empty"),
    ]:
        x, w, bias, *rest = calls_of(case, dtype)["conv_transpose"]
        with pytest.raises(RuntimeError, match=message):
            private.fused_conv(x, w, bias, True, *rest, first=0.0)
