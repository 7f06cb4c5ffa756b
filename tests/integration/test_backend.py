"""The compile backend agrees with eager on whole graphs, and hands them to Inductor."""

import logging
import random
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same, leaf
from models import assert_same_training_step
from rewritten import (  # noqa: F401
    CONV,
    UP,
    Rewritten,
    pads_of_any_size,
)
from torch import nn
from torch._inductor import compile_fx
from torch.testing._internal.two_tensor import TwoTensor

CHAINS = 60


class AntiAliased(nn.Module):
    """BigVGAN's activation: upsample, apply, and downsample."""

    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(1, 1, 12) / 4)

    def forward(self, x):
        options = {"weight": self.taps.expand(x.shape[1], 1, 12), "stride": 2, "groups": x.shape[1]}
        x = 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), **options)
        x = x[..., 15 : x.shape[-1] - 15].sin()
        return F.conv1d(F.pad(x, (5, 6), "replicate"), **options)


def test_inductor_trains_one_graph_at_all_sizes(caplog):
    torch.compiler.reset()
    model = AntiAliased()
    compiled = torch.compile(model.forward, backend="torch_pad_ext", fullgraph=True, dynamic=True)
    with caplog.at_level(logging.INFO, "torch_pad_ext.compile"):
        for shape in [(2, 3, 40), (5, 3, 7), (4, 3, 101)]:
            assert_same_training_step(model, model, torch.randn(shape), compiled)
    logged = [each.message for each in caplog.records if each.name == "torch_pad_ext.compile"]
    verbs = Counter(line.split()[0] for line in logged)
    assert (verbs["replaced"], verbs["folded"], verbs["left"]) == (2, 3, 0)


def test_a_pad_by_a_tensor_is_ours_where_it_stands_alone():
    """transformers' audio codecs keep their widths in buffers."""

    def alone(x, width):
        return F.pad(x, (width, 1), "reflect")[..., 1:]

    torch.compiler.reset()
    compiled, x = torch.compile(alone, backend="torch_pad_ext"), leaf(2, 3, 4096)
    for width in torch.tensor([3, 7, 0]):
        with torch.profiler.profile() as profile:
            y = compiled(x, width.clone())
        assert "torch_pad_ext::pad" in [event.name for event in profile.events()]
        assert_same(y, alone(x, width), x)

    among_others = Rewritten(lambda x, width: alone(x, width).sin())
    among_others.run(x, torch.tensor(3))
    assert among_others.calls() == ["pad", "slice"]


def test_the_backend_needs_no_import():
    program = "import torch; print(torch._dynamo.lookup_backend('torch_pad_ext').__module__)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == "torch_pad_ext._rewrite.compile.backend"


def test_inductor_gets_the_settings_that_it_would_get_from_stock(monkeypatch):
    patches, before = [], torch._inductor.config.get_config_copy()

    def note(module, inputs, config_patches, **_):
        patches.append(config_patches)
        return module.forward

    monkeypatch.setattr(compile_fx, "compile_fx", note)
    for settings in ({"mode": "max-autotune"}, {"options": {"epilogue-fusion": False}}):
        for name in ("inductor", "torch_pad_ext"):
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend=name, **settings)(torch.ones(2))
        assert patches[-1] and patches[-1] == patches[-2]
    assert len(patches) == 4 and torch._inductor.config.get_config_copy() == before


def test_the_log_says_what_was_left_and_why(caplog):
    def model(x):
        small = F.pad(x[..., :4], (1, 1), "reflect")
        ones = F.pad(x, (1, 1), value=1)
        pooled = F.avg_pool1d(ones, 3)
        large = F.pad(x, (1, 1), "reflect")
        return small, pooled, large

    with caplog.at_level(logging.INFO, "torch_pad_ext.compile"):
        Rewritten(model).run(torch.zeros(8, 4096))
    assert [each.message for each in caplog.records if each.name == "torch_pad_ext.compile"] == [
        "replaced large with our operator",
        "did not fold ones into pooled: it does not fill with 0",
        "left ones: Inductor fuses it with its neighbours",
        "left small: it is too small",
    ]


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda y, n: y[..., 1 : y.size(2) - 2], [UP]),
        (lambda y, n: y[..., : 2 * n], [UP]),
        (lambda y, n: y[..., 1:7], [UP, "slice"]),
        (lambda y, n: y[..., 1:] / y.shape[2], [UP]),
        (lambda y, n: (y / y.shape[2])[..., 1:], [UP]),
        (lambda y, n: F.pad(y, (n, 1), "reflect"), [UP, "our pad"]),
    ],
)
def test_a_dynamic_graph_folds_only_what_holds_at_all_sizes(function, expected):
    def model(x, weight):
        return function(F.conv_transpose1d(x, weight, stride=2), x.shape[2]).neg()

    rewritten, weight = Rewritten(model, dynamic=True), nn.Parameter(leaf(3, 2, 4))
    for length in (9, 5, 30):
        x = leaf(2, 3, length)
        assert_same(rewritten.run(x, weight), model(x, weight), x, weight)
    assert len(rewritten.graphs) == 1 and rewritten.calls() == expected


def test_a_value_that_varies_is_not_taken_for_a_constant():
    def model(x, value, unused):
        filled = F.pad(x, (1, 1), value=value)
        return F.pad(F.avg_pool1d(filled, 3), (1, 1), "reflect", unused)

    rewritten, x = Rewritten(model, dynamic=True), leaf(2, 3, 9)
    for value in (0.0, 2.5):
        assert_same(rewritten.run(x, value, 0.0), model(x, value, 0.0), x)
    assert rewritten.calls() == ["pad", "pool", "our pad"]


def test_a_folded_slice_that_becomes_empty_is_still_right():
    def model(x, weight):
        return F.conv_transpose1d(x, weight, stride=2)[..., 6:-6].neg()

    rewritten, weight = Rewritten(model, dynamic=True), nn.Parameter(torch.randn(3, 2, 4))
    for length in (20, 4):
        x = torch.randn(2, 3, length)
        torch.testing.assert_close(rewritten.run(x, weight), model(x, weight))


@pytest.mark.usefixtures("pads_of_any_size")
def test_results_keep_the_layouts_that_dynamo_traced_for_stock():
    def model(x, weight):
        pads = [F.pad(x, (1, 1, 1, 1), mode) for mode in ("reflect", "circular")]
        return *pads, F.conv_transpose2d(x, weight, stride=2)

    inputs = torch.randn(2, 4, 5, 6).to(memory_format=torch.channels_last), torch.randn(4, 3, 2, 2)
    rewritten = Rewritten(model)
    results = rewritten.run(*inputs)
    torch.testing.assert_close(results, model(*inputs))
    traced = [
        node.meta["example_value"] for node in rewritten.graphs[0].graph.output_node().args[0]
    ]
    assert [each.stride() for each in results] == [each.stride() for each in traced]
    assert results[1].is_contiguous()  # Our pad alone would have kept channels-last.
    assert rewritten.calls() == ["our pad", "our pad", UP]


@pytest.mark.usefixtures("pads_of_any_size")
def test_results_keep_autocasts_dtypes():
    def model(x, weight, bias):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.conv_transpose1d(x, weight, bias, 2, groups=4)[..., 1:]
            return y, F.pad(y, (1, 1), "reflect"), F.conv1d(x, weight, bias, 2, groups=4)

    inputs = [torch.randint(-3, 4, shape).float() for shape in [(2, 4, 9), (4, 1, 4), (4,)]]
    rewritten = Rewritten(model)
    torch.testing.assert_close(rewritten.run(*inputs), model(*inputs), rtol=0, atol=0)
    assert {UP, CONV} <= set(rewritten.calls())


@pytest.mark.parametrize(
    "wrap", [lambda x: TwoTensor(x, 2 * x), lambda x: x * 1j], ids=["sub", "1j"]
)
def test_subclasses_and_complex_numbers_are_left(wrap):
    rewritten = Rewritten(lambda x, weight: F.conv_transpose1d(x, weight)[..., 1:])
    rewritten.run(wrap(torch.randn(2, 3, 5)), wrap(torch.randn(3, 2, 2)))
    assert rewritten.calls() == ["conv", "slice"]


def test_cuda_graphs_keep_their_pads_and_dense_layers():
    """It needs no GPU: the traced tensors are relabelled, and the graph is not run as such."""

    def model(x, weight):
        y = F.conv_transpose1d(F.pad(x, (1, 1), "reflect"), weight, stride=2)[..., 3:-3]
        return F.conv1d(F.pad(y, (1, 1)), weight[:, :1], stride=2, groups=32)

    class OnCuda(Rewritten):
        def keep(self, module, inputs):
            for node in module.graph.nodes:
                if "example_value" in node.meta:
                    node.meta["example_value"].fake_device = torch.device("cuda", 0)
            return super().keep(module, inputs)

    rewritten, inputs = OnCuda(model), (leaf(2, 32, 400), leaf(32, 32, 4))
    assert_same(rewritten.run(*inputs), model(*inputs), *inputs)
    assert rewritten.calls() == ["pad", "conv", "slice", "slice", "conv"]


def random_step(rng, x):
    """A call that stock accepts for `x`, as a function and the weights that it takes."""
    rank, channels, shortest = x.dim() - 2, x.shape[1], min(x.shape[2:])
    kind = rng.choice(["pad"] * 3 + ["up", "up", "slice", "slice", "conv", "pool", "scale"])
    groups, stride = rng.choice([1, channels]), rng.randint(1, 3)
    if kind == "pad":
        mode = rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
        widths = [rng.randint(0, min(3, shortest - 1)) for _ in range(2 * rank)]
        widths = rng.choice([widths, widths[:1] * (2 * rank)])
        value = rng.choice([0, 0, 0.5]) if mode == "constant" else None
        return partial(F.pad, pad=widths, mode=mode, value=value), {}
    if kind == "slice":
        cuts = [rng.randint(0, min(4, (shortest - 1) // 2)) for _ in range(2 * rank)]
        index = (..., *[slice(cuts[2 * a], -cuts[2 * a + 1] or None) for a in range(rank)])
        return lambda x: x[index], {}
    if kind == "scale":
        return lambda x: 0.5 * x, {}
    kernel = [rng.randint(1, min(4, shortest)) for _ in range(rank)]
    if kind == "pool":
        return partial(getattr(F, f"avg_pool{rank}d"), kernel_size=kernel, stride=stride), {}
    weights = {"weight": leaf(channels, channels // groups, *kernel), "bias": leaf(channels)}
    options = {
        "stride": stride,
        "groups": groups,
        "padding": rng.randint(0, (min(kernel) - 1) // 2),
    }
    if kind == "conv":
        return partial(getattr(F, f"conv{rank}d"), **options), weights
    options |= {"output_padding": rng.randrange(stride), "dilation": rng.choice([1, 1, 2])}
    return partial(getattr(F, f"conv_transpose{rank}d"), **options), weights


def run_chain(x, steps):
    for function, weights in steps:
        x = function(x, **weights)
    return x


@pytest.mark.usefixtures("pads_of_any_size")
def test_random_chains_agree_with_eager(caplog):
    caplog.set_level(logging.INFO, "torch_pad_ext.compile")
    for seed in range(CHAINS):
        rng, steps = random.Random(seed), []
        x = y = leaf(2, 3, *[rng.randint(4, 9) for _ in range(rng.randint(1, 2))])
        while len(steps) < 8 and y.numel() < 20000:
            steps.append(random_step(rng, y))
            y = run_chain(y, steps[-1:])
        weights = [weight for _, named in steps for weight in named.values()]
        assert_same(Rewritten(run_chain).run(x, steps), y, x, *weights)
    assert sum(line.startswith("folded") for line in caplog.messages) > CHAINS / 2
