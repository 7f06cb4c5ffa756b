"""`conv_transpose` and its gradients equal stock's in float64."""

import random

import cases
import oracle
import pytest
import torch
import torch.nn.functional as F

import torch_pad_ext as tpe


def stock_calls(count, seed):
    """The rank, the shapes of input, weight and bias, and the other arguments."""
    rng = random.Random(seed)
    for _ in range(count):
        rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 5])
        inputs, outputs = rng.choice([1, 2, 7]), rng.choice([1, 3, 9])
        axes = []
        for _ in range(rank):
            size, kernel = rng.randint(1, 24 // rank**2 + 2), rng.randint(1, 4)
            stride, dilation = rng.randint(1, 3), rng.choice([1, 1, 2])
            padding = rng.randint(0, min(((size - 1) * stride + (kernel - 1) * dilation) // 2, 4))
            axes.append(
                (size, kernel, stride, padding, rng.randrange(max(stride, dilation)), dilation)
            )
        size, kernel, stride, padding, extra, dilation = zip(*axes, strict=True)
        batch = rng.choice([(), (1,), (3,)])
        shapes = [(*batch, groups * inputs, *size), (groups * inputs, outputs, *kernel)]
        shapes += [(groups * outputs,)] * rng.randint(0, 1)
        yield (
            rank,
            shapes,
            {
                "stride": stride,
                "padding": padding,
                "output_padding": extra,
                "groups": groups,
                "dilation": dilation,
            },
        )


@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex128], ids=str)
@torch.backends.cudnn.flags(enabled=False)  # cuDNN rounds a half type before it adds the bias.
def test_values_and_gradients_equal_stocks(dtype, device):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    for n, (rank, shapes, options) in enumerate(stock_calls(60, seed=dtype.itemsize)):
        layout = cases.LAYOUTS[n % len(cases.LAYOUTS)]
        given = [cases.random_tensor(s, n, dtype, device, layout).requires_grad_() for s in shapes]
        exact = [t.detach().to("cpu", wide).contiguous().requires_grad_() for t in given]
        ours = getattr(tpe, f"conv_transpose{rank}d")(*given, **options)
        stock = getattr(F, f"conv_transpose{rank}d")(*exact, **options)
        grad = torch.randn_like(ours)
        actual = ours, *torch.autograd.grad(ours, given, grad)
        expected = stock, *torch.autograd.grad(stock, exact, grad.to("cpu", wide))
        for tensor, answer in zip(actual, expected, strict=True):
            assert tensor.dtype == dtype
            oracle.assert_close(tensor, oracle.as_float64(answer))


def test_int64_is_exact():
    x, w = torch.tensor([[[2**53 + 1, 1]]]), torch.tensor([[[1, 2]]])
    assert tpe.conv_transpose1d(x, w, torch.tensor([1])).tolist() == [[[2**53 + 2, 2**54 + 4, 3]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("rank", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_the_output_is_channels_last_if_an_operand_is(dtype, batch, rank, layout, device):
    x = torch.randn(batch, 4, *[3] * rank, dtype=dtype, device=device)
    w = torch.randn(4, 5, *[2] * rank, dtype=dtype, device=device)
    plain = tpe.conv_transpose(x, w, stride=2)
    assert plain.is_contiguous()
    for operands in [(x.to(memory_format=layout), w), (x, w.to(memory_format=layout))]:
        y = tpe.conv_transpose(*operands, stride=2)
        assert y.is_contiguous(memory_format=layout)
        torch.testing.assert_close(y, plain)


def test_outputs_that_no_tap_reaches_hold_the_bias(device):
    x, w, b = (torch.tensor(v, device=device) for v in ([[1.0, 2.0]], [[[10.0]]], [0.5]))
    assert tpe.conv_transpose1d(x, w, b, 3, 0, 1).tolist() == [[10.5, 0.5, 0.5, 20.5, 0.5]]


def test_an_empty_batch_has_zero_gradients(device):
    layer = tpe.ConvTranspose2d(2, 3, 3, 2, device=device)
    y = layer(torch.ones(0, 2, 4, 4, device=device))
    y.sum().backward()
    assert y.shape == (0, 3, 9, 9)
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize(
    ("wanted", "operators"), [(0, ["conv"]), (1, ["conv_weight"]), (2, [])], ids=["x", "w", "b"]
)
def test_only_the_gradient_that_is_asked_for_is_computed(wanted, operators, device):
    operands = [torch.ones(shape, device=device) for shape in ((1, 2, 4), (2, 3, 3), (3,))]
    operands[wanted].requires_grad_()
    total = tpe.conv_transpose1d(*operands).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        total.backward()
    names = {event.name for event in profile.events() if event.name.startswith("torch_pad_ext::")}
    assert names == {f"torch_pad_ext::{name}" for name in operators}
    assert (operands[wanted].grad == (9, 4, 6)[wanted]).all()


def test_results_repeat_bit_for_bit(device):
    for case in cases.conv_cases(18, seed=9):
        for name, arguments in case.calls(device=device).items():
            op = getattr(torch.ops.torch_pad_ext, name)
            torch.testing.assert_close(op(*arguments), op(*arguments), rtol=0, atol=0)
