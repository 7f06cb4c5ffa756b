"""`enable` and `tune` on the host stand-in, whose clock says what each test wants it to.

There "stock" is the CPU's kernel.
"""

import contextlib
import copy

import cuda_cases
import pytest
import torch
import torch.nn.functional as F
from calls import called
from cuda_cases import GEMMS, pretending, watching
from devices import standing_in
from torch import nn

import torch_pad_ext as tpe
from torch_pad_ext._rewrite.enable import choices

pytestmark = [cuda_cases.needs_stand_in, pytest.mark.filterwarnings("error:torch_pad_ext's tune")]

SLOW, FAST = 100.0, 0.01  # For stock, beside 1 for ours.


@pytest.fixture
def gpu():
    with tpe.enable(), tpe.tune():
        pass  # From now on, stock's calls pass through the stand-in's kernels and not the CPU's.
    with pretending() as pretence, torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        pretence.stock_milliseconds = SLOW
        yield pretence


def step(module, x):
    y = module(x)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], grad)]


def assert_same(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.dtype, found.stride()) == (wanted.dtype, wanted.stride())
        assert (found - wanted).abs().max() <= 2e-3 * wanted.abs().max()


def family(ran):
    return {"gemm" if name in GEMMS else name for name in ran}


def depthwise():
    return nn.Conv2d(6, 6, 3, padding=1, groups=6), torch.randn(2, 6, 9, 11, requires_grad=True)


LAYERS = [
    (nn.Conv1d(6, 10, 5, 2, 2), (2, 6, 37), {"gemm"}),
    (nn.ConvTranspose2d(6, 5, 3, 2, 1, 1), (1, 6, 7, 9), {"gemm"}),
    (nn.Conv3d(3, 5, 2, bias=False), (1, 3, 4, 5, 6), {"gemm"}),
    (
        nn.Conv2d(6, 6, 3, 1, 1, groups=6, padding_mode="reflect"),
        (2, 6, 9, 11),
        {"rows", "depthwise"},
    ),
    (nn.ConvTranspose1d(6, 6, 4, 2, groups=6), (6, 21), {"depthwise"}),
    (nn.ReplicationPad3d((1, 2, 0, 1, 2, 0)), (1, 2, 3, 4, 9), {"rows"}),
]


@pytest.mark.parametrize(("module", "shape", "ours"), LAYERS, ids=[str(row[0]) for row in LAYERS])
@pytest.mark.parametrize("stock", [SLOW, FAST])
def test_the_faster_is_kept_and_nothing_waits_again(gpu, module, shape, ours, stock):
    gpu.stock_milliseconds, x = stock, torch.randn(shape, requires_grad=True)
    expected = step(module, x)
    with tpe.enable(), tpe.tune():
        with watching() as tried:
            assert_same(step(module, x), expected)
        assert family(tried) == ours and gpu.waits > 0
        gpu.waits = 0
        with watching() as ran:
            assert_same(step(module, x), expected)
    assert family(ran) == (ours if stock == SLOW else set()) and gpu.waits == 0


@pytest.mark.parametrize("switches", [(), (tpe.enable,), (tpe.tune,)], ids=str)
def test_without_both_switches_stock_keeps_even_what_it_has_lost(gpu, switches):
    module, x = depthwise()
    expected = step(module, x)
    with tpe.enable(), tpe.tune():
        step(module, x)
    gpu.launches = gpu.waits = 0
    with contextlib.ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switch())
        torch.testing.assert_close(step(module, x), expected, rtol=0, atol=0)
        F.pad(x, (1, 1, 1, 1), "reflect")
    assert (gpu.launches, gpu.waits) == (0, 0)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "mode",
    [deterministic_algorithms, lambda: torch.backends.cudnn.flags(True, deterministic=True)],
)
def test_a_deterministic_mode_is_stocks(gpu, mode):
    with tpe.enable(), tpe.tune(), mode():
        step(*depthwise())
    assert (gpu.launches, gpu.waits) == (0, 0)


def test_a_capture_times_nothing_and_uses_what_was_timed(gpu):
    module, x = depthwise()
    with tpe.enable(), tpe.tune():
        gpu.capturing = 1
        module(x)
        assert (gpu.launches, gpu.waits) == (0, 0)
        gpu.capturing = 0
        module(x)
        gpu.capturing, gpu.launches, gpu.waits = 1, 0, 0
        module(x)
    assert (gpu.launches, gpu.waits) == (1, 0)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_operands_that_would_prove_nothing_are_not_timed(gpu, value):
    module, x = depthwise()
    with tpe.enable(), tpe.tune():
        module(torch.full_like(x, value))
        assert (gpu.launches, gpu.waits) == (0, 0)
        module(x)
    assert gpu.waits > 0


def test_a_result_that_overflows_stays_stocks_without_a_warning(gpu):
    x, w = torch.full((1, 2, 40), 6e4).half(), torch.ones(2, 1, 3).half()
    with tpe.enable(), tpe.tune():
        F.conv1d(x, w, groups=2)
        with watching() as ran:
            assert F.conv1d(x, w, groups=2).isinf().all()
    assert not ran


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (depthwise()[0], r"dropped depthwise.*output of a convolution with input \[2, 6, 9, 11\]"),
        (nn.ReflectionPad2d(1), r"a pad with input \[2, 6, 9, 11\] and widths \[1, 1, 1, 1\]"),
    ],
)
def test_a_wrong_kernel_is_dropped_with_one_warning(gpu, module, named):
    x = depthwise()[1]
    expected, gpu.idles = module(x), 1
    with tpe.enable(), tpe.tune(), pytest.warns(UserWarning, match=named) as caught:
        results = module(x), module(x)
    assert len(caught) == 1 and all(torch.equal(result, expected) for result in results)


def test_tf32_follows_cudnns_setting_at_each_call(gpu):
    module, x = nn.Conv1d(8, 8, 3), torch.randn(1, 8, 50)
    for allowed, expected in [(True, "gemm"), (False, "channels_last"), (True, "gemm")]:
        with tpe.enable(), tpe.tune(), torch.backends.cudnn.flags(True, allow_tf32=allowed):
            module(x)
            with watching() as ran:
                module(x)
        assert family(ran) == {expected}


def test_channels_last_and_float64_calls_and_errors_stay_stocks(gpu):
    module, x = depthwise()
    last = x.contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError) as expected:
        module(x[:, 1:])
    with tpe.enable(), tpe.tune():
        step(module, last), F.pad(last, (1, 1, 1, 1), "reflect")
        with pytest.raises(RuntimeError) as actual:
            module(x[:, 1:])
        with pytest.raises(RuntimeError, match="Padding size should be less"):
            F.pad(x, (11, 0, 0, 0), "reflect")
        step(module.double(), x.double())
    assert gpu.launches == 0 and str(actual.value) == str(expected.value)


def test_sizes_that_vary_share_a_timing(gpu):
    module = nn.Conv1d(4, 4, 3, groups=4)
    with tpe.enable(), tpe.tune():
        module(torch.randn(1, 4, 300))
        gpu.waits = 0
        with watching() as ran:
            module(torch.randn(1, 4, 311))
    assert ran == {"depthwise"} and gpu.waits == 0


def test_the_selector_says_what_it_chose_and_why(gpu):
    module, x = depthwise()
    arguments = x, module.weight, module.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 6
    ask = lambda: choices(torch.ops.aten.convolution.default, arguments)[0][:3]  # noqa: E731
    with tpe.enable():
        assert ask() == ("aten", "rule", "tune() is off")
        with tpe.tune():
            assert ask() == ("aten", "estimate", "")
            module(x)
            assert ask() == ("depthwise", "timing", "")


OUR_LAYERS = [
    (tpe.Conv1d(6, 5, 3, padding=1, padding_mode="reflect"), {"gemm"}),
    (tpe.Conv1d(6, 5, 3, padding="causal", dilation=2), {"gemm"}),
    (tpe.ConvTranspose1d(6, 5, 4, 2, "causal"), {"gemm"}),
    (tpe.ConvTranspose1d(6, 6, 12, 2, "same", groups=6, padding_mode="replicate"), {"depthwise"}),
    (tpe.CircularPad1d(3), {"rows"}),
    (tpe.ReflectionPad1d(3), {"rows"}),
]


@pytest.mark.parametrize(("module", "ours"), OUR_LAYERS, ids=[str(row[0]) for row in OUR_LAYERS])
@pytest.mark.parametrize("prepare", [copy.deepcopy, tpe.freeze])
def test_our_layers_follow_the_same_rule(gpu, module, ours, prepare):
    module, x = prepare(module), torch.randn(2, 6, 37)
    # Stock's way to a convolution may hold a pad of ours.
    gpu.pad_milliseconds = 1 if ours == {"rows"} else SLOW
    with standing_in("cuda"), torch.no_grad():
        expected = module(x)
        assert gpu.launches == 0 and tpe.explain(module, x).algorithm == "aten"
        with tpe.tune():
            module(x)
            with watching() as ran:
                assert_same([module(x)], [expected])
            explained = tpe.explain(module, x)
        assert family(ran) == ours and (explained.algorithm, explained.chosen_by) == (
            "cuda",
            "timing",
        )
        gpu.launches = 0
        assert torch.equal(module(x), expected) and gpu.launches == 0


@pytest.mark.parametrize("stock", [SLOW, FAST])
def test_a_frozen_layer_takes_in_its_followers_only_under_tune(gpu, stock):
    model = nn.Sequential(nn.Conv2d(6, 5, 3), nn.BatchNorm2d(5), nn.SiLU()).eval()
    model[1].running_mean.normal_(), model[1].running_var.uniform_(0.5, 2)
    frozen, x = tpe.freeze(model), torch.randn(2, 6, 9, 11)
    # The pass after stock's convolution uses no shared memory, so the clock takes it for a pad.
    gpu.pad_milliseconds = stock
    with standing_in("cuda"), torch.no_grad():
        expected = model(x)
        assert torch.equal(frozen(x), expected) and gpu.launches == 0
        with tpe.tune():
            frozen(x)
            with watching() as ran:
                actual, names = called(frozen, x)
            assert "fused_conv" not in called(frozen.double(), x.double())[1]
    assert_same([actual], [expected])
    assert names == ["fused_conv"] and family(ran) == ({"gemm"} if stock == SLOW else set())
