"""The transposed convolution layers of a frozen model, which hold their weight packed as well."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import internals, packed, route
from .._spec.geometry import Geometry
from .conv_transpose import (
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeNd,
    _ConvTranspose,
)


def _form(weight: Tensor, geometry: Geometry) -> tuple[Any, ...]:
    """What decides how the packed bytes are read. Assigning to `.data` can change it."""
    return weight.dtype, weight.stride(), geometry.stride, geometry.dilation, geometry.groups


class Packing:
    """A packed weight, and what it was made from. Never changed, so threads can share it."""

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
        self.data = packed.pack(weight, geometry)
        self.weight, self.version = weight, internals.version(weight)
        self.form = _form(weight, geometry)

    def data_for(self, weight: Tensor, geometry: Geometry) -> Tensor | None:
        """None if the layer has changed since. Compiled code cannot see writes in place."""
        same = (
            weight is self.weight
            and _form(weight, geometry) == self.form
            and (torch.compiler.is_compiling() or internals.version(weight) == self.version)
        )
        return self.data if same else None


class Frozen(_ConvTranspose):
    """The packing is no parameter or buffer, so it is never saved. It follows loads and moves."""

    __jit_ignored_attributes__ = ("_packing",)

    def _pack(self) -> None:
        self._packing = Packing(self.weight, self._geometry(self.weight, self.output_padding))

    def _packed(self, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
        if not packed.takes_packed(input, weight, self.bias, geometry):
            return None
        return self._packing.data_for(weight, geometry)

    def _convolve(self, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        if not torch.jit.is_scripting():
            data = self._packed(input, weight, geometry)
            if data is not None:
                return packed.conv_transpose(input, weight, self.bias, data, geometry)
        return route.conv_transpose(input, weight, self.bias, geometry)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        self._pack()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._pack()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles and copies hold the plain layer, and go through the public `freeze`."""
        from .. import freeze

        plain: nn.Module = object.__new__(THAWED[type(self)])
        vars(plain).update(self.__getstate__())
        del vars(plain)["_packing"]
        return freeze, (plain,)


class FrozenConvTranspose1d(Frozen, ConvTranspose1d):
    pass


class FrozenConvTranspose2d(Frozen, ConvTranspose2d):
    pass


class FrozenConvTranspose3d(Frozen, ConvTranspose3d):
    pass


class FrozenConvTransposeNd(Frozen, ConvTransposeNd):
    pass


THAWED: dict[type, type] = {frozen: frozen.__bases__[1] for frozen in Frozen.__subclasses__()}
FROZEN = {plain: frozen for frozen, plain in THAWED.items()}
