"""A causal layer gives the same outputs in any chunks as in one pass."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same, leaf
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torch_pad_ext as tpe


def causal(kernel=7, stride=2, channels=4, **options):
    return tpe.ConvTranspose1d(channels, channels, kernel, stride, "causal", **options)


def plain(kernel=7, stride=1, channels=4, **options):
    return tpe.Conv1d(channels, channels, kernel, stride, "causal", **options)


both_kinds = pytest.mark.parametrize("build", [causal, plain], ids=["transposed", "plain"])


def streamed(layer, x, chunks, step=None):
    state, outputs = layer.initial_state(len(x)), []
    shape = state.shape
    for chunk in x.split(chunks, 2):
        output, state = (step or layer.step)(chunk, state)
        assert state.shape == shape
        outputs.append(output)
    return torch.cat(outputs, 2)


def one_pass(layer, x):
    if not layer.transposed:
        reach = (layer.kernel_size[0] - 1) * layer.dilation[0] + 1
        x = F.pad(x, (max(reach - layer.stride[0], 0), 0))
        return F.conv1d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)
    arguments = layer.weight, layer.bias, layer.stride, 0, 0, layer.groups, layer.dilation
    return F.conv_transpose1d(F.pad(x, (0, 1)), *arguments)[..., : x.shape[2] * layer.stride[0]]


def every_chunking(frames):
    for count in range(frames):
        for cuts in itertools.combinations(range(1, frames), count):
            yield [end - start for start, end in itertools.pairwise((0, *cuts, frames))]


@pytest.mark.parametrize(
    "kernel, stride, dilation, groups",
    [(4, 2, 1, 1), (7, 2, 1, 4), (3, 3, 1, 2), (2, 4, 1, 1), (3, 2, 3, 1), (5, 1, 1, 1)],
)
@both_kinds
def test_every_chunking_equals_one_pass(build, kernel, stride, dilation, groups, device):
    layer = build(kernel, stride, dilation=dilation, groups=groups, device=device).double()
    unit = 1 if layer.transposed else stride
    x = leaf(2, 4, 5 * unit, device=device)
    for chunks in [*every_chunking(5), [0, 2, 0, 3]]:
        y = streamed(layer, x, [unit * frames for frames in chunks])
        assert_same(y, one_pass(layer, x), x, *layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_rounded_once(dtype, device):
    """The sums are exact in float32, and too long for the half types."""
    layer = causal(16, 4, 32, device=device, dtype=dtype).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.copy_(torch.randint_like(parameter, 16))
    x = torch.randint(16, (2, 32, 9), device=device, dtype=dtype)
    assert torch.equal(streamed(layer, x, 1), one_pass(layer.double(), x.double()).to(dtype))


@both_kinds
def test_zeroing_a_row_restarts_only_that_stream(build, device):
    layer, x = build(device=device), torch.randn(2, 4, 9, device=device)
    _, state = layer.step(x[..., :5], layer.initial_state(2))
    state[0] = 0
    y, _ = layer.step(x[..., 5:], state)
    torch.testing.assert_close(y[0], one_pass(layer, x[..., 5:])[0])
    torch.testing.assert_close(y[1], one_pass(layer, x)[1, :, 5 * layer.stride[0] :])


def test_a_step_changes_neither_its_state_nor_shares_its_chunk(device):
    layer, chunk = causal(device=device), torch.randn(1, 4, 6, device=device)
    first = layer.initial_state(1)
    _, second = layer.step(chunk, first)
    expected = chunk[..., -3:].clone()
    chunk.zero_()
    assert not first.any() and torch.equal(second, expected)


@torch.no_grad()
@pytest.mark.parametrize(("build", "compiler"), [(causal, "inductor"), (plain, "aot_eager")])
def test_steps_of_any_length_compile_to_one_graph(build, compiler, device):
    torch.compiler.reset()
    layer, x = build(device=device), torch.randn(2, 4, 24, device=device)
    backend = CompileCounterWithBackend(compiler)
    step = torch.compile(layer.step, backend=backend, fullgraph=True, dynamic=True)
    y = streamed(layer, x, [7, 2, 3, 12], lambda chunk, state: step(chunk.clone(), state))
    torch.testing.assert_close(y, one_pass(layer, x))
    assert backend.frame_count == 1


class Step(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, chunk, state):
        return self.layer.step(chunk, state)


@both_kinds
def test_a_step_exports_and_scripts(build, device):
    layer, x = build(device=device), torch.randn(2, 4, 12, device=device)
    example = x[..., :5].clone(), layer.initial_state(2)
    lengths = {2: torch.export.Dim.DYNAMIC}, None
    program = torch.export.export(Step(layer), example, dynamic_shapes=lengths)
    for step in (program.module(), torch.jit.script(Step(layer))):
        torch.testing.assert_close(streamed(layer, x, [2, 7, 3], step), one_pass(layer, x))


def test_a_step_that_cannot_be_right_is_refused():
    chunk, state = torch.zeros(2, 4, 5), causal().initial_state(2)
    with pytest.raises(RuntimeError, match="needs padding='causal', got same"):
        tpe.ConvTranspose1d(4, 4, 7, 2, "same").initial_state(2)
    with pytest.raises(RuntimeError, match="needs padding_mode='zeros', got circular"):
        causal(padding_mode="circular").step(chunk, state)
    with pytest.raises(RuntimeError, match=r"state must have shape \[2, 4, 3\]"):
        causal().step(chunk, state[..., 1:])
    with pytest.raises(RuntimeError, match=r"needs padding='causal', got \(1,\)"):
        tpe.Conv1d(4, 4, 3, padding=1).initial_state(2)
    with pytest.raises(RuntimeError, match="needs padding_mode='zeros', got reflect"):
        plain(4, padding_mode="reflect").step(chunk, state)
    with pytest.raises(RuntimeError, match=r"state must have shape \[2, 4, 6\]"):
        plain().step(chunk, state)
    with pytest.raises(RuntimeError, match=r"multiple of stride 2 frames, got shape \[2, 4, 5\]"):
        plain(5, 2).step(chunk, state)
