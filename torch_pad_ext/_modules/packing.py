"""A packed weight, and the checks that keep it from being used after the weight has changed."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._ops import internals, packed
from .._ops.packed import AnyGeometry

_SAMPLES = 32
_LIVE: "weakref.WeakValueDictionary[int, Packing]" = weakref.WeakValueDictionary()


class Packing:
    """What `packed.pack` made of a weight. The bytes never change, so threads can share them.

    Torch counts most writes to a tensor, but not all. So a packing also notes where the weight
    lies, for `swap_tensors` and the like, keeps a sample of its elements, for NumPy, collectives
    and fused kernels, and is told of each step that an optimizer takes. The first call checks every
    element, for the hooks that mask a weight through its `data`.
    """

    def __init__(self, weight: Tensor, geometry: AnyGeometry) -> None:
        self.weight, self.form = weight, _form(weight, geometry)
        self.data: Tensor | None = None
        self.outdated = False
        self.version = internals.version(weight)
        if type(weight) is not torch.nn.Parameter or not weight.is_cpu or self.version is None:
            return
        with internals.without_modes(), torch.no_grad():
            self.data = packed.pack(weight, geometry)
            if self.data is None:
                return
            # This view also keeps the storage alive, so that no other can take its address.
            self.sampled = _spread_over(weight)
            self.address, self.sample = weight.data_ptr(), self.sampled.tolist()
            self.checksum: int | None = _checksum(weight)
        _LIVE[id(self)] = self
        _watch_optimizers()

    def outdate(self) -> None:
        """Has the next eager call pack again, and keeps compiled code from using this one."""
        self.outdated, self.data = True, None

    def fits(self, geometry: AnyGeometry) -> bool:
        """Whether it is for this layer. Compiled code can check no more."""
        return _form(self.weight, geometry) == self.form

    def is_current(self, geometry: AnyGeometry) -> bool:
        if self.data is None:
            return not self.outdated
        weight = self.weight
        if internals.version(weight) != self.version or weight.data_ptr() != self.address:
            return False
        if not self.fits(geometry):
            return False
        with internals.without_modes():
            if self.checksum is not None and self.checksum != _checksum(weight):
                return False
            self.checksum = None
            return self.sampled.tolist() == self.sample


def _form(weight: Tensor, geometry: AnyGeometry) -> tuple[Any, ...]:
    """What decides how the packed bytes are read."""
    layer = geometry.stride, geometry.dilation, geometry.groups
    return weight.dtype, weight.shape, weight.stride(), *layer


def _spread_over(weight: Tensor) -> Tensor:
    """A view of evenly spaced elements of `weight`."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True)
    )
    step = span // _SAMPLES | 1  # An odd step does not keep to one tap or channel.
    return _bits(weight).as_strided([(span - 1) // step + 1], [step])


def _checksum(weight: Tensor) -> int:
    bits = _bits(weight)
    return int(bits.sum(dtype=bits.dtype))


def _bits(weight: Tensor) -> Tensor:
    """Its elements as integers, which equal themselves."""
    return weight.data.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()])


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """A fused optimizer's writes are not counted, and may miss every sampled element."""
    if torch.compiler.is_compiling() or not _LIVE:
        return
    stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    for reference in _LIVE.valuerefs():  # A snapshot, since other threads may be packing.
        packing = reference()
        if packing is not None and id(packing.weight) in stepped:
            packing.outdate()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
