"""The backend's rewrites respect aliases, writes in place, and what the backward pass saves."""

import math
from collections import Counter
from functools import partial

import programs
import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same, leaf
from rewritten import (  # noqa: F401
    PROGRAM,
    UP,
    Rewritten,
    logged,
    pads_of_any_size,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("pads_of_any_size")
aten, up = torch.ops.aten, partial(F.conv_transpose1d, stride=2)
SEEDS = 40


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="torch_pad_ext", **options)


def rows(*values):
    """Names each row by its line, since a lambda has no name."""
    return [pytest.param(each, id=f"line{each.__code__.co_firstlineno}") for each in values]


@pytest.mark.parametrize(
    "copy",
    rows(
        lambda y: y.contiguous(),
        lambda y: aten.contiguous.default(y),
        lambda y: y.flatten(1).view_as(y),
        lambda y: torch.reshape(y, [-1]).view_as(y),
        lambda y: y.ravel().view_as(y),
        lambda y: y[:].contiguous(),
        lambda y: y.mT.mT.contiguous(),
        lambda y: y.split(2)[0].contiguous(),
        lambda y: y.mul_(2).contiguous(),
        lambda y: checkpoint(lambda y: y.contiguous(), y, use_reentrant=False),
    ),
)
def test_a_copy_of_a_slice_stays_a_copy(copy):
    def model(x, w):
        y = up(x, w)[..., 1:-1]
        return y + copy(y).relu_()

    x, w = torch.randn(2, 4, 9), torch.randn(4, 3, 4)
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w))


def test_a_copy_that_alone_uses_a_slice_lets_it_fold():
    def model(x, w):
        return up(x, w)[..., 1:-1].contiguous().relu_()

    rewritten, inputs = Rewritten(model), (leaf(2, 4, 9), leaf(4, 3, 4))
    assert_same(rewritten.run(*inputs), model(*inputs), *inputs)
    assert rewritten.calls() == [UP]


def test_a_returned_slice_keeps_its_strides_and_its_pad_still_folds(logged):  # noqa: F811
    def model(x, w):
        padded = F.pad(-x, (2, 2), "replicate")
        full = up(padded, w)
        cropped = full[..., 5:-5]
        return cropped

    rewritten, inputs = Rewritten(model), (leaf(2, 4, 9), leaf(4, 3, 4))
    ours, theirs = rewritten.run(*inputs), model(*inputs)
    assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
    assert_same(ours, theirs, *inputs)
    assert rewritten.calls() == [UP, "slice"]
    assert "did not fold cropped into full: it leaves the graph" in logged()[0]


def test_a_view_beyond_a_slice_sees_what_was_cut_off():
    def model(x, w):
        y = up(F.pad(x, (1, 1), "replicate"), w)[..., 3:-3]
        return y.as_strided([8], [1], 0) * 2

    x, w = torch.randn(2, 4, 9), torch.randn(4, 3, 4)
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w))


def reshaped_input(x, w):
    h = -x
    y = up(h, w)
    h.transpose_(1, 2)
    return y


def reshaped_result(x, w):
    y = up(x, w)
    y.unsqueeze_(0)
    return y[..., 1:].neg()


def reshaped_slice(x, w):
    y = up(x, w)[..., 1:-1]
    y.transpose_(0, 2)
    return y.neg()


@pytest.mark.parametrize("model", [reshaped_input, reshaped_result, reshaped_slice])
def test_shapes_that_change_in_place(model):
    x, w = torch.randn(2, 4, 9), torch.randn(4, 3, 4)
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w))


@torch.library.custom_op("torch_pad_ext_tests::negate", mutates_args=["second"])
def negate(first: torch.Tensor, second: torch.Tensor) -> None:
    second.neg_()


@pytest.mark.parametrize(
    "write",
    rows(
        lambda h: h.__iadd__(1),
        lambda h: h.__setitem__(0, 1),
        lambda h: h.data.neg_(),
        lambda h: h.unbind()[1].zero_(),
        lambda h: F.leaky_relu(h, 0.5, True),
        lambda h: torch.relu_(input=h),
        lambda h: torch.Tensor.neg_(h),
        lambda h: torch.add(h, 1, out=h),
        lambda h: torch._foreach_neg_([h]),
        lambda h: aten.mul_.Scalar(h, 2),
        lambda h: negate(h + 1, h),
        lambda h: F.batch_norm(h[0].T + 1, h[0, 0, :4], h[1, 0, :4], training=True),
    ),
)
def test_a_pad_reads_its_input_before_a_write(write):
    def model(x, w):
        h = -x
        padded = F.pad(h, (1, 1))
        write(h)
        return F.conv1d(padded, w)

    x, w = torch.randn(2, 4, 9), torch.randn(3, 4, 3)
    torch.testing.assert_close(Rewritten(model).run(x, w), model(x, w))


def test_a_pad_folds_past_a_reader():
    def model(x, w):
        padded = F.pad(x, (1, 1))
        return x.sin() + F.conv1d(padded, w)

    rewritten, x, w = Rewritten(model), torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    torch.testing.assert_close(rewritten.run(x, w), model(x, w))
    assert rewritten.calls() == [PROGRAM]


def test_inputs_may_overlap_in_a_later_call():
    def model(x, other, w):
        padded = F.pad(x, (1, 1))
        other.neg_()
        return F.conv1d(padded, w)

    rewritten, x, w = Rewritten(model), torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    rewritten.run(x, x.clone(), w)
    expected = F.conv1d(x, w, padding=1)
    torch.testing.assert_close(rewritten.run(x, x[:], w), expected)


LAYERS = rows(
    lambda h, w: F.conv1d(F.pad(h, (1, 1)), w),
    lambda h, w: F.conv1d(F.pad(h, (2, 0), "circular"), w),
    lambda h, w: F.avg_pool1d(F.pad(h, (1, 1)), 3, 1) * w.sum(),
    lambda h, w: F.conv_transpose1d(F.pad(h, (1, 1)), w, padding=2),
    lambda h, w: F.conv_transpose1d(F.pad(h, (1, 1), "circular"), w, padding=2),
)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_padded_tensor_may_be_overwritten_in_the_graph(layer):
    def model(x, w):
        h = x * 2
        h += layer(h, w)
        return h

    inputs = leaf(2, 4, 9), leaf(4, 4, 3)
    assert_same(Rewritten(model).run(*inputs), model(*inputs), *inputs)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("route", ["input", "output"])
def test_a_padded_tensor_may_be_overwritten_by_the_caller(layer, route):
    def block(x, w):
        h = x if route == "input" else x * 2
        return h[:], layer(h, w)

    def model(block, x, w):
        h, y = block(x * 2, w)
        return h.add_(y)

    inputs = leaf(2, 4, 9), leaf(4, 4, 3)
    assert_same(model(Rewritten(block).run, *inputs), model(block, *inputs), *inputs)


def test_inductor_drops_no_copy_that_the_backward_pass_needs():
    def block(x, w):
        wrapped = F.pad(x.clone(), (1, 1), "circular")
        y = F.conv1d(F.pad(x * 1, (1, 1)), w) + F.conv_transpose1d(wrapped, w, padding=2)
        return y.clone(), F.conv1d(F.pad(y, (1, 1)), w)

    def model(block, x, w):
        h = x * 2
        y, z = block(h, w)
        return h.add_(y.add_(z))

    inputs = leaf(2, 4, 9), leaf(4, 4, 3)
    assert_same(model(compiled(block), *inputs), model(block, *inputs), *inputs)


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x - 1], ids=["input", "inner"])
def test_a_pad_that_ties_for_the_maximum_takes_the_gradient(make):
    x = torch.tensor([[[-math.inf, -math.inf, 1, 2]]], requires_grad=True)
    model = Rewritten(lambda x: F.max_pool1d(F.pad(make(x), (1, 1), value=-math.inf), 3, 1))
    model.run(x).sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    "model",
    rows(
        lambda x: F.pad(F.pad(x.permute(3, 2, 1, 0), (0, -1)), (0, 0, -1, 0)),
        lambda x: F.pad(x.permute(0, 2, 3, 1), (0, 0)),
        lambda x: F.pad(x[:, :1], (1, 1, 1, 1), "circular"),
        lambda x: F.pad(x, (0, 0, 0, 0), "replicate"),
    ),
)
def test_a_pad_gives_a_new_tensor_with_stocks_strides(model):
    x = torch.randn(2, 3, 5, 6).to(memory_format=torch.channels_last)
    ours, theirs = Rewritten(model).run(x), model(x)
    torch.testing.assert_close(ours, theirs, check_stride=True)
    assert ours.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_inductor_writes_all_of_a_crop_or_a_slice():
    """Fused with the norm, each of these leaves the end of its rows unwritten."""
    body = nn.Sequential(nn.BatchNorm2d(32), nn.Flatten()).eval()
    crops = [
        lambda y: y[:, :-257].sin(),
        lambda y: y.narrow(1, 0, 30).clone(),
        lambda y: F.pad(y, (0, -256)),
        lambda y: aten.constant_pad_nd.default(y, [0, -255], 3),
        lambda y: F.pad(y[None], (0, -254), "circular"),
        lambda y: torch.vmap(nn.ZeroPad1d((0, -253)))(y),
        lambda y: F.pad(y.view(2, 2, -1).permute(2, 0, 1), (0, -1)).permute(1, 2, 0).view(-1),
    ]

    def model(inputs):
        return [crop(body(x)) for crop, x in zip(crops, inputs, strict=True)]

    inputs = [torch.randn(2, 32, 3, 3) for _ in crops]
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(inputs), model(inputs))


def test_a_width_that_varies_may_crop():
    def model(x, length):
        return F.pad(x, (0, length - x.shape[-1]))

    rewritten = Rewritten(model, dynamic=True)
    for length in (12, 5):
        x = leaf(2, 3, 9)
        assert_same(rewritten.run(x, length), model(x, length), x)
        assert rewritten.calls() == ["our pad"]


def test_inductor_writes_all_of_a_crop_in_a_backward_pass():
    def model(x, scale):
        return F.pad(x.sin(), (0, 256)).view(2, 32, 9) * scale

    x, scale = torch.randn(2, 32, requires_grad=True), torch.randn(32, 1)
    # What stock compiled from the same graph must not be served from the cache.
    torch.compiler.reset()
    torch.compile(model)(x, scale).sum().backward()
    assert_same(compiled(model)(x, scale), model(x, scale), x)


def test_generated_programs_agree_with_eager(logged):  # noqa: F811
    verdicts = Counter(
        programs.check(seed, "eager" if seed % 2 else "aot_eager") for seed in range(SEEDS)
    )
    assert verdicts["same"] >= 0.9 * SEEDS
    assert sum(line.startswith("folded") for line in logged()) > SEEDS / 4
