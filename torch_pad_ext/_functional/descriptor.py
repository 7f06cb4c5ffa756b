"""A pad as a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .._spec.checks import padded_shape
from .arguments import PAD_MODES, Modes, as_ints, as_number
from .pad import axis_lists, axis_pairs, check_value_is_used


@dataclass(frozen=True)
class PadDescriptor:
    """The arguments of `pad_axes`, comparable and hashable, as Arm NN's descriptor is.

    Attributes:
        pad_list: A `(before, after)` pair for every axis of the input, first axis first.
        value: The constant.
        mode: One mode, or one for each axis. NumPy's "edge" and "wrap" are stored under our names.
    """

    pad_list: Sequence[Sequence[int]] = ()
    value: complex = 0
    mode: Modes = "constant"

    def __post_init__(self) -> None:
        if isinstance(self.pad_list, Mapping):
            raise TypeError(f"pad_list must hold a pair for every axis, got {self.pad_list!r}")
        _, pairs, modes = axis_pairs(self.pad_list, self.mode)
        value = as_number(self.value)
        if value != 0:
            check_value_is_used(value, modes)
        if isinstance(self.mode, str):
            modes = [PAD_MODES[self.mode]]
        names = tuple(list(PAD_MODES)[mode] for mode in modes)
        object.__setattr__(self, "pad_list", tuple(pairs))
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "mode", names[0] if len(set(names)) == 1 else names)

    def output_shape(self, shape: Sequence[int]) -> torch.Size:
        """The shape that an input of `shape` is padded to."""
        sizes = as_ints("shape", shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape must not hold a negative size, got {sizes}")
        return torch.Size(padded_shape(sizes, *axis_lists(len(sizes), self.pad_list, self.mode)))
