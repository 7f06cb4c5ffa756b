"""Remembers how each eager call is made, so that a repeated one skips its checks and choices.

A shortcut is a function of a call's tensors. It is kept under everything that went into choosing
it: the other arguments, the tensors' types, layouts and need of gradients, and torch's settings.
"""

from collections.abc import Callable
from marshal import dumps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .torch_private import (
    PLAIN_TYPES,
    any_autocast_enabled,
    has_function_mode,
    has_storage,
    is_cudnn_enabled,
    is_transforming,
    without_function_modes,
)

Shortcut = Callable[..., Tensor]


class ByShape(NamedTuple):
    """A convolution's shortcut that serves any strides, dtypes, gradients and autocast."""

    shortcut: Shortcut


Made = Shortcut | ByShape | None
# It takes the three tensors and then the arguments, and gives None for a call with no short way.
Maker = Callable[..., Made]

CAPACITY = 4096
_known: dict[Any, Shortcut | None] = {}
_is_grad_enabled, _autocast_dtype = torch.is_grad_enabled, torch.get_autocast_dtype
_is_deterministic = torch.are_deterministic_algorithms_enabled

# It counts the calls of `forget`, for those who keep notes of their own.
generation = 0


def find(
    maker: Maker, arguments: tuple[Any, ...], input: Any, weight: Any = None, bias: Any = None
) -> Shortcut | None:
    """The shortcut of a call, or None if it must take the general route, as a wrong one does.

    Each attribute that is read shows in a call's time, so a key leaves out what the shortcut itself
    checks.
    """
    kind = type(input)
    if kind not in PLAIN_TYPES or is_transforming():
        return None
    if has_function_mode():  # Such as a default device, which would be asked about every attribute.
        with without_function_modes():
            return find(maker, arguments, input, weight, bias)
    try:
        # Unlike the arguments themselves, their bytes tell 1 from 1.0 and True, and can hold lists.
        shapes: tuple[Any, ...] = (
            maker,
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
            shortcut = _known.get(shapes)
            if shortcut is not None:
                return shortcut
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
        return _known[key]
    except KeyError:
        return _made(maker, shapes, key, arguments, input, weight, bias)
    except (RuntimeError, TypeError, ValueError):  # A size is symbolic, or a tensor has no strides.
        return None


def _made(maker: Maker, shapes: Any, key: Any, arguments: Any, *tensors: Any) -> Shortcut | None:
    if not _is_literal(arguments):
        return None
    try:
        shortcut = maker(*tensors, *arguments)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    if isinstance(shortcut, ByShape):
        key, shortcut = shapes, shortcut.shortcut
    if len(_known) >= CAPACITY:
        _known.clear()
    _known[key] = shortcut
    return shortcut


def _is_literal(value: Any) -> bool:
    """Whether `marshal` describes `value` fully. Of a NumPy value it takes only the bytes."""
    if type(value) is tuple or type(value) is list:
        return all(map(_is_literal, value))
    if type(value) is dict:
        return _is_literal([*value.items()])
    return value is None or type(value) in (int, str, float, bool, complex)


def forget() -> None:
    """Drops every shortcut. Whoever changes the selector's answers must call it."""
    global generation
    generation += 1
    _known.clear()
