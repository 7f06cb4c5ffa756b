"""A network's layers, with what lies between them, become one call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from forcing import PRIVATE, bands, forced
from rewritten import Rewritten
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_pad_ext as tpe
from torch_pad_ext._ops.programs import Op

CONV, MAP, GROUP_NORM, LAYER_NORM, MAX_POOL, MEAN, JOIN, RELAYOUT = Op


def normed(inputs, outputs, *arguments, **options):
    norm = nn.BatchNorm2d(outputs)
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, *arguments, bias=False, **options), norm)


class Mobile(nn.Module):
    STEPS = CONV, MAX_POOL, CONV, CONV, MEAN, CONV, CONV, MAP, CONV, MEAN, CONV

    def __init__(self):
        super().__init__()
        self.stem, self.expand = normed(3, 20, 3, 2, 1), normed(20, 70, 1)
        self.depthwise, self.project = normed(70, 70, 5, padding=2, groups=70), normed(70, 20, 1)
        self.squeeze, self.excite = nn.Conv2d(70, 9, 1), nn.Linear(9, 70)
        self.head = nn.Linear(20, 7)

    def forward(self, x):
        x = F.max_pool2d(F.hardswish(self.stem(x), inplace=True), 3, 2, 1)
        y = F.silu(self.depthwise(F.relu6(self.expand(x))))
        gate = self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu_().flatten(1)).sigmoid()
        x = self.project(y * gate[:, :, None, None]) + x
        return self.head(F.dropout(F.adaptive_avg_pool2d(x, 1).flatten(1), training=False))


class Next(nn.Module):
    STEPS = CONV, CONV, LAYER_NORM, CONV, CONV, RELAYOUT

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 24, 2, 2), nn.Conv2d(24, 24, 7, 1, 3, groups=24)
        self.norm, self.gamma = nn.LayerNorm(24), nn.Parameter(torch.randn(24))
        self.mlp = nn.Sequential(nn.Linear(24, 50), nn.GELU(), nn.Linear(50, 24))

    def forward(self, x):
        x = self.stem(x)
        y = self.mlp(self.norm(self.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return x + y.mul(self.gamma.reshape(1, -1, 1, 1))


class Sound(nn.Module):
    STEPS = CONV, GROUP_NORM, CONV, CONV, JOIN, CONV

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv1d(3, 18, 10, 5), nn.GroupNorm(6, 18)
        self.down, self.up = nn.Conv1d(18, 32, 3, padding=1), nn.ConvTranspose1d(32, 17, 3, 1, 1)
        self.last, self.alpha = nn.Conv1d(35, 2, 3), nn.Parameter(torch.rand(1, 32, 1) + 1)

    def forward(self, x):
        x = F.gelu(self.norm(self.first(x.flatten(2))))
        y = self.down(x)
        y = y + self.alpha * torch.sin(self.alpha * y).pow(2)
        return self.last(torch.cat([x, self.up(y) / 3], 1)).tanh()


def in_float64(model, x):
    return copy.deepcopy(model).double()(x.double()).detach()


def assert_near(actual, expected, error=1e-5):
    assert_close(actual.double(), expected, rtol=error, atol=error * expected.abs().max().item())


@pytest.mark.parametrize("kind", [Mobile, Next, Sound])
def test_a_network_is_one_program_at_every_size_however_it_runs(kind):
    model = kind().eval()
    rewritten = Rewritten(tpe.freeze(model), dynamic=True)
    for shape in (2, 3, 37, 46), (4, 3, 50, 29):
        x = torch.randn(shape)
        expected = in_float64(model, x)
        for rows in -1, 0, 1, 4:
            with forced(), bands(rows):
                assert_near(rewritten.run(x), expected)
        for maker in {"algorithm": "aten"}, {"instruction_set": "baseline"}:
            with forced(**maker):
                assert_near(rewritten.run(x), expected)
        assert rewritten.run(x).stride() == model(x).stride()
    (steps,) = rewritten.programs()
    assert tuple(step.op for step in steps) == kind.STEPS and len(rewritten.graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [Mobile, Sound])
def test_other_dtypes(kind, dtype):
    model, x = kind().eval().to(dtype).requires_grad_(False), torch.randn(1, 3, 20, 21).to(dtype)
    rewritten = Rewritten(model)
    with bands(2):
        assert_near(rewritten.run(x), in_float64(model, x), 8 * torch.finfo(dtype).eps + 1e-13)
    assert len(rewritten.programs()) == 1


def test_the_backend_packs_linear_layers_follows_their_writes_and_counts_flops():
    torch.compiler.reset()
    frozen, x = tpe.freeze(Next()), torch.randn(1, 3, 40, 40)
    compiled = torch.compile(frozen, backend="torch_pad_ext")
    with forced():
        compiled(x)
        assert PRIVATE.packed_size(frozen.mlp[0].weight) > 0
    frozen.mlp[0].weight.data[3] = 1
    assert_near(compiled(x), in_float64(frozen, x))
    with tpe.tune():
        assert_near(compiled(x), in_float64(frozen, x))

    rewritten = Rewritten(lambda x: frozen(x))
    rewritten.run(x)
    (call,) = [node for node in rewritten.nodes() if "run_program" in str(node.target)]
    tensors = [torch.zeros(each.meta["example_value"].shape) for each in call.args[0]]
    with FlopCounterMode(display=False) as ours:
        call.target(tensors, *call.args[1:])
    with FlopCounterMode(display=False) as stock:
        Next()(x)
    assert ours.get_total_flops() == stock.get_total_flops()


@torch.no_grad()
def test_a_decoders_block_is_one_program_that_copies_nothing_twice():
    convs = nn.Sequential(*[nn.Conv2d(16 if place else 32, 16, 3, 1, 1) for place in range(3)])

    def model(skip, x):
        y = convs[0](torch.cat([skip, F.pad(x, [0] * 4, "replicate")], 1))
        return y, convs[2](convs[1](y))

    skip, x, rewritten = torch.randn(2, 16, 9, 7), torch.randn(2, 16, 9, 7), Rewritten(model)
    assert_close(rewritten.run(skip, x), model(skip, x), check_stride=True)
    assert [step.op for step in rewritten.programs()[0]] == [JOIN, CONV, RELAYOUT, CONV, CONV]


def test_results_alias_as_they_did():
    def model(x, w):
        y = F.conv1d(x, w)
        view, copied = y.transpose(1, 2), y.clone()
        view.relu_()
        return y, view, copied, F.conv1d(y, w)

    x, w, rewritten = torch.randn(2, 4, 9), torch.randn(4, 4, 3), Rewritten(model)
    results = rewritten.run(x, w), model(x, w)
    for each in results:
        each[1].mul_(2)
    assert_close(*results, check_stride=True)
    assert len(rewritten.programs()) == 1


@pytest.mark.parametrize("channels", [1, 2])
def test_a_given_gate_varies_with_the_sample(channels):
    x, weight = torch.randn(2, 3, 6, 6), torch.randn(channels, 3, 3, 3)
    gate = torch.randn(2, channels, 1, 1)
    rewritten = Rewritten(lambda x, gate: F.conv2d(x, weight) * gate)
    assert_close(rewritten.run(x, gate), F.conv2d(x, weight) * gate, rtol=1e-4, atol=1e-4)
    assert [step.op for step in rewritten.programs()[0]] == [CONV, MAP]


def test_a_frozen_sequence_has_eagers_layout_after_a_single_position():
    model = nn.Sequential(*normed(8, 8, 4), nn.ReLU(), nn.ConvTranspose2d(8, 8, 4)).eval()
    x = torch.randn(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    frozen = tpe.freeze(model)
    rewritten = Rewritten(lambda x: frozen(x).view(2, -1))
    assert_close(rewritten.run(x), model(x).view(2, -1))
    assert [step.op for step in rewritten.programs()[0]] == [CONV, CONV]
