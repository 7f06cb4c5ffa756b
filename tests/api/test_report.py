"""`report` lists every pad and convolution that ran, and changes nothing."""

import copy
import functools
import io
import random
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS
from torch_pad_ext._ops.settings import TUNES
from torch_pad_ext._rewrite import recording, routes, timing
from torch_pad_ext._rewrite.report import fastest_route

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
report = functools.partial(tpe.report, time_backend=False)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    monkeypatch.setattr("torch_pad_ext._rewrite.report._MOST_ROUNDS", 3)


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
    result = report(Model().eval(), maps(), model=2)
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
        result = report(model, x)
        assert tpe.is_enabled() == (setting is tpe.enable)
    assert len(result.rows) == 6 and not TUNES.value
    assert list(result.seconds)[:3] == ["as it is", "enable()", "convert(model)"]
    assert "training mode" in str(result)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, given) and model.training and model.seen == []
    assert sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()) == 1
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[1:]


def test_a_models_error_passes_through():
    with pytest.raises(RuntimeError, match="32 channels"):
        report(Model(), torch.ones(1, 3, 4, 4))
    assert not tpe.is_enabled()
    with pytest.raises(TypeError, match="model must be callable, got str"):
        report("model")
    with pytest.raises(TypeError, match="time_training must be True or False, got 1"):
        report(Model(), maps(), time_training=1)
    with pytest.raises(RuntimeError, match="needs a result that has a gradient, got a Tensor"):
        report(Model().requires_grad_(False), maps(), time_training=True)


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
    assert listed(report(model, x)) == [(str(i), name, 1) for i, name in enumerate(names)]
    with torch.no_grad(), recording.recording(model) as recorded:
        model(x)
    for _, operation in recorded.counts:
        stock, ours = (operation.replay(ours, trains=False)() for ours in (False, True))
        assert_close(ours, stock, rtol=1e-4, atol=1e-4)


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
    assert [row.operator for row in report(model, maps()).rows] == ["conv2d"]


def test_a_model_without_convolutions_is_told_so():
    result = report(nn.Linear(3, 3), torch.ones(3))
    assert (result.rows, result.share, result.route) == ([], 0, None)
    assert "no pad or convolution" in str(result)


@pytest.mark.parametrize(
    "enabled, frozen, route",
    [(0.99, 0.98, None), (0.6, 0.59, "enable()"), (0.6, 0.5, "freeze"), (1.2, 0.9, "freeze")],
)
def test_the_simplest_route_wins_a_near_tie(enabled, frozen, route):
    assert fastest_route({"as it is": 1, "enable()": enabled, "freeze": frozen}) == route


def test_a_quantized_layer_is_listed_and_left_to_stock():
    quantized = torch.ao.nn.quantized
    layers = quantized.Quantize(0.1, 64, torch.quint8), quantized.Conv2d(32, 4, 3)
    (row,) = report(nn.Sequential(*layers).eval(), maps()).rows
    assert (row.path, row.operator, row.algorithm) == (
        "1",
        "quantized::conv2d",
        "aten: it is quantized",
    )
    assert row.shapes == ((1, 32, 24, 24), (1, 4, 22, 22))


def test_a_row_says_how_its_algorithm_was_chosen():
    layer, x = nn.Conv2d(32, 32, 3).eval(), torch.randn(1, 32, 13, 31)
    assert report(layer, x).rows[0].chosen_by == "estimate"
    with tpe.tune():
        result = report(layer, x)
        assert TUNES.value
    assert result.rows[0].chosen_by == "timing" and " timing " in str(result).splitlines()[1]


def test_a_function_is_called_as_it_is_and_its_modules_are_named():
    model = Model().eval().requires_grad_(False)
    result = report(lambda x, scale: model(x) * scale, maps(), scale=2)
    assert listed(result)[1:3] == [
        ("Model.body.0", "conv2d", 2),
        ("Model.up", "conv_transpose2d", 1),
    ]
    assert list(result.seconds) == ["as it is", "enable()", "enable() and tune()"] and model.seen


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Conv1d(4, 4, 3), 0

    def forward(self, x):
        if not torch.compiler.is_compiling():
            self.calls += 1
        return self.layer(x).cos()  # A graph of our layers alone would not reach Inductor.

    def decode(self, x):
        return self(self(x))


def test_a_method_runs_on_copies_of_its_module():
    model = Coder().eval()
    result = report(model.decode, torch.randn(1, 4, 9))
    assert listed(result) == [("layer", "conv1d", 1)] * 2
    assert "freeze(model)" in result.seconds and model.calls == 0


def test_a_training_step_is_timed_with_its_gradients():
    layer, x, gradients = nn.Conv2d(32, 32, 3), maps(), []
    layer.weight.register_hook(gradients.append)
    layer.weight.grad = before = torch.ones_like(layer.weight)
    for model in layer, lambda x: {"logits": layer(x)}:
        with torch.inference_mode():
            result = report(model, x, time_training=True)
        assert "backward pass" in str(result) and not any("freeze" in r for r in result.seconds)
        assert layer.weight.grad is before and before.eq(1).all() and layer.bias.grad is None
    expected = torch.nn.grad.conv2d_weight(x, before.shape, torch.ones(1, 32, 22, 22))
    assert_close(gradients[-1], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("time_training", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, tpe.Conv2d])
def test_a_function_may_make_its_own_backward_pass(kind, time_training):
    layer = kind(32, 32, 3)

    def step(x):
        layer(x).sum().backward()

    assert "backward pass" in str(report(step, maps(), time_training=time_training))
    with recording.recording(None) as recorded:
        step(x := maps())
    ((_, operation),) = recorded.counts
    expected = torch.autograd.grad(layer(x), list(layer.parameters()), torch.ones(1, 32, 22, 22))
    for ours in False, True:
        assert [g.shape for g in operation.replay(ours, True)()] == [g.shape for g in expected]


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs that the backend gives to Inductor, which then run as they are."""
    graphs = []

    def compile_fx(module, *_, **__):
        graphs.append(str(module.graph))
        return module

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compiler.reset()
    return graphs


@pytest.mark.parametrize("name", ["model", "model.decode", "function"])
@pytest.mark.parametrize("trains", [False, True])
def test_each_line_puts_a_program_on_its_route(name, trains, compiled_graphs):
    model, x = Coder().eval(), torch.randn(1, 4, 9)

    def program():
        copied = copy.deepcopy(model)
        return {"tpe": tpe, "torch": torch, "model": copied, "function": lambda x: copied(x)}

    expected = eval(name, program())(x)
    listed = routes.Subject(eval(name, program())).routes(trains, compiles=True)
    for route in *listed, listed[-1].tuned():
        names, before = program(), len(compiled_graphs)
        torch.compiler.reset()
        with tpe.disable(), tpe.tune(False):
            exec(route.line, names)
            assert (tpe.is_enabled(), TUNES.value) == (route.enables, route.tunes)
            assert_close(eval(name, names)(x), expected)
        assert (len(compiled_graphs) > before) == ("backend" in route.name)
        is_ours = isinstance(names["model"].layer, tpe.Conv1d)
        assert is_ours == ("(model)" in route.name)


def test_the_advice_is_the_line_of_the_route_that_was_fastest(compiled_graphs, monkeypatch):
    def seconds(call):
        calls.clear()
        call()
        return 1.0 if calls else 2.0

    def counting(module, *_, **__):
        return lambda *inputs: calls.append(None) or module(*inputs)

    calls = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", counting)
    monkeypatch.setattr(timing, "seconds", seconds)
    result = tpe.report(Coder().eval(), torch.randn(1, 4, 9))
    assert result.route == "freeze(model) and the backend"
    line = 'model = tpe.freeze(model); model = torch.compile(model, backend="torch_pad_ext")'
    assert result.line == line and str(result).endswith(f"Route to use: {line}")


def test_a_route_that_fails_is_named_and_never_advised(compiled_graphs, monkeypatch):
    def compile_fx(*_, **__):
        raise OSError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    result = tpe.report(Coder().eval(), torch.randn(1, 4, 9))
    assert "freeze(model)" in result.seconds and not any("backend" in r for r in result.seconds)
    assert "With freeze(model) and the backend it fails" in str(result)
    assert "no compiler" in str(result)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal_and_is_erased(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    report(nn.Conv2d(32, 4, 3).eval(), maps())
    if is_terminal:
        *shown, erased, last = stream.getvalue().split("\r")
        assert "report: timing enable(), round 3 of 3" in shown
        assert erased == " " * len(shown[-1]) and last == ""
    else:
        assert stream.getvalue() == ""
