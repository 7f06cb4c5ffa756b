"""`torch.func` transforms and their nestings give what they give on stock layers."""

import itertools

import cases
import families
import pytest
import torch
from models import image, stock_and_ours
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap


@pytest.fixture(autouse=True)
def _no_fallback_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def along_ones(f):
    return lambda t: jvp(f, (t,), (torch.ones_like(t),))[1]


def pulled_back(f):
    def run(t):
        value, pullback = vjp(f, t)
        return pullback(torch.ones_like(value))[0]

    return run


def mapped(f):
    return lambda t: vmap(f)(torch.stack([t, 2 * t, -t]))


def times_its_constant_self(f):
    def run(t):
        with torch.no_grad():
            constant = f(t)
        return constant * f(t)

    return run


TRANSFORMS = {
    "grad": grad,
    "jvp": along_ones,
    "vjp": pulled_back,
    "vmap": mapped,
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "functionalize": functionalize,
    "vmap(grad)": lambda f: mapped(grad(f)),
    "grad(vmap)": lambda f: grad(lambda t: mapped(f)(t).sum()),
    "vmap(vmap)": lambda f: mapped(mapped(f)),
    "jvp(jvp)": lambda f: along_ones(along_ones(f)),
    "jacfwd(jacfwd)": lambda f: jacfwd(jacfwd(f)),
    "jacrev(jacfwd)": lambda f: jacrev(jacfwd(f)),
    "jacrev(jacrev)": lambda f: jacrev(jacrev(f)),
    "jacfwd(jacfwd(jacrev))": lambda f: jacfwd(hessian(f)),
    "jacrev(jacrev(no_grad))": lambda f: jacrev(jacrev(times_its_constant_self(f))),
}


def losses(device):
    """For stock and for ours, a function of two numbers that reach the input and all weights."""
    x = image(device=device, dtype=torch.float64)

    def loss_of(model):
        parameters = {name: value.detach() for name, value in model.named_parameters()}

        def loss(t):
            scaled = {name: value * t[0] + t[1] for name, value in parameters.items()}
            return functional_call(model, scaled, (x * t[1] + t[0],)).sin().mean()

        return loss

    return [loss_of(model) for model in stock_and_ours(device=device, dtype=torch.float64)]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_stocks_answer(name, device):
    t = torch.tensor([0.8, 0.1], device=device, dtype=torch.float64)
    stock, ours = (TRANSFORMS[name](loss)(t) for loss in losses(device))
    assert stock.abs().min() > 0
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap(grad)", "hessian"])
def test_a_compiled_transform_gives_stocks_answer(name, device):
    torch.compiler.reset()
    t = torch.tensor([0.8, 0.1], device=device, dtype=torch.float64)
    stock, ours = (TRANSFORMS[name](loss) for loss in losses(device))
    torch.testing.assert_close(
        torch.compile(ours, fullgraph=True, backend="aot_eager")(t), stock(t)
    )


def test_autograd_sees_through_a_transform(device):
    t = torch.tensor([0.8, 0.1], device=device, dtype=torch.float64, requires_grad=True)
    for transform in (mapped, grad, along_ones):
        stock, ours = (torch.autograd.grad(transform(f)(t).sum(), t) for f in losses(device))
        torch.testing.assert_close(ours, stock)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize_gives_stocks_jvp(device):
    stock, ours = (model.requires_grad_(False) for model in stock_and_ours(device=device))
    x, tangent = image(device=device), image(device=device)
    _, linear = torch.func.linearize(ours, x)
    torch.testing.assert_close(linear(tangent), jvp(stock, (x,), (tangent,))[1])


def mapped_calls(device):
    pad = cases.PadCase((2, 3), (4, -1, 1, 2), (1, 4))
    yield "pad", (pad.input(device=device), pad.widths, pad.modes)
    yield "pad_adjoint", (pad.grad(device=device), pad.widths, pad.modes)
    for bias in (True, False):
        conv = cases.ConvCase(2, 2, 2, 3, (4,), (3,), (7,), (2,), (1,), (1,), (2,), bias)
        yield from families.calls(conv, device=device).items()


def test_vmap_over_any_operands_and_axes_equals_a_loop(device):
    for name, arguments in mapped_calls(device):
        op = getattr(torch.ops.torch_pad_ext, name)
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        attributes = arguments[len(tensors) :]

        def run(*operands, op=op, rest=attributes):
            result = op(*operands, *rest)
            return result if isinstance(result, tuple) else (result,)

        for dims in list(itertools.product([None, 0, -1], repeat=len(tensors)))[1:]:
            pairs = list(zip(tensors, dims, strict=True))
            stacked = [t if d is None else torch.stack([t, t + 1, t + 2], d) for t, d in pairs]
            looped = [run(*[t if d is None else t + n for t, d in pairs]) for n in range(3)]
            expected = tuple(torch.stack(parts) for parts in zip(*looped, strict=True))
            torch.testing.assert_close(vmap(run, dims)(*stacked), expected)


def test_the_mapped_axis_cannot_be_padded(device):
    with pytest.raises(RuntimeError, match="at most 1 axes"):
        vmap(torch.ops.torch_pad_ext.pad, (0, None, None))(
            torch.ones(2, 3, device=device), [1] * 4, [0, 0]
        )
