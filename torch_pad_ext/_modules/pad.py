"""The padding layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._functional.arguments import Ints, Modes, as_ints, as_number, is_sequence, pad_modes
from .._functional.descriptor import PadDescriptor
from .._functional.pad import (
    AxisModes,
    AxisWidths,
    Lists,
    axis_pairs,
    check_value_is_used,
    flat_lists,
    lists_of_axes,
    lists_to_multiple,
    multiple_lists,
    pad,
    pad_axes,
    pad_to_multiple,
    shortcut_of_flat,
)
from .._ops import shortcuts
from .layout import contiguous, like_stock_pad
from .patches import is_patched, name_namesakes

# A namesake of a stock layer holds no state that stock lacks: `convert` only changes the class.


def _pad_like_stock(input: Tensor, widths: list[int], mode: str) -> Tensor:
    """`pad`, whose result may have the layout of stock's."""
    if not torch.jit.is_scripting():
        shortcut = shortcuts.find(shortcut_of_flat, (None, False, widths, mode), input)
        if shortcut is not None:
            return shortcut(input)
    return pad(input, widths, mode)


class _Flat:
    """A layer whose `padding` is that of `pad`."""

    padding: Any
    _pad_mode = "constant"
    _namesake = ""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if is_patched(self._namesake):
                return getattr(nn, self._namesake).forward(self, input)
        return self._padded(input)

    def _padded(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def _operator_lists(self, input: Tensor) -> Lists:
        """The operator's `widths` and `modes`, for `explain`."""
        return flat_lists(input, self.padding, self._pad_mode)


class _Constant(_Flat):
    value: Any

    def _padded(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class _Reflection(_Flat):
    _pad_mode = "reflect"

    def _padded(self, input: Tensor) -> Tensor:
        return like_stock_pad(_pad_like_stock(input, self.padding, "reflect"))


class _Replication(_Flat):
    _pad_mode = "replicate"

    def _padded(self, input: Tensor) -> Tensor:
        return like_stock_pad(_pad_like_stock(input, self.padding, "replicate"))


class _Circular(_Flat):
    _pad_mode = "circular"

    def _padded(self, input: Tensor) -> Tensor:
        # Stock's circular pads are contiguous, whatever the layout of their input.
        return contiguous(_pad_like_stock(input, self.padding, "circular"))


class _Symmetric(_Flat, nn.Module):
    _pad_mode = "symmetric"
    __constants__ = ["padding"]  # noqa: RUF012
    _widths: int

    def __init__(self, padding: Ints) -> None:
        super().__init__()
        widths = as_ints("padding", padding if is_sequence(padding) else [padding] * self._widths)
        if len(widths) != self._widths:
            raise ValueError(f"padding must be an int or {self._widths} ints, got {padding!r}")
        self.padding = tuple(widths)

    def _padded(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "symmetric")

    def extra_repr(self) -> str:
        return f"{self.padding}"


class ConstantPad1d(_Constant, nn.ConstantPad1d):
    """Pads the last axis with a constant."""


class ConstantPad2d(_Constant, nn.ConstantPad2d):
    """Pads the last two axes with a constant."""


class ConstantPad3d(_Constant, nn.ConstantPad3d):
    """Pads the last three axes with a constant."""


class ZeroPad1d(ConstantPad1d, nn.ZeroPad1d):
    """Pads the last axis with zeros."""


class ZeroPad2d(ConstantPad2d, nn.ZeroPad2d):
    """Pads the last two axes with zeros."""


class ZeroPad3d(ConstantPad3d, nn.ZeroPad3d):
    """Pads the last three axes with zeros."""


class ReflectionPad1d(_Reflection, nn.ReflectionPad1d):
    """Pads the last axis with a mirror image that leaves out the edge."""


class ReflectionPad2d(_Reflection, nn.ReflectionPad2d):
    """Pads the last two axes with a mirror image that leaves out the edge."""


class ReflectionPad3d(_Reflection, nn.ReflectionPad3d):
    """Pads the last three axes with a mirror image that leaves out the edge."""


class SymmetricPad1d(_Symmetric):
    """Pads the last axis with a mirror image that repeats the edge."""

    _widths = 2


class SymmetricPad2d(_Symmetric):
    """Pads the last two axes with a mirror image that repeats the edge."""

    _widths = 4


class SymmetricPad3d(_Symmetric):
    """Pads the last three axes with a mirror image that repeats the edge."""

    _widths = 6


class ReplicationPad1d(_Replication, nn.ReplicationPad1d):
    """Pads the last axis with copies of the edge."""


class ReplicationPad2d(_Replication, nn.ReplicationPad2d):
    """Pads the last two axes with copies of the edge."""


class ReplicationPad3d(_Replication, nn.ReplicationPad3d):
    """Pads the last three axes with copies of the edge."""


class CircularPad1d(_Circular, nn.CircularPad1d):
    """Pads the last axis with the opposite end."""


class CircularPad2d(_Circular, nn.CircularPad2d):
    """Pads the last two axes with the opposite end."""


class CircularPad3d(_Circular, nn.CircularPad3d):
    """Pads the last three axes with the opposite end."""


def _checked_value(value: Any, modes: list[int]) -> complex | None:
    number = None if value is None else as_number(value)
    if number:
        check_value_is_used(number, modes)
    return number


class PadNd(nn.Module):
    """`pad_axes` as a layer. It takes that function's arguments, or one `PadDescriptor`."""

    def __init__(
        self,
        widths: AxisWidths | PadDescriptor,
        mode: AxisModes = "constant",
        value: complex | None = None,
    ) -> None:
        super().__init__()
        if isinstance(widths, PadDescriptor):
            if mode != "constant" or value is not None:
                raise ValueError(
                    f"a descriptor has its own mode and value, got mode={mode!r}, value={value!r}"
                )
            mode, value, widths = widths.mode, widths.value, widths.pad_list
        axes, pairs, modes = axis_pairs(widths, mode)
        # Plain lists and dicts, whose types TorchScript can infer.
        self.widths = dict(zip(axes, pairs, strict=True)) if isinstance(widths, Mapping) else pairs
        if isinstance(mode, Mapping):
            mode = [mode[axis] for axis in axes]
        self.mode = mode if isinstance(mode, str) else list(mode)
        self.value = _checked_value(value, modes)

    def forward(self, input: Tensor) -> Tensor:
        return pad_axes(input, self.widths, self.mode, self.value)

    def _operator_lists(self, input: Tensor) -> Lists:
        return lists_of_axes(input, self.widths, self.mode)

    def extra_repr(self) -> str:
        return f"{self.widths}, mode={self.mode!r}, value={self.value}"


class PadToMultiple(nn.Module):
    """`pad_to_multiple` as a layer."""

    def __init__(
        self,
        multiple: Ints,
        dims: Ints = -1,
        mode: Modes = "constant",
        value: complex | None = None,
        side: str = "after",
    ) -> None:
        super().__init__()
        self.dims, self.multiple = multiple_lists(multiple, dims, side)
        self.value = _checked_value(value, pad_modes(mode, len(self.dims)))
        self.mode = mode if isinstance(mode, str) else list(mode)
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        return pad_to_multiple(input, self.multiple, self.dims, self.mode, self.value, self.side)

    def _operator_lists(self, input: Tensor) -> Lists:
        return lists_to_multiple(input, self.multiple, self.dims, self.mode, self.side)

    def extra_repr(self) -> str:
        return (
            f"{self.multiple}, dims={self.dims}, mode={self.mode!r}, value={self.value}, "
            f"side={self.side!r}"
        )


name_namesakes(globals())
