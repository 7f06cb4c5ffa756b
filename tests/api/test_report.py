"""`report` lists every pad and convolution that ran, and changes nothing."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS
from torch_pad_ext._rewrite import recording
from torch_pad_ext._rewrite.enable import is_enabled
from torch_pad_ext._rewrite.report import fastest_route

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(32), nn.ReLU()
        )
        self.up, self.seen = nn.ConvTranspose2d(32, 2, 4, 2, 1), []

    def forward(self, x, *, model=1):
        self.seen.append(random.random() + np.random.rand())
        x = self.up(F.dropout(self.body(self.body(x.relu_()))))
        x = F.pad(F.pad(x, (1, 0)), (1, 1, 0, 0), "circular")
        return F.conv1d(x[0, :1, :1], x.new_ones(1, 1, 2)) * model


def maps():
    return torch.randn(1, 32, 24, 24)


def listed(result):
    return [(row.path, row.operator, row.calls) for row in result.rows]


def test_lists_layers_and_functional_calls():
    result = tpe.report(Model().eval(), maps(), model=2)
    assert listed(result) == [
        ("body.0", "reflection_pad2d", 2),
        ("body.0", "conv2d", 2),
        ("up", "conv_transpose2d", 1),
        ("", "constant_pad_nd", 1),
        ("", "circular_pad", 1),
        ("", "conv1d", 1),
    ]
    dense, left = result.rows[1], result.rows[3]
    assert dense.shapes == ((1, 32, 26, 26), (32, 32, 3, 3), (1, 32, 24, 24))
    assert dense.algorithm in ALGORITHMS and left.algorithm.startswith("aten: ")
    assert all(row.stock > 0 and row.ours > 0 for row in result.rows) and 0 < result.share <= 1
    lines = str(result).splitlines()
    assert "1x32x26x26 * 32x32x3x3 -> 1x32x24x24" in lines[2] and left.algorithm in lines[4]
    assert "freeze(model)" in result.seconds and lines[-1].startswith("Route to use: ")


@pytest.mark.parametrize("setting", [tpe.enable, tpe.disable])
def test_leaves_everything_as_it_was(setting):
    model, x = Model(), maps()
    model.lock = threading.Lock()
    model.up.register_forward_hook(lambda *_: None)
    state, given = copy.deepcopy(model.state_dict()), x.clone()
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    with setting(), torch.inference_mode():
        result = tpe.report(model, x)
        assert is_enabled() == (setting is tpe.enable)
    assert len(result.rows) == 6 and list(result.seconds) == ["as it is", "enable()"]
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, given) and model.training and model.seen == []
    assert sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()) == 1
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[1:]


def test_a_models_error_passes_through():
    with pytest.raises(RuntimeError, match="32 channels"):
        tpe.report(Model(), torch.ones(1, 3, 4, 4))
    assert not is_enabled()
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got str"):
        tpe.report("model")


@pytest.mark.parametrize("rewrite", [lambda model: model, tpe.freeze])
def test_our_own_layers_are_timed_against_stock_calls_that_mean_the_same(rewrite):
    layers = nn.Sequential(
        tpe.SymmetricPad2d((1, 2, 0, 1)),
        tpe.Conv2d(32, 32, 4, 3, "same", padding_mode="reflect"),
        tpe.ConvTranspose2d(32, 32, 4, 2, "causal"),
        tpe.Conv2d(32, 32, 3, 2),
    )
    model, x = rewrite(layers), maps()
    names = ["pad", "conv2d", "conv_transpose2d", "conv2d"]
    assert listed(tpe.report(model, x)) == [(str(i), name, 1) for i, name in enumerate(names)]
    with torch.no_grad():
        with recording.recording(model) as counts:
            model(x)
        for _, operation in counts:
            assert_close(operation.ours(), operation.stock(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "capture",
    [
        torch.jit.script,
        lambda m: torch.jit.trace(m, maps()),
        torch.compile,
        torch.fx.symbolic_trace,
    ],
)
def test_a_captured_model_is_reported(capture):
    model = capture(nn.Sequential(nn.Conv2d(32, 4, 3)).eval())
    assert [row.operator for row in tpe.report(model, maps()).rows] == ["conv2d"]


def test_a_model_without_convolutions_is_told_so():
    result = tpe.report(nn.Linear(3, 3), torch.ones(3))
    assert (result.rows, result.share, result.route) == ([], 0, None)
    assert "no pad or convolution" in str(result)


@pytest.mark.parametrize(
    "enabled, frozen, route",
    [(0.99, 0.98, None), (0.6, 0.59, "enable()"), (0.6, 0.5, "freeze"), (1.2, 0.9, "freeze")],
)
def test_the_simplest_route_wins_a_near_tie(enabled, frozen, route):
    assert fastest_route({"as it is": 1, "enable()": enabled, "freeze": frozen}) == route
