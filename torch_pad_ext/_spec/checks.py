"""Checks each operator's arguments and returns its output's shape.

The conditions and messages are those of csrc/plan and csrc/bindings.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .geometry import CIRCULAR, CONSTANT
from .symbolic import check, is_static

MAX_EXTENT = 2**59
MAX_SPATIAL_AXES = 12
KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

_INTEGERS = (
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


def _type_name(tensor: Tensor) -> str:
    return tensor.type().rsplit(".")[-1].removesuffix("Tensor")


def _modest(value: int) -> bool:
    """A symbolic value is left to the kernel, since a bound on it would become a guard."""
    return not is_static(value) or -MAX_EXTENT < value < MAX_EXTENT


def _addressable(shape: list[int]) -> list[int]:
    count = math.prod([max(size, 1) for size in shape if is_static(size)])
    check(count < MAX_EXTENT, "an output of shape {} is too large", shape)
    return shape


def _mode(code: int) -> None:
    check(0 <= code <= CIRCULAR, "modes must be from 0 (constant) to 4 (circular), got {}", code)


def _fits(dtype: torch.dtype, value: float, exact: int | None) -> bool:
    if dtype in _INTEGERS:
        if exact is not None:
            value = exact + 2**64 if exact < 0 and value >= 2**63 else exact
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    has_infinity = dtype.itemsize > 1 or dtype == torch.float8_e5m2
    return not abs(value) > torch.finfo(dtype).max or (math.isinf(value) and has_infinity)


def fill(input: Tensor, real: float = 0.0, imag: float = 0.0, exact: int | None = None) -> None:
    dtype = input.dtype
    if (real == 0 and imag == 0 and not exact) or dtype == torch.bool or input.is_quantized:
        return
    if dtype == torch.float4_e2m1fn_x2 or not (
        dtype in _INTEGERS or dtype.is_floating_point or dtype.is_complex
    ):
        raise RuntimeError(f"value must be 0 for packed type {_type_name(input)}, got {real:g}")
    if _fits(dtype, real, exact) and (_fits(dtype, imag, None) if dtype.is_complex else imag == 0):
        return
    shown = f"{real:.17g}" + (f"{imag:+.17g}j" if imag else "")
    raise RuntimeError(
        f"value {shown} cannot be converted to type {_type_name(input)} without overflow"
    )


def pad_lists(rank: int, widths: Sequence[int], modes: Sequence[int]) -> None:
    pairs = len(widths) // 2
    message = "widths must hold a pair for each of at most {} axes, got {}"
    check(len(widths) % 2 == 0 and pairs <= rank, message, rank, list(widths))
    message = "modes must hold one mode for each of the {} pairs of widths, got {}"
    check(len(modes) == pairs, message, pairs, list(modes))


def padded_shape(
    shape: Sequence[int], widths: Sequence[int], modes: Sequence[int], adjoint: bool = False
) -> list[int]:
    """The shape after padding or, for the adjoint, before it."""
    pad_lists(len(shape), widths, modes)
    result = list(shape)
    for pair, mode in enumerate(modes):
        _mode(mode)
        axis, before, after = len(shape) - 1 - pair, widths[2 * pair], widths[2 * pair + 1]
        size, where = shape[axis], (before, after, axis)
        modest = _modest(before) and _modest(after) and _modest(size)
        check(modest, "widths ({}, {}) on axis {} of size {} are too large", *where, size)
        plain = size - before - after if adjoint else size
        padded = plain + before + after
        message = "widths ({}, {}) exceed axis {} of the gradient, of size {}"
        check(plain >= 0, message, *where, size)
        # What the crops leave is the least of these. A guard that held the minimum itself would
        # fix the widths' signs when torch.compile reloads it from its cache.
        kept = (plain, plain + before, plain + after, padded)
        message = "widths ({}, {}) crop more than axis {} of size {} holds"
        for left in kept if mode in (CONSTANT, CIRCULAR) else (padded,):
            check(left >= 0, message, *where, plain)
        if mode != CONSTANT:
            message = "widths ({}, {}) leave nothing to extend on axis {} of size {}"
            for window in kept if mode == CIRCULAR else (plain,):
                check((window > 0) | (padded == 0), message, *where, plain)
        result[axis] = plain if adjoint else padded
    return _addressable(result)


def pad(input: Tensor, widths: Sequence[int], modes: Sequence[int], *value: Any) -> list[int]:
    shape = padded_shape(input.shape, widths, modes)
    fill(input, *value)
    return shape


def pad_adjoint(grad: Tensor, widths: Sequence[int], modes: Sequence[int]) -> list[int]:
    shape = padded_shape(grad.shape, widths, modes, adjoint=True)
    if any(modes) and grad.dtype not in KERNEL_DTYPES and not grad.is_complex():
        raise RuntimeError(
            f"grad must be floating point or complex, of 16 bits or more, got {_type_name(grad)}"
        )
    return shape


def kernel_dtype(input: Tensor) -> None:
    if input.dtype not in KERNEL_DTYPES:
        raise RuntimeError(
            f"input must be float32, float64, bfloat16 or float16, got {_type_name(input)}"
        )


def matches(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.dtype != input.dtype:
        raise RuntimeError(
            f"{name} must have input's type {_type_name(input)}, got {_type_name(tensor)}"
        )
    if tensor.device != input.device:
        raise RuntimeError(f"{name} must be on input's device, got {tensor.device}")


def _list(name: str, values: Sequence[int], rank: int, least: int | None = None) -> None:
    values = list(values)
    message = "{} must hold {} values, one for each spatial axis, got {}"
    check(len(values) == rank, message, name, rank, values)
    for value in values:
        check(_modest(value), "{} is too large, got {}", name, values)
        if least is not None:
            check(value >= least, "{} must be at least {}, got {}", name, least, values)


def _lists(
    names: tuple[str, str, str],
    first: list[int],
    second: list[int],
    size: Sequence[int],
    geometry: Any,
) -> None:
    """Takes the shapes of the operator's two tensors, and its `names` for those and for `size`."""
    stride, offset, dilation, groups, modes = geometry
    (source, name, sized), rank = names, len(second) - 2
    message = "{} must have from 1 to {} spatial axes, got shape {}"
    check(1 <= rank <= MAX_SPATIAL_AXES, message, name, MAX_SPATIAL_AXES, second)
    message = "{} must have as many axes as {} of shape {}, got shape {}"
    check(len(first) == len(second), message, source, name, second, first)
    _list("stride", stride, rank, 1)
    _list("offset", offset, rank)
    _list("dilation", dilation, rank, 1)
    _list(sized, size, rank, int(sized == "kernel_size"))
    _list("modes", modes, rank)
    check(groups >= 1, "groups must be at least 1, got {}", groups)


# Below, `transposed` names the family of operators, and x and y are the shapes of the input and
# the output of its forward pass.


def _extents(transposed: bool, x: list[int], w: list[int], y: list[int], geometry: Any) -> None:
    stride, _, dilation, _, modes = geometry
    dense, strided = (x, y) if transposed else (y, x)
    for a, mode in enumerate(modes):
        for shape in (dense, w, strided):
            check(_modest(shape[a + 2]), "shape {} is too large", shape)
        steps, taps = dense[a + 2], w[a + 2]
        fits = not is_static(steps) or steps <= 1 or steps < MAX_EXTENT // stride[a]
        check(fits, "stride is too large, got {}", list(stride))
        fits = not is_static(taps) or taps - 1 < MAX_EXTENT // dilation[a]
        check(fits, "dilation is too large, got {}", list(dilation))
        _mode(mode)
        if mode != CONSTANT:
            message = "modes cannot extend an empty axis, got {} for shape {}"
            check(x[a + 2] > 0, message, list(modes), x)


def _with_weight(
    transposed: bool,
    gives_y: bool,
    input: Tensor,
    weight: Tensor,
    size: Sequence[int],
    geometry: Any,
) -> list[int]:
    given, w, groups = list(input.shape), list(weight.shape), geometry[3]
    source, sized = ("input", "output_size") if transposed or gives_y else ("grad", "input_size")
    _lists((source, "weight", sized), given, w, size, geometry)
    for taps in w[2:]:
        check(taps > 0, "weight must not have an empty kernel, got shape {}", w)
    fits = not (is_static(groups) and is_static(w[1])) or w[1] == 0 or groups < MAX_EXTENT // w[1]
    check(fits, "groups is too large, got {}", groups)
    message = "groups must divide the first axis of weight of shape {}, got {}"
    check(w[0] % groups == 0, message, w, groups)
    takes, gives = (w[0], w[1] * groups) if transposed == gives_y else (w[1] * groups, w[0])
    message = "{} must have {} channels for weight of shape {}, got shape {}"
    check(given[1] == takes, message, source, takes, w, given)
    shape = _addressable([given[0], gives, *size])
    x, y = (given, shape) if gives_y else (shape, given)
    _extents(transposed, x, w, y, geometry)
    return shape


def forward_shape(
    transposed: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Sequence[int],
    *geometry: Any,
) -> list[int]:
    """The checks that hold before autocast too."""
    shape = _with_weight(transposed, True, input, weight, size, geometry)
    if bias is not None:
        fits = bias.dim() == 1 and bias.shape[0] == shape[1]
        check(fits, "bias must have shape [{}], got shape {}", shape[1], list(bias.shape))
    return shape


def forward(
    transposed: bool, input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any
) -> list[int]:
    shape = forward_shape(transposed, input, weight, bias, *arguments)
    matches("weight", weight, input)
    if bias is not None:
        matches("bias", bias, input)
    return shape


def input_gradient(
    transposed: bool, grad: Tensor, weight: Tensor, size: Sequence[int], *geometry: Any
) -> list[int]:
    shape = _with_weight(transposed, False, grad, weight, size, geometry)
    matches("weight", weight, grad)
    return shape


def weight_gradient(
    transposed: bool, input: Tensor, grad: Tensor, size: Sequence[int], *geometry: Any
) -> list[int]:
    x, y, groups = list(input.shape), list(grad.shape), geometry[3]
    _lists(("input", "grad", "kernel_size"), x, y, size, geometry)
    check(y[0] == x[0], "grad must have input's batch of {}, got shape {}", x[0], y)
    message = "groups must divide the {} and {} channels of input and grad, got {}"
    check((x[1] % groups == 0) & (y[1] % groups == 0), message, x[1], y[1], groups)
    outer, inner = (x[1], y[1]) if transposed else (y[1], x[1])
    shape = _addressable([outer, inner // groups, *size])
    _extents(transposed, x, shape, y, geometry)
    matches("grad", grad, input)
    return shape
