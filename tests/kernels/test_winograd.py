"""Every Toom-Cook scheme keeps its error bound, and `allow_winograd` turns them all off."""

import random

import families
import oracle
import pytest
import torch
from cases import LAYOUTS, ConvCase
from forcing import AVAILABLE, FORMS, PRIVATE, forced, packed, run_by, traced
from torch import nn

import torch_pad_ext as tpe

# The taps of each row of toom_cook.h, and the most axes that it is nested on.
SCHEMES = [(2, 2), (2, 2), (2, 1), (3, 2), (3, 2), (3, 2), (3, 1), (4, 2), (5, 2), (5, 1)]
# Schemes with as many outputs as taps take longer kernels in groups.
GROUPED = {4: [3, 7], 7: [4, 7, 11]}
USED = [form for form in FORMS if form % 2 < SCHEMES[form // 2][1]]


def error(actual, expected):
    return (actual.double() - torch.as_tensor(expected)).norm() / torch.as_tensor(expected).norm()


def drawn_case(form, seed):
    """Strided or dilated, with uneven phases, short last tiles and every mode."""
    rng = random.Random(seed)
    rank, axes = form % 2 + rng.choice([1, 1, 2]), []
    for a in range(rank):
        shifts = rng.choice(GROUPED.get(form // 2, SCHEMES[form // 2][:1]))
        shifts = rng.randint(1, 2) if a < rank - 1 - form % 2 else min(shifts, 14 // rank + 1)
        stride, dilation = rng.choice([(1, 1), (1, 1), (2, 1), (1, 3), (3 if rank == 1 else 1, 1)])
        kernel, size = (
            shifts * stride - rng.randrange(stride),
            rng.randint(2, [90, 13, 7][rank - 1]),
        )
        span = (kernel - 1) * dilation
        offset = rng.randint(0, span // 2)
        outputs = (size - 1) * stride + span + 1 - offset - rng.randint(0, span // 2)
        axes.append((size, kernel, outputs, stride, offset, dilation, rng.choice([0, seed % 5])))
    sizes = rng.choice([1, 2]), rng.choice([1, 1, 2]), rng.choice([3, 17, 37]), rng.choice([2, 19])
    layouts = tuple(rng.choices(LAYOUTS[:4], k=3))
    return ConvCase(*sizes, *zip(*axes, strict=True), True, layouts, seed)


def test_the_table_above_has_every_scheme():
    assert len(FORMS) == 2 * len(SCHEMES)


@pytest.mark.parametrize("form", USED)
def test_each_scheme_matches_float64_for_all_six_operators(form):
    drawn = [families.calls(drawn_case(form, 8 * form + seed)) for seed in range(8)]
    with forced("winograd", form=form):  # Some have too many filters for its scratch.
        fitting = [calls for calls in drawn if len(run_by("winograd", calls)) == len(calls)]
    assert len(fitting) >= 4
    for seed, calls in enumerate(fitting[:4]):
        expected = {name: getattr(oracle, name)(*call) for name, call in calls.items()}
        for instruction_set in AVAILABLE:
            with forced("winograd", instruction_set, form=form):
                actual = run_by("winograd", calls)
            assert actual
            for name, tensors in actual.items():
                arrays = expected[name] if name.endswith("weight") else [expected[name]]
                assert max(map(error, tensors, arrays)) < 1e-5, (name, seed, instruction_set)


@pytest.mark.parametrize("form", USED)
@pytest.mark.parametrize("mean", [0, 3])
def test_many_channels_and_boxes_keep_the_bound_however_the_weight_is_transformed(form, mean):
    rank, taps = form % 2 + 1, SCHEMES[form // 2][0]
    w = torch.randn(70, 401, *[taps] * rank)
    geometry = [1] * rank, [0] * rank, [1] * rank, 1, [0] * rank
    # The small input has its weight transformed on the fly, and the large one once for all boxes.
    for size in ([12] * rank, [1501] if rank == 1 else [29, 43]):
        x = torch.randn(1, 401, *size) + mean
        wide = x.double(), w.double().requires_grad_()
        y = torch.convolution(*wide, None, *geometry[:3], False, [0] * rank, 1)
        grad = torch.randn(y.shape) + mean
        calls = {
            "padded_conv": (x, w, None, y.shape[2:], *geometry),
            "padded_conv_weight": (x, grad, False, w.shape[2:], *geometry),
        }
        with forced("winograd", form=form):
            actual = run_by("winograd", calls)
            with packed(w):
                fused = PRIVATE.fused_conv(x, w, None, False, y.shape[2:], *geometry)
            assert error(fused, y) < 1e-5
        assert error(actual["padded_conv"][0], y) < 1e-5
        (expected,) = torch.autograd.grad(y, wide[1], grad.double())
        assert error(actual["padded_conv_weight"][0], expected) < 1e-5


def test_without_winograd_zeros_stay_zeros_and_the_gradient_is_stocks():
    stock = nn.ConvTranspose2d(64, 64, 4, 2, 1, bias=False)
    x = torch.zeros(1, 64, 48, 48)
    x[:, :, ::7, ::7] = torch.randn(64, 7, 7)

    def step(layer, dtype=torch.float32):
        input = x.to(dtype).requires_grad_()
        y = layer(input).relu()
        return y, *torch.autograd.grad(y.sum(), input)

    frozen = tpe.freeze(stock)
    compiled = torch.compile(frozen, backend="aot_eager")
    wanted_y, wanted_dx = step(stock.double(), torch.float64)
    layer = tpe.convert(stock.float())
    assert "winograd" in traced(step, layer)[1] and "winograd" in traced(compiled, x.detach())[1]
    with tpe.allow_winograd(False):
        (y, dx), ran = traced(step, layer)
        ran |= traced(frozen, x.detach())[1] | traced(compiled, x.detach())[1]
        assert tpe.explain(layer, x).algorithm != "winograd"
    assert "winograd" not in ran
    untouched = torch.conv_transpose2d(x.abs(), torch.ones(64, 64, 4, 4), None, 2, 1) == 0
    assert untouched.any() and not y[untouched].any() and error(y, wanted_y) < 1e-5
    assert error(dx, wanted_dx) < 1e-3


def test_allow_winograd_is_a_call_or_a_block_and_nests():
    layer, x = tpe.Conv2d(64, 64, 3), torch.zeros(1, 64, 40, 40)

    def allowed():
        return tpe.explain(layer, x).algorithm == "winograd"

    with tpe.allow_winograd(False):
        with tpe.allow_winograd(True):
            assert allowed()
        assert not allowed()
        tpe.allow_winograd(True)
        assert allowed()
        tpe.allow_winograd(False)
    assert allowed()
    with pytest.raises(TypeError, match="enabled must be True or False, got 'no'"):
        tpe.allow_winograd("no")
