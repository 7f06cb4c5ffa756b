"""Off the CPU, a call that stock can express is stock's own. CPU and fake tensors stand in."""

import copy
import itertools
import random
from collections import Counter
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from calls import called
from devices import DEVICES, standing_in
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import OURS, force

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def stock_layers(rank):
    conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    for name in "Reflection", "Replication", "Circular", "Zero":
        kind = getattr(nn, f"{name}Pad{rank}d")
        yield from (kind(2), kind((-1, 2) * rank))
    yield getattr(nn, f"ConstantPad{rank}d")(1, 1.5)
    for mode, padding in itertools.product(
        ["zeros", "reflect", "replicate", "circular"], [1, "same"]
    ):
        yield conv(4, 4, 3, padding=padding, padding_mode=mode, groups=4)
        yield conv(4, 6, 2, padding=padding, padding_mode=mode, bias=False)
    yield from (conv(4, 4, 3, 2, "valid"), conv(4, 4, 2, 2, 1, 2, groups=4))
    yield from (transposed(4, 3, 4, 2, 1), transposed(4, 4, 3, 2, 1, 1, groups=4))
    yield from (transposed(4, 2, 2, 3, 0, 2), transposed(4, 2, 2, 1, 1, 2, dilation=3))


def assert_is_stocks(ours, stock, x, **keywords):
    """The first call makes the shortcut and the second follows it."""
    expected, operators = called(stock, x, **keywords)
    for _ in range(2):
        actual, names = called(ours, x, **keywords)
        assert sorted(names) == sorted(operators), stock
        assert torch.equal(actual, expected) and actual.stride() == expected.stride(), stock
    if expected.requires_grad:
        grad = torch.randn_like(expected)
        (mine, names), (theirs, operators) = (
            called(torch.autograd.grad, y, x, grad) for y in (actual, expected)
        )
        # A mirroring pad's backward pass gets a stand-in for the input, which takes no kernel.
        assert {*(Counter(names) - Counter(operators))} <= {"empty_strided", "detach"}, stock
        torch.testing.assert_close(mine, theirs)


@pytest.mark.parametrize("device_kind", DEVICES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_layer_makes_the_calls_of_its_namesake(device_kind, rank):
    for stock in stock_layers(rank):
        ours = tpe.convert(copy.deepcopy(stock), convolutions=True)
        frozen, fixed = tpe.freeze(stock), copy.deepcopy(stock).requires_grad_(False)
        x = torch.randn(2, 4, *[5] * rank, requires_grad=True)
        with standing_in(device_kind):
            assert_is_stocks(ours, stock, x)
            assert_is_stocks(ours, stock, x[0])
            assert_is_stocks(frozen, fixed, x.detach())
            assert tpe.explain(ours, x).algorithm == "aten"
            with torch.autocast("cpu", cache_enabled=False), torch.no_grad():
                assert_is_stocks(ours, stock, x)


@pytest.mark.parametrize("device_kind", DEVICES)
def test_an_output_size_is_stocks_output_padding(device_kind):
    stock, x = nn.ConvTranspose2d(2, 3, 3, 3, 1), torch.randn(1, 2, 4, 4, requires_grad=True)
    ours = tpe.convert(copy.deepcopy(stock))
    with standing_in(device_kind):
        for size in [10, 12], (11, 10), torch.Size([1, 3, 12, 11]):
            assert_is_stocks(ours, stock, x, output_size=size)
        with pytest.raises(ValueError, match="output_size"):
            ours(x, output_size=[13, 10])


@pytest.mark.parametrize("device", ["mps", "xpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64], ids=str)
def test_a_function_on_fake_tensors_is_stocks_call(device, dtype):
    with FakeTensorMode():
        x = torch.empty(2, 8, 9, 9, device=device, dtype=dtype)
        w = torch.empty(8, 1, 3, 3, device=device, dtype=dtype)
        for name, arguments in [
            ("pad", ((1, 2, 0, -1), "reflect")),
            ("pad", ((1, 2, 0, 1), "replicate")),
            ("pad", ((1, 2, 0, 1, 3, 3), "constant", 2.0)),
            ("conv2d", (w, None, 2, 1, 2, 8)),
            ("conv_transpose2d", (w, None, 2, 1, 1, 8)),
        ]:
            expected, operators = called(getattr(F, name), x, *arguments)
            actual, names = called(getattr(tpe, name), x, *arguments)
            assert actual.shape == expected.shape
            assert [n for n in names if n != "device"] == [n for n in operators if n != "device"]


def test_random_pads_are_right_and_take_few_calls():
    rng = random.Random(0)
    for _ in range(500):
        shape = rng.choices([1, 2, 3, 5], k=rng.randint(1, 5))
        pairs = rng.randint(1, min(len(shape), 4))
        widths = rng.choices([0, 0, 1, 1, 2, -1, 7], k=2 * pairs)
        codes = rng.choices(range(5), k=pairs) if rng.random() < 0.4 else [rng.randrange(5)] * pairs
        modes = [oracle.MODES[code] for code in codes]
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        try:
            expected = torch.ops.torch_pad_ext.pad(x, widths, codes)
        except RuntimeError:
            with standing_in("other"), pytest.raises(RuntimeError, match="widths"):
                tpe.pad(x, widths, modes)
            continue
        with standing_in("other"):
            actual, names = called(tpe.pad, x, widths, modes)
        assert torch.equal(actual, expected), (shape, widths, modes)
        assert not actual.numel() or actual.data_ptr() != x.data_ptr()
        assert "pad" not in names and len(names) <= 14 * max(pairs, len(shape) - 2)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (partial(tpe.pad, pad=(1, 2), mode="reflect"), 1),
        (partial(tpe.pad_to_multiple, multiple=4, dims=(-2, -1), mode="replicate"), 1),
        (partial(tpe.pad_axes, widths={1: (2, 0)}), 1),
        (partial(tpe.pad, pad=(1, 2), mode="symmetric"), 5),
        (partial(tpe.pad, pad=(1, 1, 2, 2), mode=("circular", "reflect")), 8),
        (tpe.Conv2d(4, 4, 3, padding="causal"), 2),
        (tpe.Conv2d(4, 4, 4, 2, "same", padding_mode="reflect"), 2),
        (tpe.Conv2d(4, 4, 3, padding=1, padding_mode=("zeros", "replicate")), 2),
        (tpe.ConvTranspose2d(4, 4, 4, 2, "same"), 1),
        (tpe.ConvTranspose2d(4, 4, 4, 2, "causal"), 2),
        (tpe.ConvTranspose2d(4, 4, 4, 2, "same", padding_mode="replicate"), 2),
        (tpe.ConvTranspose2d(4, 4, 1, 3, "causal"), 1),
    ],
)
def test_calls_that_stock_has_no_spelling_for(function, most):
    x = torch.randn(2, 4, 7, 9)
    expected = function(x)
    with standing_in("other"):
        actual, names = called(function, x)
    torch.testing.assert_close(actual, expected)
    assert len(names) <= most, names


@pytest.mark.parametrize("device_kind", DEVICES)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "symmetric", "constant"])
def test_the_input_may_be_overwritten_before_the_backward_pass(device_kind, mode):
    layer, x = tpe.Conv1d(2, 2, 3, padding=1, padding_mode=mode), torch.randn(1, 2, 6)

    def block(x):
        h = x * 2
        h += layer(h)
        h += tpe.pad(h, (2, 0), mode)[..., :-2]
        return h.square().sum()

    def gradients(run):
        first = torch.autograd.grad(run(x), (x, layer.weight), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), x)

    x.requires_grad_()
    expected = gradients(block)
    with standing_in(device_kind):
        torch.testing.assert_close(gradients(block), expected)
        found = gradients(partial(checkpoint, block, use_reentrant=False))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("device_kind", DEVICES)
def test_deterministic_mode_avoids_stocks_atomic_sums(device_kind):
    layer = tpe.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")
    x = torch.randn(1, 2, 6, requires_grad=True)
    with standing_in(device_kind):
        expected, names = called(layer, x)
        assert "reflection_pad1d" in names
        torch.use_deterministic_algorithms(True)
        try:
            assert "reflection_pad1d" in called(layer, x.detach())[1]
            actual, names = called(layer, x)
        finally:
            torch.use_deterministic_algorithms(False)
    assert "reflection_pad1d" not in names and torch.equal(actual, expected)


def takes(layer, shape, dtype=torch.float32, trains=False, **options):
    """Whether the layer would call our operator of its kind on CUDA."""
    layer, x = layer.to(dtype).requires_grad_(trains), torch.ones(shape, dtype=dtype)
    with standing_in("cuda"):
        names = called(layer, x.contiguous(**options))[1]
    ours = {"padded_conv", "conv_transpose"} if hasattr(layer, "weight") else {"pad"}
    return bool(ours & {*names})


def test_which_convolutions_reach_our_operators_on_cuda():
    shape = 1, 4, 6, 6
    plain = partial(tpe.Conv2d, 4, 4, 3, padding=1, groups=4)
    transposed = partial(tpe.ConvTranspose2d, 4, 4, 4, stride=2, groups=4)
    for make in plain, transposed, partial(plain, padding_mode="reflect", groups=1):
        assert not takes(make(), shape)
        with torch.backends.cudnn.flags(enabled=False):
            assert not takes(make(), shape)
        with tpe.tune():
            assert takes(make(), shape) and takes(make(), shape, torch.bfloat16)
            assert not takes(make(), shape, trains=True)
            assert not takes(make(), shape, memory_format=torch.channels_last)
            assert not takes(make(), shape, torch.float64)
        with force(OURS):
            assert takes(make(), shape, trains=True)
    with tpe.tune():
        assert not takes(plain(padding=20), shape)
    assert takes(tpe.ConvNd(2, 2, (2, 2, 2, 2)), (1, 2, 3, 3, 3, 3))


def test_which_pads_reach_our_operator_on_cuda():
    shape, last = (2, 3, 5, 5), {"memory_format": torch.channels_last}
    assert not takes(tpe.ZeroPad2d(1), shape) and not takes(tpe.ZeroPad2d(1), shape, **last)
    for layer in tpe.ReflectionPad2d(1), tpe.CircularPad2d(1):
        assert not takes(layer, shape)
        with tpe.tune():
            assert takes(layer, shape) and not takes(layer, shape, **last)
    assert takes(tpe.PadNd({-1: (1, 1)}, "reflect"), shape, **last)
    assert takes(tpe.SymmetricPad2d(1), shape)
    assert takes(tpe.ReflectionPad2d(5), shape) and takes(tpe.ReflectionPad1d(1), (2**16, 1, 2))
    with force(OURS):
        assert takes(tpe.ZeroPad2d(1), shape)


def test_a_shortcut_does_not_outlive_what_chose_it_on_cuda():
    x, w = torch.randn(2, 4, 9), torch.randn(4, 1, 4)
    up = partial(tpe.conv_transpose1d, stride=2, groups=4)
    with standing_in("cuda"):
        assert called(up, x, w)[1] == ["convolution"]
        with tpe.tune():
            assert called(up, x.double(), w.double())[1] == ["convolution"]
            assert called(up, x, w)[1] == ["conv_transpose"]
            assert called(up, x.clone().requires_grad_(), w)[1] == ["convolution"]
        assert called(up, x, w)[1] == ["convolution"]


def test_a_compiled_layer_follows_tune_on_cuda(monkeypatch):
    monkeypatch.setattr("torch_pad_ext._ops.cuda.IS_LOADED", True)
    monkeypatch.setattr("torch_pad_ext._ops.cuda._obstacle", lambda index: "")
    graphs = []

    def note(module, inputs):
        graphs.append(any("torch_pad_ext" in str(node.target) for node in module.graph.nodes))
        return module

    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: tpe.conv1d(x, w), backend=note, fullgraph=True)
    with FakeTensorMode():
        x, w = (torch.empty(shape, device="cuda") for shape in [(2, 4, 9), (4, 4, 3)])
        compiled(x, w)
        with tpe.tune():
            compiled(x, w)
        compiled(x, w)
    assert graphs == [False, True]


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_holds_stocks_pads(device, dynamic, monkeypatch):
    monkeypatch.setattr("torch_pad_ext._ops.cuda.has_kernels", lambda input: device == "cuda")
    graphs = []

    def function(x, w):
        for mode in "constant", "reflect", "replicate", "circular":
            x = tpe.pad(x.relu(), (1, 2, 3, 0), mode)
        x = tpe.conv2d(x, w, padding=1, padding_mode="reflect", groups=4)
        return tpe.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=4)

    def backend(module, inputs):
        graphs.append([str(node.target) for node in module.graph.nodes])
        return module

    torch.compiler.reset()
    x, w = torch.randn(2, 4, 6, 7), torch.randn(4, 1, 3, 3)
    expected = function(x, w)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    with FakeTensorMode():
        x, w, other = (torch.empty(s, device=device) for s in (x.shape, w.shape, (3, 4, 11, 9)))
        assert compiled(x, w).shape == expected.shape
        if dynamic:
            compiled(other, w)
    assert len(graphs) == 1 and not [name for name in graphs[0] if "torch_pad_ext" in name]
    assert sum("pad" in name for name in graphs[0]) == 5


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_scripted_layer_calls_stock(device):
    for layer, expected in [
        (tpe.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), ["convolution"]),
        (tpe.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"), ["reflection_pad2d", "convolution"]),
        (tpe.ZeroPad2d(1), ["constant_pad_nd"]),
    ]:
        shape = layer(torch.ones(1, 4, 5, 5)).shape
        with FakeTensorMode(), torch.no_grad():
            for name, value in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(torch.empty(value.shape, device=device), False))
            x = torch.empty(1, 4, 5, 5, device=device)
            output, names = called(torch.jit.script(layer), x)
        assert [name for name in names if name != "device"] == expected and output.shape == shape
