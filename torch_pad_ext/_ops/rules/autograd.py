"""Derivatives of the operators, in both modes and to any order.

`torch.library.register_autograd` has no forward mode and does not work under torch.func, and an
outer `autograd.Function` with a `jvp` breaks Dynamo's graph. So each operator gets a kernel on
the Autograd key that applies its Function at the current level, as a built-in operator would.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import library, torch_private
from ..torch_private import GradModes, below_autograd, is_plain_eager

Tensors = tuple[Any, ...]
Attributes = tuple[Any, ...]


class _Function:
    """An operator's derivatives. Its schema is `operands` tensors, then the attributes.

    This is not itself an `autograd.Function`, since Dynamo could not call the `op` of one.
    """

    op: ClassVar[torch_private.Operator]
    operands: ClassVar[int]
    backward: ClassVar[Callable[..., Any]]
    apply_here: ClassVar[Callable[..., Any]]
    boxed: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "op"):
            return
        if not torch_private.COMPLETE:  # Torch then derives the reference, step by step.
            library.registry.impl(cls.op, library.REFERENCES[cls.op], "Autograd")
            return

        def backward(ctx: Any, *grads: Any) -> Any:  # Compiled autograd takes no bound method.
            return cls.backward(ctx, *grads)

        cls.apply_here = torch_private.single_level_apply(
            cls.__name__, forward=cls.forward, backward=backward, jvp=cls.jvp
        )
        cls.boxed = torch_private.boxed(cls.op)
        library.registry.impl(cls.op, partial(_kernel, cls), "Autograd")

    @classmethod
    def forward(
        cls, ctx: Any, modes: GradModes | None, attributes: Attributes, *tensors: Any
    ) -> Any:
        """`modes` are the caller's, or None for plain eager tensors."""
        ctx.attributes = attributes
        if cls.operands > 1:
            first, second = tensors[:2]
            ctx.sizes = first.shape, second.shape
            ctx.set_materialize_grads(False)
            # Each factor is needed only for the gradient of the other.
            needs = ctx.needs_input_grad
            ctx.save_for_backward(first if needs[3] else None, second if needs[2] else None)
        if modes is None:
            with below_autograd():
                return cls.boxed(*tensors, *attributes)
        # `apply` turned both modes off, but the outer levels of torch.func must still record.
        with torch_private.using_grad_modes(*modes), below_autograd():
            output = cls.op(*tensors, *attributes)
        if cls.operands > 1:
            ctx.save_for_forward(first, second)
            ctx.output_shape = None if isinstance(output, tuple) else output.shape
        return output

    @classmethod
    def jvp(cls, ctx: Any, _modes: None, _attributes: None, *tangents: Any) -> Any:
        # Forward mode is off here, but the result must carry the tangents of outer levels.
        with torch_private.using_grad_modes(torch.is_grad_enabled(), True):
            return cls.tangent(ctx, *tangents)

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError


def call_eager(function: type[_Function], tensors: Tensors, attributes: Attributes) -> Any:
    """Does the Autograd kernel's work without a round trip through the dispatcher."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return function.apply_here(None, attributes, *tensors)
    with below_autograd():
        return function.boxed(*tensors, *attributes)


@torch_private.hide_from_dynamo
def _kernel(function: type[_Function], *arguments: Any) -> Any:
    tensors, attributes = arguments[: function.operands], arguments[function.operands :]
    if is_plain_eager(tensors):
        return call_eager(function, tensors, attributes)
    with torch_private.allow_function_in_transform():
        return function.apply_here(torch_private.grad_modes(), attributes, *tensors)


def call(function: type[_Function], tensors: Tensors, attributes: Attributes) -> Any:
    if is_plain_eager(tensors) and not torch_private.any_autocast_enabled():
        return call_eager(function, tensors, attributes)
    return function.op(*tensors, *attributes)


def _derive(function: type[_Function], tensors: Tensors, attributes: Attributes) -> Any:
    """A call within a derivative, which keeps the forward pass's dtype even inside autocast."""
    if not torch_private.any_autocast_enabled():
        return call(function, tensors, attributes)
    with torch_private.without_autocast():
        return call(function, tensors, attributes)


def _product_rule(
    function: type[_Function], ctx: Any, first: Tensor | None, second: Tensor | None, *bias: Any
) -> list[Any]:
    """A term for each factor that has a tangent. The bias's tangent joins the first term."""
    # With their own tangents left on, the factors would give the terms a tangent at this level.
    primals = [torch_private.primal(tensor) for tensor in ctx.saved_tensors]
    terms = []
    for factors in ((first, primals[1]), (primals[0], second)):
        if factors[0] is not None and factors[1] is not None:
            terms.append(_derive(function, factors + bias, ctx.attributes))
            bias = (None,) * len(bias)
    return terms


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _spread(bias: Tensor, shape: torch.Size) -> Tensor:
    return bias.reshape(-1, *[1] * (len(shape) - 2)).expand(shape)


class Pad(_Function):
    op, operands = library.pad, 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, call(PadAdjoint, (grad,), ctx.attributes[:2])

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> Tensor:
        return call(cls, tangents, ctx.attributes[:2])  # The fill is a constant.


class PadAdjoint(_Function):
    op, operands = library.pad_adjoint, 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, call(Pad, (grad,), ctx.attributes)

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> Tensor:
        return call(cls, tangents, ctx.attributes)


# Below, x and y are a convolution's input and output, and w and b its parameters. The three
# operators of a family are the partial derivatives of one sum, so each derives by the other two.


class _Convolution(_Function):
    of_y: ClassVar[type[_Function]]
    of_x: ClassVar[type[_Function]]
    of_w: ClassVar[type[_Function]]


class _Output(_Convolution):
    operands = 3

    @classmethod
    def backward(cls, ctx: Any, dy: Tensor | None) -> Any:
        dx = dw = db = None
        if dy is not None:
            (x, w), (x_shape, w_shape) = ctx.saved_tensors, ctx.sizes
            needs_x, needs_w, needs_b = ctx.needs_input_grad[2:]
            geometry = ctx.attributes[1:]
            if needs_x:
                dx = _derive(cls.of_x, (dy, w), (x_shape[2:], *geometry))
            if needs_w:
                dw, db = _derive(cls.of_w, (x, dy), (needs_b, w_shape[2:], *geometry))
            elif needs_b:
                db = dy.sum([0, *range(2, dy.dim())])
            db = db if needs_b else None
        return None, None, dx, dw, db

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> Tensor:
        terms = _product_rule(cls, ctx, *tangents)
        return _total(terms) if terms else _spread(tangents[2], ctx.output_shape).clone()


class _InputGradient(_Convolution):
    operands = 2

    @classmethod
    def backward(cls, ctx: Any, dx: Tensor | None) -> Any:
        dy = dw = None
        if dx is not None:
            (y, w), (y_shape, w_shape) = ctx.saved_tensors, ctx.sizes
            needs_y, needs_w = ctx.needs_input_grad[2:]
            geometry = ctx.attributes[1:]
            if needs_y:
                dy = _derive(cls.of_y, (dx, w, None), (y_shape[2:], *geometry))
            if needs_w:
                dw, _ = _derive(cls.of_w, (dx, y), (False, w_shape[2:], *geometry))
        return None, None, dy, dw

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> Tensor:
        return _total(_product_rule(cls, ctx, *tangents))


class _WeightGradient(_Convolution):
    operands = 2

    @classmethod
    def backward(cls, ctx: Any, dw: Tensor | None, db: Tensor | None) -> Any:
        (x, y), (x_shape, y_shape) = ctx.saved_tensors, ctx.sizes
        needs_x, needs_y = ctx.needs_input_grad[2:]
        has_bias, _, *geometry = ctx.attributes
        db = db if has_bias else None
        dx = dy = None
        if needs_x and dw is not None:
            dx = _derive(cls.of_x, (y, dw), (x_shape[2:], *geometry))
        if needs_y and dw is not None:
            dy = _derive(cls.of_y, (x, dw, db), (y_shape[2:], *geometry))
        elif needs_y and db is not None:
            dy = _spread(db, y_shape)
        return None, None, dx, dy

    @classmethod
    def tangent(cls, ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        dw, db = zip(*_product_rule(cls, ctx, *tangents), strict=True)
        # The bias's gradient depends on y alone, whose term comes last.
        return _total(dw), torch.zeros_like(db[-1]) if tangents[1] is None else db[-1]


class ConvTranspose(_Output):
    op = library.conv_transpose


class Conv(_InputGradient):
    op = library.conv


class ConvWeight(_WeightGradient):
    op = library.conv_weight


class PaddedConv(_Output):
    op = library.padded_conv


class PaddedConvInput(_InputGradient):
    op = library.padded_conv_input


class PaddedConvWeight(_WeightGradient):
    op = library.padded_conv_weight


for _family in (ConvTranspose, Conv, ConvWeight), (PaddedConv, PaddedConvInput, PaddedConvWeight):
    for _member in _family:
        _member.of_y, _member.of_x, _member.of_w = _family
