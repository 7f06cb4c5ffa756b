"""Derivatives of every order, in both modes, equal stock's."""

import itertools

import cases
import families
import pytest
import torch
import torch.nn.functional as F
from models import assert_same_training_step, image, stock_and_ours
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_pad_ext as tpe

ops = torch.ops.torch_pad_ext
SMALL_CONVS = [
    cases.ConvCase(2, 2, 1, 2, (3,), (3,), (6,), (2,), (1,), (1,), (0,)),
    cases.ConvCase(1, 1, 2, 1, (2, 3), (3, 2), (4, 3), (2, 1), (-1, 1), (1, 2), (2, 4), False),
]


def raw_calls(device):
    for modes in [(0, 0), (1, 2), (3, 4)]:
        case = cases.PadCase((2, 3), (4, -1, 1, 2), modes)
        yield "pad", (case.input(torch.float64, device), case.widths, modes, 1.5)
        yield "pad_adjoint", (case.grad(torch.complex128, device), case.widths, modes)
    for case in SMALL_CONVS:
        yield from families.calls(case, torch.float64, device).items()


def with_gradients(arguments):
    return tuple(a.requires_grad_() if isinstance(a, torch.Tensor) else a for a in arguments)


@pytest.mark.parametrize("name", ["pad", "pad_adjoint", *families.NAMES])
class TestRawOperators:
    def arguments(self, name, device):
        return [with_gradients(arguments) for op, arguments in raw_calls(device) if op == name]

    def test_gradcheck(self, name, device):
        def op(*arguments):
            result = getattr(ops, name)(*arguments)
            return (
                torch.cat([part.flatten() for part in result])
                if name.endswith("weight")
                else result
            )

        for arguments in self.arguments(name, device):
            batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
            assert gradcheck(op, arguments, check_forward_ad=True, **batched)
            assert gradgradcheck(op, arguments, check_fwd_over_rev=True, check_batched_grad=True)

    def test_opcheck(self, name, device):
        for arguments in self.arguments(name, device)[-2:]:
            results = torch.library.opcheck(getattr(ops, name).default, arguments)
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "weight"), [("conv_transpose1d", (2, 3, 3)), ("conv1d", (3, 2, 3))]
)
def test_each_subset_of_tangents(name, weight, device):
    primals = [torch.randn(shape, device=device) for shape in ((2, 2, 4), weight, (3,))]
    tangents = [torch.randn_like(primal) for primal in primals]
    for chosen in list(itertools.product([False, True], repeat=3))[1:]:
        with forward_ad.dual_level():
            x, *parameters = (
                forward_ad.make_dual(primal, tangent) if dual else primal
                for primal, tangent, dual in zip(primals, tangents, chosen, strict=True)
            )
            outputs = [
                getattr(f, name)(f.pad(x, (1, 2), value=3), *parameters, 2) for f in (tpe, F)
            ]
            ours, stock = (forward_ad.unpack_dual(output).tangent for output in outputs)
        torch.testing.assert_close(ours, stock)


def test_a_gradient_penalty_step(device):
    x, gradients = image(device=device, dtype=torch.float64).requires_grad_(), []
    for critic in stock_and_ours(device=device, dtype=torch.float64):
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
        gradients.append([parameter.grad for parameter in critic.parameters()])
    torch.testing.assert_close(*gradients)


def test_third_derivatives(device):
    results, x = [], image(device=device, dtype=torch.float64).requires_grad_()
    for model in stock_and_ours(device=device, dtype=torch.float64):
        model[1].output_padding = (0, 0)  # Stock has no third derivative with one.
        values, inputs = [model(x)], [x, *model.parameters()]
        for _ in range(3):
            loss = sum(value.sin().mean() for value in values)
            values = torch.autograd.grad(loss, inputs, create_graph=True)
        results.append(values)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    x, gradients = image(device=device, dtype=torch.float64).requires_grad_(), []
    for model in stock_and_ours(device=device, dtype=torch.float64):
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_a_vectorized_jacobian_stays_differentiable(device):
    x, gradients = image(1, 2, 3, device=device, dtype=torch.float64), []
    for model in stock_and_ours(device=device, dtype=torch.float64):
        jacobian = functional.jacobian(model, x, create_graph=True, vectorize=True)
        gradients.append(torch.autograd.grad(jacobian.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_outputs_can_be_changed_in_place(device):
    stock, ours = stock_and_ours(device=device)
    for model in (stock, ours):
        model.insert(2, torch.nn.ReLU(inplace=True))
        model.insert(1, torch.nn.ReLU(inplace=True))
    assert_same_training_step(ours, stock, image(device=device))


@pytest.mark.parametrize("kind", [tpe.ConvTranspose2d, tpe.Conv2d])
def test_changing_a_saved_input_is_caught(kind, device):
    x = image(device=device)
    y = kind(2, 2, 2, device=device)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_where_gradients_are_off(context, device):
    (stock, ours), x = stock_and_ours(device=device), image(device=device)
    with context():
        y = ours(x)
    assert not y.requires_grad and y.is_inference() == (context is torch.inference_mode)
    torch.testing.assert_close(y, stock(x))
