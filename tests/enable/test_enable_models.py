"""Whole programs, and torch's tools around them, work under `enable()` as they do without."""

import runpy
from pathlib import Path

import module_trees
import programs
import pytest
import torch
from enabled import compare, forced, ran
from torch import func, nn

import torch_pad_ext as tpe


def model():
    return nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.ConvTranspose2d(16, 8, 4, 2, 1, groups=2),
        nn.ReplicationPad2d((0, 2, 1, 0)),
        nn.Conv2d(8, 2, 3, stride=2, bias=False),
    )


def step(net, x, run=None):
    y = (run or net)(x)
    return [y, *torch.autograd.grad(y.square().sum(), [x, *net.parameters()])]


def under_autocast(net, x):
    with torch.autocast("cpu"):
        return net(x)


def per_sample_gradients(net, x):
    def loss(parameters, sample):
        return func.functional_call(net, parameters, sample[None]).square().sum()

    return list(func.vmap(func.grad(loss), (None, 0))(dict(net.named_parameters()), x).values())


def gradient_penalty(net, x):
    (grad,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), list(net.parameters()))


def in_inference_mode(net, x):
    with torch.inference_mode():
        return net(x)


def compiled(net, x):
    torch.compiler.reset()
    return step(net, x, torch.compile(net, fullgraph=True))


TOOLS = {
    "autograd": step,
    "autocast": under_autocast,
    "inference mode": in_inference_mode,
    "vmap of grad": per_sample_gradients,
    "jvp": lambda net, x: func.jvp(net, (x,), (torch.ones_like(x),)),
    "double backward": gradient_penalty,
    "script": lambda net, x: step(net, x, torch.jit.script(net)),
    "export": lambda net, x: torch.export.export(net, (x,)).module()(x),
    "Inductor": compiled,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools(tool):
    net, x = model(), torch.randn(2, 4, 6, 7, requires_grad=True)
    assert compare(lambda: TOOLS[tool](net, x), "phase_gemm") - {"copy"}


@pytest.mark.parametrize("batch", [2, 0])
def test_recorded_graphs_hold_only_stock_operators(batch):
    net, x = model().to(memory_format=torch.channels_last), torch.randn(batch, 4, 6, 7)

    def graphs():
        traced = torch.jit.trace(net, x).inlined_graph
        exported = torch.export.export(net, (x,)).graph
        return [node.kind() for node in traced.nodes()], [node.target for node in exported.nodes]

    stock = graphs()
    with tpe.enable(), forced():
        assert graphs() == stock


def test_random_programs():
    reached = 0
    for seed in range(150):
        program, expected = programs.generate(seed)
        ran()
        with tpe.enable(), forced():
            torch.testing.assert_close(programs.outcome(program), expected, msg=program.source)
        reached += bool(ran())
    assert reached > 50


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_random_module_trees(seed):
    def outputs():
        tree = module_trees.Builder(seed)
        return list(module_trees.outputs(tree.model.eval(), tree.input, seed).values())

    compare(outputs, "phase_gemm")
    with tpe.enable(), forced("phase_gemm"):
        assert list(module_trees.faults(seed)) == []


def test_training_on_photographs_follows_stocks_curve():
    pytest.importorskip("skimage")
    losses = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/training.py"))["losses"]
    stock = losses(12, size=16)
    ran()
    with tpe.enable(), forced("winograd"):
        ours = losses(12, size=16)
    assert "winograd" in ran() and stock[-1] < stock[0] / 2
    torch.testing.assert_close(ours, stock, rtol=0.01, atol=0)
