"""What `freeze` adds to a model's own module that works out the widths of a pad from tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._ops import torch_private
from .._spec.symbolic import holds

# The attribute that lists the numbers which those tensors held as the module was frozen.
SIZES = "_frozen_sizes"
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


class Sized(nn.Module):
    """Pickles name this class, so it stays for good."""

    @torch_private.start_dynamo_below
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or torch_private.is_recording():
            return super().__call__(*args, **kwargs)
        sizes = getattr(self, SIZES, {})
        found = [(getattr(self, name, None), size) for name, size in sizes.items()]
        with _KnownSizes([each for each in found if is_size(each[0])]):
            return super().__call__(*args, **kwargs)
