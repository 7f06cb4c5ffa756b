"""The classes that `freeze` gives to layers and sequences.

Each is made of a mixin from here and the class that it replaces. Pickles name `blank`, so that
function stays in this module for good.
"""

import functools
import itertools
import typing
from typing import Any

import torch
from torch import Tensor, nn

from .._ops import internals, packed, route
from .._spec.geometry import Geometry
from . import folded
from .conv_transpose import (
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeNd,
    _ConvTranspose,
)
from .packing import Packing

LAYERS = ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeNd

# The numbers of axes that each norm takes.
_NORM_RANKS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
}


class _Copyable(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        # The state follows the object, so that hooks and wrappers can refer back to it.
        return blank, (thawed_class(type(self)),), self.__getstate__()


class Frozen(_Copyable, _ConvTranspose):
    """A layer with a packed weight. That is no parameter or buffer, so it is never saved."""

    __jit_ignored_attributes__ = ("_packing",)
    _packing: Any = None

    def _pack(self) -> None:
        weight = internals.parameters_of(self).get("weight")
        if weight is None:  # It is computed, and so another tensor at each call.
            self._packing = None
        else:
            self._packing = Packing(weight, self._geometry(weight, self.output_padding))

    def _packed(self, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
        packing = self._packing
        if packing is None or weight is not packing.weight:
            return None
        if not packed.takes_packed(input, weight, self.bias, geometry):
            return None
        if torch.compiler.is_compiling():
            return packing.data if packing.fits(weight, geometry) else None
        if not (packing.fits(weight, geometry) and packing.is_current()):
            packing = self._packing = Packing(weight, geometry)
        return packing.data

    def _convolve(self, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        if not torch.jit.is_scripting():
            data = self._packed(input, weight, geometry)
            if data is not None:
                return packed.conv_transpose(input, weight, self.bias, data, geometry)
        return route.conv_transpose(input, weight, self.bias, geometry)

    def _fused(self, input: Any, norm: Any) -> Tensor | None:
        """`norm(self(input))` in one pass, or None where the kernel cannot give that."""
        weight = internals.parameters_of(self).get("weight")
        if weight is None or type(input) not in internals.PLAIN_TYPES:
            return None
        geometry = self._geometry(weight, self.output_padding)
        if not packed.takes_packed(input, weight, self.bias, geometry):
            return None
        if input.dim() != weight.dim():
            return None
        affine = _scale_and_shift(norm, input, weight.shape[1] * geometry.groups)
        if affine is None:
            return None
        data = self._packed(input, weight, geometry)
        output = packed.conv_transpose(input, weight, self.bias, data, geometry, affine)
        return self._laid_out(output, input, weight, geometry)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        self._pack()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_packing", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack()
        if self._packing is not None and internals.may_be_unfilled(self._packing.weight):
            self._packing.outdate()


def _scale_and_shift(norm: Any, input: Tensor, channels: int) -> Tensor | None:
    """What `norm` does to each channel, or None if it would do more, or raise an error.

    It is worked out at each call, since torch does not count a norm's writes to its statistics.
    """
    mean, variance, weight, bias = norm.running_mean, norm.running_var, norm.weight, norm.bias
    if norm.training or mean is None or variance is None or not norm.eps > 0:
        return None
    tensors = mean, variance, weight, bias
    if input.dim() not in _NORM_RANKS[type(norm)] or internals.is_differentiating(tensors):
        return None
    wide = torch.float64 if input.dtype is torch.float64 else torch.float32
    if mean.dtype is not input.dtype and mean.dtype is not wide:
        return None
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in internals.PLAIN_TYPES
            and tensor.is_cpu
            and tensor.dtype is mean.dtype
            and tensor.shape == (channels,)
        ):
            return None
    scale = (variance.to(wide) + norm.eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    return torch.stack([scale, shift])


def is_pair(layer: Any, norm: Any) -> bool:
    """Whether these neighbours in a sequence are of the kinds that can run as one."""
    return type(norm) in _NORM_RANKS and isinstance(layer, Frozen)


def _run(layers: list[Any], input: Any) -> Any:
    index = 0
    while index < len(layers):
        layer, output = layers[index], None
        if index + 1 < len(layers) and is_pair(layer, layers[index + 1]):
            norm = layers[index + 1]
            if internals.only_runs_forward(layer) and internals.only_runs_forward(norm):
                output = layer._fused(input, norm)
        if output is None:
            input, index = layer(input), index + 1
        else:
            input, index = output, index + 2
    return input


class FrozenSequence(_Copyable, nn.Sequential):
    """Runs a layer and the norm after it as one, in calls where nothing could see the difference.

    It keeps no state and decides at each call. So its children stay whole, and it can be sliced,
    edited, hooked or trained like any sequence.
    """

    # It takes any type, as stock's does, and TorchScript reads no annotation as Tensor.
    @typing.no_type_check
    def forward(self, input):
        if not torch.jit.is_scripting():
            return _run(list(self), input)
        for layer in self:
            input = layer(input)
        return input

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        children = internals.children_of(self)
        for first, second in itertools.pairwise(list(children)):
            if is_pair(children[first], children[second]):
                folded.unfold(children, first, second, state, prefix)


@functools.cache
def frozen_class(kind: Any) -> type:
    """The class that stands for `kind` in a frozen model."""
    if issubclass(kind, nn.Sequential):
        # Models find their blocks by name, for example to keep each on one device.
        mixin, name = FrozenSequence, kind.__name__
    else:
        mixin, name = Frozen, f"Frozen{kind.__name__}"  # type: ignore[assignment]
    return type(name, (mixin, kind), {"__module__": __name__})


def thawed_class(kind: type) -> type:
    """The class that `frozen_class` made `kind` of. Any other class stands for itself."""
    return kind.__bases__[1] if kind.__bases__[0] in (Frozen, FrozenSequence) else kind


def blank(kind: type) -> nn.Module:
    """A frozen `kind` that is yet to get its state."""
    return object.__new__(frozen_class(kind))


# Pickles of the classes themselves look them up here.
globals().update({kind.__name__: kind for kind in map(frozen_class, LAYERS)})
