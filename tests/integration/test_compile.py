"""`torch.compile` gives one graph that holds our operators, with eager's values and errors."""

from functools import partial

import pytest
import torch
from models import assert_same_training_step, image, output_and_gradients, stock_and_ours
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.autograd import forward_ad

import torch_pad_ext as tpe


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_with_inductor(layout, device):
    stock, ours = stock_and_ours(device=device, memory_format=layout)
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    x = image(device=device).to(memory_format=layout)
    assert_same_training_step(ours, stock, x, compiled)
    assert compiled(x.requires_grad_()).stride() == ours(x).stride()
    targets = [node.target for node in backend.graphs[0].graph.nodes]
    assert targets.count(torch.ops.torch_pad_ext.pad.default) == 4
    assert targets.count(torch.ops.torch_pad_ext.padded_conv.default) == 1
    assert targets.count(torch.ops.torch_pad_ext.conv_transpose.default) == 2


def test_one_graph_for_all_sizes_and_widths(device):
    """Also when the graph comes from the cache on disk, which evaluates its guards anew."""
    layer = tpe.ConvTranspose1d(2, 3, 4, 2, 1, device=device)

    def model(x, width):
        x = tpe.pad(tpe.pad(x, (width, 1), "reflect"), (1, -width), value=0.5)
        return layer(tpe.pad(x, (width, 0), "circular"))

    cases = [(5, 9, 6), (3, 20, 2), (4, 7, 30), (2, 11, 0), (2, 11, 1), (2, 11, -1)]

    def count_graphs():
        torch.compiler.reset()
        backend = CompileCounterWithBackend("inductor")
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
        for batch, length, width in cases:
            x = torch.randn(batch, 2, length, device=device)
            runs = [partial(f, width=width) for f in (compiled, model)]
            torch.testing.assert_close(*[output_and_gradients(layer, x, run) for run in runs])
        return backend.frame_count

    with fresh_cache():
        assert count_graphs() == 1
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        assert count_graphs() == 1
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


def test_inductor_keeps_the_layout_where_an_axis_has_size_one(device):
    """Only the stride of such an axis tells the two layouts apart."""

    def model(inputs, weights):
        results = []
        for x, w in zip(inputs, weights, strict=True):
            results += [tpe.pad(x * 2, (1, 1, 1, 0, 1, 0)), tpe.conv_transpose2d(x + 1, w * 2)]
        return [(y, y + 1) for y in results]

    inputs, weights = [], []
    for shape in [(2, 1, 3, 4), (2, 3, 1, 1), (1, 3, 1, 4), (1, 1, 1, 1)]:
        for layout in (torch.contiguous_format, torch.channels_last):
            inputs.append(torch.empty(shape, device=device, memory_format=layout).normal_())
            weights.append(torch.randn(shape[1], 2, 2, 2, device=device))
    compiled, eager = torch.compile(model, fullgraph=True)(inputs, weights), model(inputs, weights)
    torch.testing.assert_close(compiled, eager)


def test_fills_and_crops_are_exact_when_compiled(device):
    def model(x):
        return (
            tpe.pad(x, (-2, 3), "circular"),
            tpe.pad(x.long(), (1, 0), value=2**63 - 1),
            tpe.pad(x, (1, 0), value=-torch.inf),
        )

    results = torch.compile(model, fullgraph=True)(torch.tensor([1.0, 2, 3, 4], device=device))
    expected = [[3, 4, 3, 4, 3], [2**63 - 1, 1, 2, 3, 4], [-torch.inf, 1, 2, 3, 4]]
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tpe.pad(x.half(), (1, 1), value=-1e9), "to type Half without overflow"),
        (lambda x: tpe.pad(x, (-4, 2), "circular"), "leave nothing to extend on axis 2"),
        (lambda x: tpe.conv1d(x[..., :3], x), "does not fit an input"),
        (lambda x: tpe.conv_transpose1d(x, x), "channels for weight of shape"),
        (lambda x: tpe.conv_transpose1d(x[:, :1], x, None, 2, 0, 2), "output_padding must be"),
    ],
)
def test_compiled_code_raises_eagers_errors(call, message, dynamic, device):
    for function in (call, torch.compile(call, dynamic=dynamic)):
        with pytest.raises(RuntimeError, match=message):
            function(torch.ones(1, 2, 4, device=device))


def test_a_width_can_come_from_data(device):
    def model(x, width):
        return tpe.pad(x, (width.item(), 1), "symmetric")

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.tensor([1.0, 2, 3], device=device)
    assert compiled(x, torch.tensor(2)).tolist() == [2, 1, 1, 2, 3, 3]
    assert compiled(x, torch.tensor(-1)).tolist() == [2, 3, 3]


def test_output_size_and_complex_input_compile(device):
    layer = tpe.ConvTranspose2d(2, 2, 3, 2, 1, device=device, dtype=torch.complex64)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for height, size in [(3, [6, 7]), (5, [9, 8])]:
        x = image(height=height, device=device, dtype=torch.complex64)
        torch.testing.assert_close(compiled(x, size), layer(x, size))


def test_a_dual_level_inside_compiled_code(device):
    def tangent(model, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    (stock, ours), x = stock_and_ours(device=device), image(device=device)
    with torch.no_grad():
        compiled = torch.compile(tangent, fullgraph=True, backend="aot_eager")(ours, x)
        torch.testing.assert_close(compiled, tangent(stock, x))


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_dynamo_leaves_the_kernels_of_an_eager_call_alone(device):
    @torch.compiler.disable(recursive=False)
    def eager(x):
        return torch.ops.torch_pad_ext.pad(x, [1, 0], [3])

    backend = CompileCounterWithBackend("aot_eager")
    x = torch.ones(2, device=device, requires_grad=True)
    torch.compile(lambda: eager(x), backend=backend)().sum().backward()
    assert x.grad.tolist() == [2, 1] and backend.frame_count == 0


def test_a_fill_that_changes_between_calls(device):
    compiled = torch.compile(tpe.pad, fullgraph=True, dynamic=True, backend="aot_eager")
    for value in (1.5, 2.5, 3, 4):
        assert compiled(torch.ones(2, device=device), (1, 0), value=value).tolist() == [value, 1, 1]


def test_compiled_autograd(device):
    (stock, ours), x = stock_and_ours(device=device), image(device=device)
    stock(x).sum().backward()
    loss = ours(x).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-4, atol=1e-4)
