"""What `freeze` adds to a model's own module that pads or convolves by calling functions.

Its `forward` runs unchanged. A mode that lasts for the call sees the functions that it uses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._ops import packed, torch_private
from .._spec.symbolic import holds

# The attribute that lists the numbers which a block kept in tensors as it was frozen.
SIZES = "_frozen_sizes"
# The last arguments of the operator in frozen_conv.py, for no pad, norm or activation.
_ALONE = "", (), "", None, None, None, None, 0.0, "", ()


def _plain(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, False, groups, (stride, padding, dilation, 0)


def _transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, True, groups, (stride, padding, dilation, output_padding)


def _convolve(rank: int, read: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
    """None leaves the call to stock, which also says what is wrong with it."""
    try:
        input, weight, bias, transposed, groups, given = read(*args, **kwargs)
    except TypeError:
        return None
    lists = [each if isinstance(each, list | tuple) else [each] * rank for each in given]
    if {type(n) for each in (*lists, [groups]) for n in each} != {int} or {*map(len, lists)} != {
        rank
    }:
        return None
    are_real = all(map(torch_private.is_real, (input, weight, bias)))
    if not (are_real and packed.takes(input, weight, bias) and weight.dim() == rank + 2):
        return None
    stride, padding, dilation, output_padding = lists
    geometry = stride, padding, dilation, transposed, output_padding, groups
    return torch.ops.torch_pad_ext.frozen_conv.default(input, weight, bias, *geometry, *_ALONE)


CONVOLUTIONS = {
    getattr(torch, f"conv{kind}{rank}d"): partial(_convolve, rank, read)
    for kind, read in (("", _plain), ("_transpose", _transposed))
    for rank in (1, 2, 3)
}


class _OurConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        convolve, kwargs = CONVOLUTIONS.get(func), kwargs or {}
        output = convolve(args, kwargs) if convolve else None
        return func(*args, **kwargs) if output is None else output


# These neither write an operand nor return one.
_ARITHMETIC = frozenset(
    spelling.format(name)
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod")
    for spelling in ("{}", "r{}", "__{}__", "__r{}__")
)


class _KnownSizes(TorchFunctionMode):
    """Gives arithmetic a constant for each tensor that still holds its number.

    Dynamo then knows the widths of a pad, and need not break its graph. It guards on the
    comparison, so a counter costs one more compilation, and not one for each value.
    """

    def __init__(self, sizes: list[tuple[Any, int]]) -> None:
        self.sizes = [each for each in sizes if holds(each[0].tolist() == each[1])]

    def _constant(self, value: Any) -> Any:
        for tensor, number in self.sizes:
            if value is tensor and holds(tensor.tolist() == number):
                return torch.tensor(number, dtype=tensor.dtype, device=tensor.device)
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _ARITHMETIC:
            args = [self._constant(each) for each in args]
        return func(*args, **(kwargs or {}))


def is_size(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Buffer)  # Only Dynamo gives a buffer that type.
        and value.dim() == 0
        and value.is_cpu
        and value.dtype in (torch.int32, torch.int64)
    )


class Convolving(nn.Module):
    """It has no children, and calls a convolution. Pickles name this class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_capturing():
            return super().__call__(*args, **kwargs)
        with _OurConvolutions():
            return super().__call__(*args, **kwargs)


class Sized(nn.Module):
    """It pads, and keeps sizes in tensors. Pickles name this class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or torch_private.is_recording():
            return super().__call__(*args, **kwargs)
        found = [(getattr(self, name, None), size) for name, size in getattr(self, SIZES).items()]
        with _KnownSizes([each for each in found if is_size(each[0])]):
            return super().__call__(*args, **kwargs)
