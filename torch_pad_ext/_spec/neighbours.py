"""What a convolution can take in from the steps after it, for `freeze` and the backend alike.

    activation(norm(sum) + residual)

The tensors are real ones for the first, and a program's values for the second.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(enum.IntEnum):
    """In the order of csrc/cpu/simd/activation.h."""

    LEAKY_RELU = 0
    CLAMP = 1
    HARD_SWISH = 2
    HARD_SIGMOID = 3
    SILU = 4
    GELU = 5
    TANH_GELU = 6
    SIGMOID = 7
    TANH = 8
    ELU = 9
    SNAKE = 10


class Activation(NamedTuple):
    """The numbers are a slope, an alpha, or a clamp's bounds. The default is no activation."""

    kind: int = 0
    first: float = 1.0
    second: float = 0.0
    # A snake's tensors.
    alpha: Any = None
    inv_beta: Any = None


class Norm(NamedTuple):
    """`(x - mean) / sqrt(variance + eps) * scale * factor + shift`, or any part of it."""

    scale: Any = None
    shift: Any = None
    mean: Any = None
    variance: Any = None
    eps: float = 0.0
    factor: float = 1.0


class Sum(NamedTuple):
    other: Any


_NO_NORM, _NO_ACTIVATION = Norm(), Activation()


class Epilogue(NamedTuple):
    norm: Norm = _NO_NORM
    residual: Any = None
    activation: Activation = _NO_ACTIVATION

    def then(self, part: Norm | Sum | Activation) -> "Epilogue | None":
        """This with `part` after it, or None if that is out of the formula's order."""
        if self.activation is not _NO_ACTIVATION:
            return None
        if isinstance(part, Activation):
            return Epilogue(self.norm, self.residual, part)
        if self.residual is not None:
            return None
        if isinstance(part, Sum):
            return Epilogue(self.norm, part.other)
        return Epilogue(part) if self.norm is _NO_NORM else None


def _is_number(value: Any) -> bool:
    """Whether it means the same as a float16, a float32 and a float64, but for its rounding."""
    return type(value) in (int, float) and (value == 0 or 1e-30 < abs(value) <= 65504)


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    # With a slope of 0 it turns -inf into NaN, which ReLU does not.
    fits = _is_number(negative_slope) and negative_slope != 0
    return Activation(Kind.LEAKY_RELU.value, float(negative_slope)) if fits else None


def _clamp(min: Any = None, max: Any = None) -> Activation | None:
    if not all(each is None or _is_number(each) for each in (min, max)):
        return None
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    return Activation(Kind.CLAMP.value, low, high) if low <= high else None


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Activation | None:
    return _clamp(min_val, max_val)


def _gelu(approximate: str = "none") -> Activation | None:
    kind = {"none": Kind.GELU.value, "tanh": Kind.TANH_GELU.value}.get(approximate)
    return None if kind is None else Activation(kind)


def _elu(alpha: Any = 1.0, inplace: Any = False) -> Activation | None:
    # ATen's operator has a scale in the place of `inplace`.
    fits = _is_number(alpha) and (type(inplace) is bool or inplace == 1)
    return Activation(Kind.ELU.value, float(alpha)) if fits else None


def _fixed(kind: Kind, *numbers: float) -> Callable[..., Activation]:
    activation = Activation(kind.value, *numbers)
    return lambda inplace=False: activation


# By torch's name for the function. Each takes its arguments after the input, and gives None for
# values with which the kernels would differ from it.
ACTIVATIONS: dict[str, Callable[..., Activation | None]] = {
    "relu": _fixed(Kind.LEAKY_RELU, 0.0),
    "leaky_relu": _leaky_relu,
    "relu6": _fixed(Kind.CLAMP, 0.0, 6.0),
    "hardtanh": _hardtanh,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda min: _clamp(min, None),
    "clamp_max": lambda max: _clamp(None, max),
    "hardswish": _fixed(Kind.HARD_SWISH),
    "hardsigmoid": _fixed(Kind.HARD_SIGMOID),
    "silu": _fixed(Kind.SILU),
    "gelu": _gelu,
    "sigmoid": _fixed(Kind.SIGMOID),
    "tanh": _fixed(Kind.TANH),
    "elu": _elu,
}


def norm_fits(tensors: list[Tensor], channels: Any, like: Tensor) -> bool:
    """Whether these tensors of a `Norm` suit a result with so many channels, and of this kind."""
    own, dtype, device = tensors[0].dtype, like.dtype, like.device
    if own is not dtype and (own is not torch.float32 or dtype is torch.float64):
        return False
    return all(
        each.device == device and each.dtype is own and each.shape == (channels,)
        for each in tensors
    )
