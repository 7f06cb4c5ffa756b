"""`tune()` checks and times a problem's candidates once, and `explain` says so."""

import subprocess
import sys
import warnings

import pytest
import torch
from enabled import PRIVATE, ran
from torch import nn

import torch_pad_ext as tpe
from torch_pad_ext._rewrite.enable import choices


@pytest.fixture(autouse=True)
def _nothing_timed():
    PRIVATE.plant_wrong_candidate(False)  # It drops what the selector remembers.
    yield
    PRIVATE.plant_wrong_candidate(False)


@pytest.fixture
def layer():
    return tpe.Conv1d(32, 32, 5, padding=2).requires_grad_(False)


def signal(length=1000):
    return torch.randn(1, 32, length)


def test_the_first_call_is_timed_and_later_ones_repeat_it(layer):
    x = signal()
    estimated = layer(x)
    with tpe.tune():
        assert tpe.explain(layer, x).chosen_by == "estimate"
        first = layer(x)
        chosen = tpe.explain(layer, x)
        assert chosen.chosen_by == "timing" and "chosen_by='timing'" in repr(chosen)
        ran()
        assert torch.equal(layer(x), first) and ran() == {chosen.algorithm} - {"aten"}
        with tpe.tune(False):
            assert torch.equal(layer(x), estimated)
    assert tpe.explain(layer, x).chosen_by == "estimate" and torch.equal(layer(x), estimated)
    torch.testing.assert_close(first, estimated, rtol=0, atol=1e-4)


def test_sizes_within_an_octave_share_a_timing(layer):
    with tpe.tune():
        layer(signal(1000))
        first, alike, other = (tpe.explain(layer, signal(n)) for n in (1000, 700, 3000))
    assert (alike.algorithm, alike.chosen_by) == (first.algorithm, "timing")
    assert other.chosen_by == "estimate"


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_an_input_that_would_prove_nothing_is_not_timed(layer, fill):
    with tpe.tune():
        layer(torch.full((1, 32, 1000), fill))
        assert tpe.explain(layer, signal()).chosen_by == "estimate"


def test_a_bias_that_is_not_finite_lets_no_wrong_candidate_through(layer):
    PRIVATE.plant_wrong_candidate(True)
    with tpe.tune():
        tpe.conv1d(signal(), layer.weight, layer.bias * torch.nan, padding=2)
        assert tpe.explain(layer, signal()).chosen_by == "estimate"


def test_stock_is_not_timed_where_it_may_crash():
    x, w = torch.randn(2, 16, 4, 1), torch.randn(3, 3, 1, 16).movedim(-1, 1)
    options = {"stride": (1, 2), "padding": 1, "dilation": (1, 2)}
    with tpe.enable(), tpe.tune():
        found = torch.conv2d(x, w, **options)
    torch.testing.assert_close(
        found, torch.conv2d(x.double(), w.double(), **options).float(), rtol=0, atol=1e-4
    )


def test_deterministic_mode_keeps_to_the_estimates(layer, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with tpe.tune():
        layer(signal(1000))
        torch.use_deterministic_algorithms(True)
        layer(signal(3000))
        assert tpe.explain(layer, signal(1000)).chosen_by == "estimate"
        torch.use_deterministic_algorithms(False)
        assert tpe.explain(layer, signal(3000)).chosen_by == "estimate"


def training_step(layer, x):
    y = layer(x)
    return [y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))]


@pytest.mark.parametrize("kind", [nn.Conv2d, tpe.Conv2d, nn.ConvTranspose2d])
def test_a_wrong_candidate_is_dropped_with_one_warning_for_each_pass(kind):
    layer, x = kind(48, 48, 3, padding=1), torch.randn(2, 48, 40, 40, requires_grad=True)
    expected = training_step(layer, x)
    PRIVATE.plant_wrong_candidate(True)
    with tpe.enable(), tpe.tune(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(training_step(layer, x), expected, rtol=1e-3, atol=1e-2)
    messages = [str(each.message) for each in caught]
    assert len(messages) == 3
    for message, part in zip(
        messages, ["output", "input gradient", "weight gradient"], strict=True
    ):
        assert f"dropped planted, which disagrees with aten on the {part}" in message
        assert "input [2, 48, 40, 40], weight [48, 48, 3, 3], stride [1, 1]" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_no_right_candidate_is_dropped(dtype):
    """The second weight's taps cancel on the constant input."""
    x, w = torch.randn(2, 32, 20, 20).to(dtype), torch.randn(32, 32, 3, 3) / 16
    cancelling = w - w.mean((2, 3), keepdim=True)
    with tpe.enable(), tpe.tune(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for input, weight in (x, w), (torch.ones_like(x[:1]), cancelling):
            arguments = input, weight.to(dtype), None, [1], [0], [1], False, [0], 1
            torch.convolution(*arguments)
            assert choices(torch.ops.aten.convolution.default, arguments)[0].chosen_by == "timing"


def test_a_frozen_layer_is_timed_with_its_neighbours(capfd):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()).eval()
    frozen, x = tpe.freeze(model), torch.randn(1, 32, 30, 30)
    PRIVATE.plant_wrong_candidate(True)
    with tpe.tune(), torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(frozen(x), model(x), rtol=0, atol=1e-4)
    said = capfd.readouterr().err + "".join(str(each.message) for each in caught)
    assert said.count("dropped planted") == 1


def test_tune_takes_only_a_bool():
    with pytest.raises(TypeError, match="enabled must be True or False, got 'on'"):
        tpe.tune("on")


DIGEST = """
import hashlib, torch, torch_pad_ext as tpe
torch.manual_seed(0)
tpe.enable()
digest = hashlib.sha256()
for kind, groups, taps in (torch.nn.Conv2d, 1, 3), (tpe.Conv2d, 32, 5), (tpe.ConvTranspose2d, 1, 1):
    layer, x = kind(32, 32, taps, groups=groups), torch.randn(2, 32, 30, 30, requires_grad=True)
    y = layer(x)
    for tensor in y, *torch.autograd.grad(y, (x, layer.weight), y):
        digest.update(tensor.detach().numpy().tobytes())
print(digest.hexdigest())
"""


def test_without_it_results_repeat_across_processes():
    first, second = (subprocess.check_output([sys.executable, "-c", DIGEST]) for _ in range(2))
    assert first == second
