"""Each result is as exact as its own terms allow, whatever lies beside them."""

import copy

import hard_data
import pytest
import torch
from forcing import AVAILABLE, FORMS, forced, traced
from hard_data import Answers, step
from torch import nn

import torch_pad_ext as tpe

ROUTES = "enable", "convert", "freeze", "backend"


def through(route, layer, x, grad):
    """The results of `step` on a route. A frozen layer has only the output."""
    if route == "enable":
        with tpe.enable():
            return step(layer, x, grad)
    if route == "convert":
        return step(tpe.convert(copy.deepcopy(layer), convolutions=True), x, grad)
    frozen = tpe.freeze(layer)
    if route == "backend":
        torch.compiler.reset()
        frozen = torch.compile(frozen, backend="torch_pad_ext")
    with torch.no_grad():
        return [frozen(x)]


@pytest.mark.parametrize("route", ROUTES)
def test_seeded_hard_data(route):
    seeds = range(0, 48, 7) if route == "backend" else range(96)
    guarded = 0
    for seed in seeds:
        case = hard_data.case(seed + 96 * ROUTES.index(route), [8, 19, 32])
        with forced("winograd", AVAILABLE[seed // 2 % len(AVAILABLE)]):
            results, ran = traced(through, route, *case)
        guarded += "winograd" in ran
        assert max(Answers(*case).errors(results)) <= 1, seed
    assert guarded > 0.8 * len(seeds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_ordinary_data_stays_with_winograd(rank, dtype):
    layer = getattr(nn, f"Conv{rank}d")(48, 40, 3, padding=1).to(dtype)
    x = torch.randn(2, 48, *[(900, 30, 10)[rank - 1]] * rank).relu().to(dtype)
    assert traced(by_winograd, "convert", layer, x, torch.randn_like(layer(x)))[1] == {"winograd"}


@pytest.mark.parametrize("form", FORMS)
def test_every_scheme_on_hard_data(form):
    for seed in range(1000 + 24 * form, 1024 + 24 * form):
        case = hard_data.case(seed, [4, 17])
        with forced("winograd", form=form):
            results = through("convert", *case)
        assert max(Answers(*case).errors(results)) <= 1, seed


def by_winograd(route, layer, x, grad=None):
    """Winograd is asked first, and gives the call up where it must."""
    grad = torch.ones_like(layer(x)) if grad is None else grad
    with forced("winograd"):
        return through(route, layer, x, grad)


def with_weight(layer, weight):
    layer.weight.data = weight.to(layer.weight.dtype)
    return layer


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fill", [-9999, 1e20])
def test_a_fill_value_spoils_no_other_output(route, fill):
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 64, 64)
    x[:, :, 21:38, 18:43] = fill
    grad = torch.randn_like(x)
    results, ran = traced(through, route, layer, x, grad)
    assert "winograd" in ran and max(Answers(layer, x, grad).errors(results)) <= 1


@pytest.mark.parametrize("spike", [1e5, 1e6, 1e20])
@pytest.mark.parametrize("spoiled", range(2))
def test_one_loud_value_spoils_no_element_of_the_weights_gradient(spike, spoiled):
    layer, pair = nn.Conv2d(128, 128, 3, padding=1), torch.randn(2, 1, 128, 28, 28)
    pair[spoiled, 0, 5, 10, 8] = spike
    assert max(Answers(layer, *pair).errors(by_winograd("enable", layer, *pair))) <= 1


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("channels", [5, 10, 64])
def test_one_exact_filter_among_ordinary_ones_stays_exact(route, channels):
    layer = nn.Conv1d(channels, 128, 3, padding=1, bias=False).double()
    x = torch.randint(8, (1, channels, 3000)).double()
    filters = [torch.ones(channels, 3), torch.randint(-9, 9, (channels, 3))]
    filters += [(torch.randn(channels, 3) * 2**17).round() / 2**29] * (channels == 64)
    for weights in filters:
        layer.weight.data[77] = weights
        y = by_winograd(route, layer, x)[0]
        assert torch.equal(y[:, 77], layer(x)[:, 77])


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_masked_future_does_not_reach_the_past(route):
    layer, x = nn.Conv1d(64, 64, 7), torch.randn(1, 64, 600)
    x[..., 301:] = -1e9
    y = by_winograd(route, layer, x)[0]
    expected = layer.double()(x.double())
    torch.testing.assert_close(y[..., :295].double(), expected[..., :295], atol=2e-5, rtol=0)


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_numbers_stay_whole(route, dtype):
    layer = nn.Conv2d(32, 32, 3, padding=1, bias=False).to(dtype)
    shape = layer.weight.shape
    mask = (torch.rand(1, 1, 30, 30) < 0.2).expand(1, 32, 30, 30).to(dtype)
    small = torch.randint(-8, 8, mask.shape).to(dtype)
    for weight, x in [
        (torch.ones(shape), mask),
        (torch.randint(-8, 8, shape), small),
        (torch.randint(-128, 128, shape) / 64, small),
    ]:
        with_weight(layer, weight)
        expected = step(layer, x, small)
        for actual, exact in zip(by_winograd(route, layer, x, small), expected, strict=False):
            assert torch.equal(actual, exact)


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_sum_of_terms_that_are_not_negative_is_not(route):
    layer = nn.Conv2d(32, 32, 3, padding=1, bias=False)
    with_weight(layer, layer.weight.detach().abs() ** 4)
    x, grad = torch.rand(2, 1, 32, 40, 40) ** 8 * (torch.rand(2, 1, 32, 40, 40) < 0.01)
    assert all((result >= 0).all() for result in by_winograd(route, layer, x, grad))


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_masked_tap_passes_nothing_on(route):
    """As in PixelCNN, whose outputs must not depend on later pixels."""
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 24, 24)
    layer.weight.data[:, :, 2] = 0
    other = torch.cat([x[:, :, :10], torch.randn(1, 32, 14, 24)], 2)
    first, second = (by_winograd(route, layer, each)[0][:, :, :10] for each in (x, other))
    assert torch.equal(first, second)


@pytest.mark.parametrize("route", ROUTES[:3])
def test_silence_gives_the_bias(route):
    layer, x = nn.Conv1d(64, 64, 5), torch.randn(1, 64, 900)
    x[..., 203:611] = 0
    y = by_winograd(route, layer, x)[0]
    assert torch.equal(y[..., 203:607], layer.bias.view(1, -1, 1).expand(1, 64, 404))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("size", [(3, 200), (200, 2)])
def test_a_tap_that_meets_only_padding_has_no_gradient(route, size):
    layer, x = nn.Conv2d(32, 32, 7, padding=3), torch.randn(2, 32, *size)
    grad = torch.randn_like(x)
    dead = step(layer, x, grad)[2] == 0
    assert dead.any() and not by_winograd(route, layer, x, grad)[2][dead].any()


@pytest.mark.parametrize("route", ROUTES[:2])
def test_weights_that_are_quantised_with_a_scale_keep_their_levels(route):
    layer, scale = nn.Conv2d(32, 32, 3, bias=False), 0.0137
    with_weight(layer, torch.randint(-128, 128, layer.weight.shape) * scale)
    x = torch.randn(1, 32, 30, 30)
    with forced("winograd"), tpe.allow_winograd(False):
        direct = through(route, layer, x, torch.ones(1, 32, 28, 28))[0]
    assert torch.equal(by_winograd(route, layer, x)[0], direct)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_long_depthwise_weight_gradient_is_summed_in_blocks(route, layout):
    layer = nn.Conv2d(16, 16, 3, padding=1, groups=16).to(memory_format=layout)
    x = torch.rand(8, 16, 384, 384).contiguous(memory_format=layout)
    actual = through(route, layer, x, torch.ones_like(x))[2]
    padded = nn.functional.pad(x, [1] * 4)
    for tap in range(9):
        terms = padded[:, :, tap // 3 :, tap % 3 :][:, :, :384, :384]
        expected = terms.sum((0, 2, 3), dtype=torch.float64)
        assert (actual[:, 0, tap // 3, tap % 3] / expected - 1).abs().max() < 2e-6
