"""Remembers how each eager call is made, so that a repeated one skips its checks and choices.

A plan is a function of a call's tensors. It is kept under everything that went into choosing it:
the other arguments, the tensors' types, layouts and need of gradients, and torch's settings.
"""

from collections.abc import Callable
from marshal import dumps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .internals import (
    PLAIN_TYPES,
    any_autocast_enabled,
    has_function_mode,
    has_storage,
    is_cudnn_enabled,
    is_transforming,
    without_function_modes,
)

Plan = Callable[..., Tensor]


class ByShape(NamedTuple):
    """A convolution's plan that serves any strides, dtypes, gradients and autocast."""

    plan: Plan


Planned = Plan | ByShape | None
# It takes the three tensors and then the arguments, and gives None for a call with no short way.
Planner = Callable[..., Planned]

CAPACITY = 4096
_plans: dict[Any, Plan | None] = {}
_is_grad_enabled, _autocast_dtype = torch.is_grad_enabled, torch.get_autocast_dtype
_is_deterministic = torch.are_deterministic_algorithms_enabled

# It counts the calls of `forget`, for those who keep notes of their own.
generation = 0


def find(
    planner: Planner, arguments: tuple[Any, ...], input: Any, weight: Any = None, bias: Any = None
) -> Plan | None:
    """The plan of a call, or None if it must take the general route, as a wrong one does.

    Each attribute that is read shows in a call's time, so a key leaves out what the plan's own call
    checks.
    """
    kind = type(input)
    if kind not in PLAIN_TYPES or is_transforming():
        return None
    if has_function_mode():  # Such as a default device, which would be asked about every attribute.
        with without_function_modes():
            return find(planner, arguments, input, weight, bias)
    try:
        # Unlike the arguments themselves, their bytes tell 1 from 1.0 and True, and can hold lists.
        shapes: tuple[Any, ...] = (
            planner,
            dumps(arguments, 2),
            input.shape,
            input.device,
            _is_deterministic(),
        )
        grads, of_weight = _is_grad_enabled(), None
        if weight is not None:
            if type(weight) not in PLAIN_TYPES or not (bias is None or type(bias) in PLAIN_TYPES):
                return None
            shapes = shapes, weight.shape, is_cudnn_enabled()
            plan = _plans.get(shapes)
            if plan is not None:
                return plan
            real = type(weight) is Parameter or (type(weight), has_storage(weight))
            of_weight = real, weight.stride(), grads and weight.requires_grad
        key = (
            shapes,
            kind,
            has_storage(input),
            input.stride(),
            input.dtype,
            grads and input.requires_grad,
            any_autocast_enabled() and _autocast_dtype("cpu"),
            of_weight,
        )
        return _plans[key]
    except KeyError:
        return _planned(planner, shapes, key, arguments, input, weight, bias)
    except (RuntimeError, TypeError, ValueError):  # A size is symbolic, or a tensor has no strides.
        return None


def _planned(planner: Planner, shapes: Any, key: Any, arguments: Any, *tensors: Any) -> Plan | None:
    if not _is_literal(arguments):
        return None
    try:
        plan = planner(*tensors, *arguments)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    if isinstance(plan, ByShape):
        key, plan = shapes, plan.plan
    if len(_plans) >= CAPACITY:
        _plans.clear()
    _plans[key] = plan
    return plan


def _is_literal(value: Any) -> bool:
    """Whether `marshal` describes `value` fully. Of a NumPy value it takes only the bytes."""
    if type(value) is tuple or type(value) is list:
        return all(map(_is_literal, value))
    if type(value) is dict:
        return _is_literal([*value.items()])
    return value is None or type(value) in (int, str, float, bool, complex)


def forget() -> None:
    """Drops every plan. Whoever changes the selector's answers must call it."""
    global generation
    generation += 1
    _plans.clear()
