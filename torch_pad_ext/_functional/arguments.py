"""Turns the many spellings of an argument into the one that the operators take."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import torch

from .._ops.route import Fill
from .._spec.geometry import CIRCULAR, CONSTANT, REFLECT, REPLICATE, SYMMETRIC

Ints = SupportsIndex | Sequence[SupportsIndex]
Modes = str | Sequence[str]
Value = complex | torch.Tensor | None

PAD_MODES = {
    "constant": CONSTANT,
    "reflect": REFLECT,
    "symmetric": SYMMETRIC,
    "replicate": REPLICATE,
    "circular": CIRCULAR,
    "edge": REPLICATE,
    "wrap": CIRCULAR,
}
PADDING_MODES = {"zeros": CONSTANT, **PAD_MODES}


def is_sequence(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return True
    if isinstance(value, int | str | Mapping):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def as_int(name: str, value: Any) -> Any:
    """Symbolic sizes stay symbolic, as do the 0-d tensors that stand for sizes in a trace."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if not isinstance(value, bool):
        try:
            index = operator.index(value)
        except TypeError:
            pass
        else:
            return value if isinstance(value, torch.Tensor) and torch.jit.is_tracing() else index
    raise TypeError(f"{name} takes integers, got {value!r}")


def as_ints(name: str, values: Any) -> list[int]:
    if type(values) is tuple or type(values) is list:
        for value in values:
            if type(value) is not int:
                break
        else:
            return list(values)
    if not is_sequence(values):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    return [as_int(name, value) for value in values]


def as_pair(name: str, value: Any) -> tuple[int, int]:
    pair = as_ints(name, value) if is_sequence(value) else []
    if len(pair) != 2:
        raise ValueError(f"{name} takes (before, after) pairs, got {value!r}")
    return pair[0], pair[1]


def repeated(name: str, values: list[int], count: int) -> list[int]:
    """A single value stands for every axis, as in stock."""
    if len(values) == count:
        return values
    if len(values) != 1:
        raise RuntimeError(
            f"{name} must hold one value, or one for each of {count} axes, got {values}"
        )
    return values * count


def per_axis(name: str, value: Any, count: int) -> list[int]:
    if type(value) is int:
        return [value] * count
    values = as_ints(name, value) if is_sequence(value) else [as_int(name, value)]
    return values if len(values) == count else repeated(name, values, count)


def _codes(
    name: str, mode: Any, count: int, known: dict[str, int], unknown: type[Exception]
) -> list[int]:
    names = [mode] if isinstance(mode, str) else mode
    if not is_sequence(names) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a string, or one for each axis, got {mode!r}")
    for each in names:
        if each not in known:
            raise unknown(f"{name} must be one of {', '.join(known)}, got {each!r}")
    if isinstance(mode, str):
        return [known[mode]] * count
    if len(names) != count:
        raise ValueError(f"{name} must hold one mode for each of {count} axes, got {mode!r}")
    return [known[each] for each in names]


def pad_modes(mode: Any, count: int) -> list[int]:
    if type(mode) is str and mode in PAD_MODES:
        return [PAD_MODES[mode]] * count
    return _codes("mode", mode, count, PAD_MODES, NotImplementedError)  # The type is stock's.


def padding_modes(mode: Any, count: int) -> list[int]:
    if type(mode) is str and mode in PADDING_MODES:
        return [PADDING_MODES[mode]] * count
    return _codes("padding_mode", mode, count, PADDING_MODES, ValueError)


def as_number(value: Any) -> complex:
    """A Python number, from a NumPy scalar or a 0-d tensor too."""
    if isinstance(value, int | float | complex | torch.SymInt | torch.SymFloat):
        # NumPy's float64 and complex128 are such numbers already.
        return value  # type: ignore[return-value]
    if getattr(value, "ndim", None) != 0:
        raise TypeError(f"value must be a number, got {value!r}")
    return as_number(value.item())


def as_fill(value: Any) -> Fill:
    """The `real, imag, exact` of the operator."""
    if type(value) is float:
        return value, 0.0, None
    number = as_number(value)
    if isinstance(number, complex):
        return number.real, number.imag, None
    if not isinstance(number, int | torch.SymInt):
        return float(number), 0.0, None
    number = int(number)
    if number < -(2**63):  # Rounding must not bring it back within the range of int64.
        return min(float(number), -(2.0**63) - 2048), 0.0, None
    exact = number if number < 2**63 else number - 2**64 if number < 2**64 else None
    return float(number), 0.0, exact
