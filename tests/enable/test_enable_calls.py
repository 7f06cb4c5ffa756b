"""Under `enable()`, single calls give stock's values, strides, gradients and errors."""

import functools
import importlib
import math
import random

import pytest
import torch
from enabled import assert_same, compare, forced, outcome, ran, with_gradients
from torch.nn import functional as F

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS
from torch_pad_ext._rewrite.enable import verdict

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
OPERATORS = [("pad", mode) for mode in ("reflect", "replicate", "replicate_negative")]
OPERATORS += [(f"{name}{rank}d", "") for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]


@functools.cache
def opinfo(name, variant):
    pytest.importorskip("expecttest")
    # Importing the suite freezes the flags of torch.backends for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        suite = importlib.import_module("torch.testing._internal.common_methods_invocations")
    wanted = f"nn.functional.{name}", variant
    return next(info for info in suite.op_db if (info.name, info.variant_test_name) == wanted)


def sample_call(info, sample):
    return functools.partial(with_gradients, info.op, sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize(("name", "variant"), OPERATORS)
def test_opinfo_samples(name, variant, dtype):
    info, needs_grad = opinfo(name, variant), dtype.is_floating_point or dtype.is_complex
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=needs_grad))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        call = sample_call(info, sample)
        kernels = compare(call, note=sample.summary())
        if needs_grad and sample.input.numel() and variant != "replicate_negative":
            assert kernels, sample.summary()


@pytest.mark.parametrize(("name", "variant"), OPERATORS[3:6])
def test_opinfo_errors(name, variant):
    info = opinfo(name, variant)
    calls = [sample_call(info, error.sample_input) for error in info.error_inputs("cpu")]
    assert calls
    for call in calls:
        assert isinstance(outcome(call), tuple)
        compare(call)


def tensor(rng, shape, dtype):
    """Dense in some order of its axes, or else with gaps, repeats or no neighbours."""
    rank = len(shape)
    kind = rng.choice(["plain"] * 4 + ["last"] * 4 + ["shuffled", "gaps", "repeats", "apart"])
    order = [0, *range(2, rank), 1] if kind == "last" and rank > 2 else list(range(rank))
    if kind == "shuffled":
        rng.shuffle(order)
    strides, step = [0] * rank, 2 if kind == "apart" else 1
    for axis in reversed(order):
        strides[axis] = 0 if kind == "repeats" and rng.random() < 0.5 else step
        step *= max(shape[axis], 1) + (kind == "gaps")
    return (4 * torch.randn(step)).round().div(4).to(dtype).as_strided(shape, strides)


def convolution(rng):
    """The arguments of `aten.convolution`, and the shape of its result."""
    rank, transposed, dtype = (
        rng.randint(1, 3),
        rng.random() < 0.5,
        rng.choice(FLOATS[:1] * 3 + FLOATS),
    )
    groups, inputs, outputs = rng.choice([1, 1, 2, 3]), *rng.choices([1, 1, 2, 5, 16], k=2)
    kernel, stride, dilation = (
        rng.choices(values, k=rank) for values in ([1, 1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding, size = rng.choices([0, 1, 2], k=rank), rng.choices([1, 1, 2, 5, 8], k=rank)
    extra = [rng.randrange(max(s, d)) * transposed for s, d in zip(stride, dilation, strict=True)]
    result = []
    for a in range(rank):
        reach = (kernel[a] - 1) * dilation[a] + 1
        if transposed:
            padding[a] = min(padding[a], (reach - 1) // 2)
            result.append((size[a] - 1) * stride[a] + reach - 2 * padding[a] + extra[a])
        else:
            size[a] = max(size[a], reach - 2 * padding[a])
            result.append((size[a] + 2 * padding[a] - reach) // stride[a] + 1)
    batch = rng.choice([1, 1, 2, 16])
    x = tensor(rng, [batch, groups * inputs, *size], dtype)
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    w = tensor(rng, channels + kernel, dtype)
    bias = tensor(rng, [groups * outputs], dtype) if rng.random() < 0.6 else None
    arguments = x, w, bias, stride, padding, dilation, transposed, extra, groups
    return arguments, [batch, groups * outputs, *result]


def forward_and_backward(arguments, grad, mask):
    x, w, bias, *geometry = arguments
    sizes = None if bias is None else bias.shape
    grads = aten.convolution_backward(grad, x, w, sizes, *geometry, mask)
    # Some of stock's kernels return a gradient that was not asked for, and may leave it unwritten.
    return [aten.convolution(*arguments), *(g for g, on in zip(grads, mask, strict=True) if on)]


def widened(values):
    return None if values is None else torch.empty(values.shape, dtype=torch.float64).copy_(values)


def check_convolution(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    arguments, shape = convolution(rng)
    grad = tensor(rng, shape, arguments[0].dtype)
    mask = [rng.random() < 0.8, rng.random() < 0.8, arguments[2] is not None and rng.random() < 0.8]
    onednn = rng.random() < 0.8
    layouts = [(list(t.shape), t.stride()) for t in (*arguments[:2], grad)]
    note = f"seed {seed}: {grad.dtype}, {layouts}, {arguments[3:]}, {mask}, oneDNN {onednn}"
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
        call = functools.partial(forward_and_backward, arguments, grad, mask)
        # oneDNN gets some of these layouts wrong, so the values come from plain float64 copies.
        wide = [*map(widened, arguments[:3]), *arguments[3:]]
        exact = functools.partial(forward_and_backward, wide, widened(grad), mask)
        return compare(call, rng.choice(ALGORITHMS), note, exact)


def check_pad(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, mode = rng.randint(1, 3), rng.choice(["reflection", "replication"])
    dtype = rng.choice([*FLOATS, torch.complex64, torch.uint8, torch.int16, torch.bool])
    shape = rng.choices([1, 1, 2, 3, 6, 6], k=rank + rng.choice([1, 2, 2]))
    widths = [
        rng.randint(-1, 3) if rng.random() < 0.15 else rng.randrange(size)
        for size in reversed(shape[-rank:])
        for _ in "ab"
    ]
    x, padded = tensor(rng, shape, dtype), list(shape)
    for pair in range(rank):
        padded[-1 - pair] = max(shape[-1 - pair] + widths[2 * pair] + widths[2 * pair + 1], 0)
    grad, name = tensor(rng, padded, dtype), f"{mode}_pad{rank}d"
    note = f"seed {seed}: {name}, {dtype}, {shape}, {x.stride()}, {grad.stride()}, {widths}"
    kernels = compare(lambda: getattr(aten, name)(x, widths), note=note)
    if isinstance(outcome(lambda: getattr(aten, name)(x, widths)), tuple) or not grad.numel():
        return kernels  # Stock's backward operators trust their widths, and may corrupt memory.
    return kernels | compare(lambda: getattr(aten, f"{name}_backward")(grad, x, widths), note=note)


def test_convolutions_of_random_layouts():
    kernels = [check_convolution(seed) for seed in range(600)]
    assert sum(map(bool, kernels)) > 300
    assert len(set().union(*kernels)) >= 5


def test_pads_of_random_layouts():
    assert sum(bool(check_pad(seed)) for seed in range(1000)) > 600


X, W = torch.ones(2, 4, 6, 6), torch.ones(4, 4, 3, 3)
GEOMETRY = [1], [0], [1], False, [0], 1
LEFT_TO_STOCK = {
    "channels": lambda: F.conv2d(X[:, :3], W),
    "bias shape": lambda: F.conv2d(X, W, torch.ones(3)),
    "bias dtype": lambda: aten.convolution(X, W, torch.ones(4).double(), *GEOMETRY),
    "weight dtype": lambda: F.conv2d(X, W.double()),
    "bool": lambda: F.conv2d(X.bool(), W.bool()),
    "integers": lambda: F.conv2d(X.long(), W.long()),
    "output padding": lambda: F.conv_transpose2d(X, W, output_padding=1),
    "no output": lambda: F.conv_transpose2d(X, W, padding=5),
    "no dilation": lambda: F.conv2d(X, W, dilation=0),
    "empty batch": lambda: F.conv2d(X[:0], W),
    "empty list": lambda: aten.convolution(X, W, None, [], *GEOMETRY[1:]),
    "out of memory": lambda: F.conv2d(X, W, padding=2**22),
    "oneDNN's layout": lambda: F.conv2d(X.to_mkldnn(), W).to_dense(),
    "gradient's rank": lambda: aten.convolution_backward(X[0], X, W, None, *GEOMETRY, [True] * 3),
    "pad of bool": lambda: F.pad(X.bool(), (1, 1, 1, 1), "reflect"),
    "pad too wide": lambda: F.pad(X, (6, 1, 1, 1), "reflect"),
    "pad of nothing": lambda: F.pad(X[:0], (1, 1, 1, 1), "replicate"),
    "pad's rank": lambda: aten.replication_pad3d(X[0, 0], [1] * 6),
    "pad's list": lambda: aten.reflection_pad2d(X, [1] * 6),
    "pad's gradient": lambda: aten.reflection_pad2d_backward(X, X, [1] * 4),
    "pad's gradient's rank": lambda: aten.replication_pad2d_backward(X[0, 0], X, [1] * 4),
}


@pytest.mark.parametrize("name", LEFT_TO_STOCK)
def test_doubtful_calls_are_stocks(name, capfd):
    assert not compare(LEFT_TO_STOCK[name])
    assert name == "out of memory" or not capfd.readouterr().err


def test_a_freed_storage_is_refused():
    x = X.clone()
    x.untyped_storage().resize_(0)
    with tpe.enable(), forced(), pytest.raises(RuntimeError, match="does not fit its storage"):
        F.conv2d(x, W)


def test_non_finite_inputs_reach_only_their_outputs():
    x, w = torch.randn(1, 32, 24, 24), torch.randn(32, 32, 3, 3)
    x[0, 0, 5, 5], x[0, 3, 20, 9] = math.nan, math.inf
    assert compare(lambda: F.conv2d(x, w, padding=1), "winograd")


def test_the_verdict_tells_what_runs():
    x, w = torch.randn(1, 64, 48, 48), torch.randn(64, 64, 3, 3)
    grad = torch.randn(1, 64, 46, 46)
    calls = {
        aten.convolution.default: (x, w, None, *GEOMETRY),
        aten.convolution_backward.default: (grad, x, w, None, *GEOMETRY, [True, True, False]),
        aten.reflection_pad2d.default: (x, [1] * 4),
        aten.replication_pad2d_backward.default: (x, grad, [1] * 4),
    }
    for op, arguments in calls.items():
        ran()
        with tpe.enable():
            op(*arguments)
        answers = verdict(op, arguments).split(" / ")
        assert ran() == {answer for answer in answers if not answer.startswith("aten")} != set()
    tiny, op = (X, W, None, *GEOMETRY), aten.convolution.default
    assert verdict(op, (X.long(), W.long(), *tiny[2:])) == "aten: its dtype"
    assert verdict(op, (X.to("meta"), *tiny[1:])) == "aten: it is not a dense CPU tensor"
    assert verdict(aten.constant_pad_nd.default, (X, [1, 1])).startswith("aten: ")
    with forced("aten"):
        assert verdict(op, calls[op]) == "aten: stock is faster"
        with tpe.enable():
            for op, arguments in calls.items():
                op(*arguments)
    assert not ran()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("batch", "groups", "rank"), [(16, 1, 2), (2, 2, 2), (2, 1, 3)])
def test_channels_last_layers_of_onednn_are_ours(transposed, batch, groups, rank):
    x = torch.randn(batch, *[6] * rank, 16).movedim(-1, 1)
    w = torch.randn(16, *[3] * rank, 16 // groups).movedim(-1, 1)
    assert compare(lambda: aten.convolution(x, w, None, [2], [1], [1], transposed, [0], groups))


def test_kept_choices_serve_only_the_same_call():
    """The calls differ in one thing each, and the second round finds their choices kept."""
    x, w, bias = torch.randn(2, 16, 12, 12), torch.randn(16, 16, 3, 3), torch.randn(32)
    plain = {"input": x, "weight": w, "bias": bias[:16], "stride": 2}
    changes = [
        {},
        {"input": x.transpose(2, 3)},
        {"input": x.contiguous(memory_format=torch.channels_last)},
        {"input": x[:1]},
        {"weight": w.transpose(0, 1)},
        {"bias": bias[::2]},
        {"bias": None},
        {"stride": (2, 1)},
        {"padding": 1},
        {"dilation": 2},
    ]
    calls = [functools.partial(F.conv_transpose2d, **plain, output_padding=1)]
    for function in F.conv2d, F.conv_transpose2d:
        calls += [functools.partial(function, **plain | change) for change in changes]
    expected = [call() for call in calls]
    ran()
    with tpe.enable():
        for _ in range(2):
            assert_same([call() for call in calls], expected)
    assert ran()


def test_kept_choices_follow_allow_winograd():
    x, w = torch.randn(1, 64, 48, 48), torch.randn(64, 64, 4, 4)
    with tpe.enable():
        for allowed in True, False, True:
            with tpe.allow_winograd(allowed):
                ran()
                F.conv_transpose2d(x, w, stride=2, padding=1)
                assert any("winograd" in name for name in ran()) == allowed
