"""A packed weight, and the checks that keep it from being used after the weight has changed."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._ops import internals, packed
from .._spec.geometry import Geometry

_SAMPLES = 32
_LIVE: "weakref.WeakValueDictionary[int, Packing]" = weakref.WeakValueDictionary()


class Packing:
    """What `packed.pack` made of a weight. The bytes never change, so threads can share them.

    Torch counts most writes to a tensor, but not all. So a packing also notes where the weight
    lies, for `swap_tensors` and the like, keeps a sample of its elements, for NumPy, collectives
    and fused kernels, and is told of each step that an optimizer takes.
    """

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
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
        _LIVE[id(self)] = self
        _watch_optimizers()

    def outdate(self) -> None:
        """Has the next eager call pack again, and keeps compiled code from using this one."""
        self.outdated, self.data = True, None

    def fits(self, weight: Tensor, geometry: Geometry) -> bool:
        """Whether it is of this tensor and this layer. Compiled code can check no more."""
        return weight is self.weight and _form(weight, geometry) == self.form

    def is_current(self) -> bool:
        if self.outdated:
            return False
        if self.data is None:
            return True
        weight = self.weight
        if internals.version(weight) != self.version or weight.data_ptr() != self.address:
            return False
        with internals.without_modes():
            return self.sampled.tolist() == self.sample


def _form(weight: Tensor, geometry: Geometry) -> tuple[Any, ...]:
    """What decides how the packed bytes are read."""
    layer = geometry.stride, geometry.dilation, geometry.groups
    return weight.dtype, weight.shape, weight.stride(), *layer


def _spread_over(weight: Tensor) -> Tensor:
    """A view of evenly spaced elements of `weight`, as integers, which equal themselves."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True)
    )
    step = span // _SAMPLES | 1  # An odd step does not keep to one tap or channel.
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    return weight.data.as_strided([(span - 1) // step + 1], [step]).view(bits)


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
