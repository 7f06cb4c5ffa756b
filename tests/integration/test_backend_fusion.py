"""Activations, norms and sums go into our convolutions where that is right, and only there."""

import copy
import itertools
import math
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same, leaf
from rewritten import (  # noqa: F401
    CONV,
    PROGRAM,
    Rewritten,
    logged,
    table,
)
from torch import nn
from torch._inductor.utils import run_and_get_code

import torch_pad_ext as tpe
from torch_pad_ext._ops.programs import Op
from torch_pad_ext._rewrite.compile import calls, writes

conv, up = partial(F.conv1d, padding=1), partial(F.conv_transpose1d, padding=1)
leaky = partial(F.leaky_relu, negative_slope=0.1)
WORK = "relu", "leaky_relu", "batch_norm", "add", "iadd", "pad"
MEAN, VARIANCE = torch.randn(4, dtype=torch.float64), torch.rand(4, dtype=torch.float64)


def norm(y, **options):
    return F.batch_norm(y, MEAN, VARIANCE, **options)


def work_left(rewritten):
    """The calls that no layer took in: those of the graph, then the programs' other steps."""
    nodes = filter(calls.is_tensor, rewritten.nodes())
    names = [writes.name(node).rstrip("_") for node in nodes]
    for step in (step for steps in rewritten.programs() for step in steps if step.op is Op.MAP):
        statistics, residual, activation = step.epilogue
        parts = statistics.mean, residual, activation.first != 1
        names += itertools.compress(["batch_norm", "add", "relu"], parts)
    return [each.replace("iadd", "add").replace("leaky_", "") for each in names if each in WORK]


def check(function, expected):
    x, w = torch.randn(2, 4, 9, dtype=torch.float64), torch.randn(4, 4, 3, dtype=torch.float64)
    rewritten, ours, theirs = Rewritten(function), x.clone(), x.clone()
    torch.testing.assert_close(rewritten.run(ours, w), function(theirs, w), check_stride=True)
    torch.testing.assert_close(ours, theirs)
    assert sorted(work_left(rewritten)) == sorted(expected)


def statements(x, w):
    y = conv(x, w)
    y += x
    y.relu_()
    return y


def seen_before_its_activation(x, w):
    y = conv(x, w)
    return y * 2, y.relu_()


def residual_written_later(x, w):
    h = -x
    y = conv(x, w) + h
    h.zero_()
    return y.relu()


def input_written_in_between(x, w):
    y = conv(x, w)
    x.neg_()
    return y.relu()


def statistics_written_in_between(x, w):
    mean = MEAN.clone()
    y = F.batch_norm(conv(x, w), mean, VARIANCE)
    mean.zero_()
    return y.relu()


@table(
    (lambda x, w: conv(x, w).relu(), []),
    (lambda x, w: F.relu(up(x, w, w[0, :, 0]), inplace=True), []),
    (lambda x, w: F.leaky_relu_(norm(conv(x, w), weight=w[0, :, 0], bias=w[1, :, 1]) + x), []),
    (lambda x, w: torch.batch_norm(up(x, w), None, MEAN, MEAN, VARIANCE, False, 0, 1, False), []),
    (lambda x, w: F.leaky_relu(conv(x, w), 2), []),
    (lambda x, w: F.dropout(norm(conv(x, w)), 0.5, False).contiguous().relu(), []),
    (lambda x, w: (norm(conv(x, w)) + norm(up(x, w))).relu(), []),
    (lambda x, w: operator.iadd(conv(x, w), norm(x)), ["batch_norm"]),
    (lambda x, w: operator.iadd(x, conv(x, w)), ["add"]),
    (lambda x, w: up(x, w)[..., 1:-1].relu(), []),
    (lambda x, w: tpe.conv1d(x, w, padding="causal", padding_mode="reflect") + x, []),
    (statements, []),
    (lambda x, w: F.leaky_relu(conv(x, w), 0.0), ["relu"]),
    (lambda x, w: conv(x, w).relu() + x, ["add"]),
    (lambda x, w: norm(conv(x, w).relu()), ["batch_norm"]),
    (lambda x, w: norm(conv(x, w) + x), ["batch_norm"]),
    (lambda x, w: norm(norm(conv(x, w))), ["batch_norm"]),
    (lambda x, w: F.batch_norm(conv(x, w), None, None, training=True), ["batch_norm"]),
    (lambda x, w: conv(x, w) + x + x, ["add"]),
    (lambda x, w: conv(x, w) + x[:1], ["add"]),
    (lambda x, w: conv(x[:1], w) + x, ["add"]),
    (lambda x, w: conv(x, w) + x.float(), ["add"]),
    (lambda x, w: conv(x, w).add(x, alpha=2), ["add"]),
    (lambda x, w: (y := conv(x, w)) + y, ["add"]),
    (lambda x, w: ((y := conv(x, w)).relu(), y), ["relu"]),
    (lambda x, w: x.add_(conv(x, w)).relu(), ["add", "relu"]),
    (seen_before_its_activation, ["relu"]),
    (residual_written_later, ["relu"]),
    (input_written_in_between, ["relu"]),
    (statistics_written_in_between, ["relu"]),
)
def test_what_follows_a_layer(function, expected):
    check(function, expected)


def activated_by_a_statement(x, w):
    h = -x
    h.relu_()
    return conv(h, w)


def activated_beside_a_view(x, w):
    h = -x
    first = h[0]
    return conv(h.relu_(), w), first * 2


def written_after_its_activation(x, w):
    activated = x.relu()
    x.neg_()
    return conv(activated, w)


@table(
    (lambda x, w: conv(leaky(conv(leaky(x), w)), w) + x, []),
    (lambda x, w: F.conv1d(F.pad(leaky(x), (2, 0), "reflect"), w) + x, []),
    (lambda x, w: conv(h := x.relu(), w) * up(h, w), []),
    (lambda x, w: up((-x).relu_(), w), ["relu"]),
    (lambda x, w: up(conv(x, w).relu_(), w), []),
    (activated_by_a_statement, ["relu"]),
    (lambda x, w: conv(x.relu_(), w), ["relu"]),
    (lambda x, w: conv((h := -x).relu_(), w) + h, ["relu"]),
    (lambda x, w: conv(h := x.relu(), w) + h, ["relu"]),
    (lambda x, w: conv(h := x.relu(), h), ["relu"]),
    (lambda x, w: conv(x, w.relu()), ["relu"]),
    (lambda x, w: conv(leaky(x.relu()), w), ["relu"]),
    (activated_beside_a_view, ["relu"]),
    (written_after_its_activation, ["relu"]),
)
def test_what_precedes_a_layer(function, expected):
    check(function, expected)


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_infinities_and_nans_pass_as_in_stock(slope):
    def model(x, w):
        return F.leaky_relu(F.conv1d(x.relu(), w), slope)

    x = torch.tensor([[[-math.inf, math.inf, math.nan, 1.0, -1.0]]])
    w = torch.tensor([[[1.0]], [[-1.0]]])
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w), equal_nan=True)


def test_a_symbolic_slope_is_fused_and_guarded():
    def model(x, w, slope):
        return F.leaky_relu(conv(F.leaky_relu(x, slope), w), slope)

    rewritten, w = Rewritten(model, dynamic=True), nn.Parameter(torch.randn(4, 4, 3), False)
    for length, slope in [(9, 0.25), (12, 0.25), (12, 0.5)]:
        x = torch.randn(2, 4, length)
        torch.testing.assert_close(rewritten.run(x, w, slope), model(x, w, slope))
        assert work_left(rewritten) == []
    assert len(rewritten.graphs) == 2


@pytest.mark.parametrize("trained", ["x", "w", "residual", "scale"])
def test_nothing_that_records_a_gradient_is_fused(trained):
    def model(x, w, residual, scale):
        return (norm(conv(leaky(x), w), weight=scale) + residual).relu()

    shapes = {"x": (2, 4, 9), "w": (4, 4, 3), "residual": (2, 4, 9), "scale": (4,)}
    inputs = {name: leaf(*shape).requires_grad_(name == trained) for name, shape in shapes.items()}
    rewritten = Rewritten(model)
    assert_same(rewritten.run(**inputs), model(**inputs), inputs[trained])
    assert work_left(rewritten)[-2:] == ["add", "relu"]
    with torch.no_grad():
        torch.testing.assert_close(rewritten.run(**inputs), model(**inputs))
    assert work_left(rewritten) == []


def test_autocast_keeps_its_dtypes():
    def model(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return conv(x.relu(), w).relu(), conv(x, w) + x

    x, w = (torch.randint(-3, 4, shape).float() for shape in [(2, 4, 9), (4, 4, 3)])
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w), rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.LeakyReLU(0.2),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.ReplicationPad2d(1),
            nn.ConvTranspose2d(4, 4, 3, padding=2),
            nn.BatchNorm2d(4),
        )
        for statistics in self.buffers():
            statistics.copy_(torch.rand(statistics.shape) + 0.5)

    def forward(self, x):
        return F.relu(self.body(x) + x)


@pytest.mark.parametrize("prepare", [lambda model: model, tpe.convert, tpe.freeze])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_block_is_two_steps_at_any_size(prepare, layout):
    model = Block().eval().requires_grad_(False)
    rewritten = Rewritten(prepare(copy.deepcopy(model)))
    for size in (6, 7, 9):
        x = torch.randn(2, 4, size, size + 2).to(memory_format=layout)
        torch.testing.assert_close(rewritten.run(x), model(x), check_stride=True)
        assert [*map(len, rewritten.programs())] == [2] and work_left(rewritten) == []
    assert len(rewritten.graphs) == 2


def test_a_frozen_layer_takes_in_its_pad_and_its_crop():
    layer = nn.ConvTranspose1d(64, 64, 4, 2)

    def model(layer, x):
        return layer(F.pad(x, (1, 1), "reflect"))[..., 3:-3].relu()

    rewritten, frozen, x = Rewritten(model), tpe.freeze(layer), torch.randn(1, 64, 50)
    torch.testing.assert_close(rewritten.run(frozen, x), model(layer, x))
    assert [*map(len, rewritten.programs())] == [1] and work_left(rewritten) == []


def test_new_statistics_reach_a_compiled_norm():
    model, x = Block().eval().requires_grad_(False), torch.randn(2, 4, 5, 5)
    rewritten = Rewritten(model)
    rewritten.run(x)
    model.train()(3 * x)
    model.eval()
    torch.testing.assert_close(rewritten.run(x), model(x))
    assert len(rewritten.graphs) == 1


def test_the_log_names_modules(logged):  # noqa: F811
    with torch.no_grad():
        Rewritten(Block().eval()).run(torch.randn(2, 4, 5, 5))
    assert "folded input_3 (body.2) into input_2 (body.1)" in logged()
    assert "folded add into input_6 (body.5)" in logged()


@pytest.mark.parametrize("dynamic", [None, True])
def test_inductor_compiles_what_lies_around_a_program(dynamic):
    model = nn.Sequential(Block(), nn.Softplus(), Block(), nn.Flatten()).eval()
    torch.compiler.reset()
    x = torch.randn(2, 4, 8, 8)
    with torch.no_grad():
        compiled = torch.compile(model, backend="torch_pad_ext", dynamic=dynamic)
        result, (code,) = run_and_get_code(compiled, x)
        torch.testing.assert_close(result, model(x), check_stride=True)
    assert code.count("run_program.default(") == 2
