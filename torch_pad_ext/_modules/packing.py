"""A packed weight, and the checks that keep it from being used after the weight has changed."""

import ctypes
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
        self.weight, self.form, self.steps = weight, _form(weight), _steps(geometry)
        self.data: Tensor | None = None
        self.calls: dict[Any, Any] = {}  # The layer's own notes, which end with this packing.
        self.outdated = False
        self.version = internals.version(weight)
        if type(weight) is not torch.nn.Parameter or not weight.is_cpu or self.version is None:
            return
        with internals.without_modes(), torch.no_grad():
            self.data = packed.pack(weight, geometry)
            if self.data is None:
                return
            # The storage is kept alive, so that no other can take its address.
            self.storage, self.address = weight.untyped_storage(), weight.data_ptr()
            self.bytes, self.sampled = self.storage.nbytes(), _spread_over(weight)
            self.sample = self.sampled.tobytes()
            self.checksum: int | None = _checksum(weight)
        _LIVE[id(self)] = self
        _watch_optimizers()

    def outdate(self) -> None:
        """Has the next eager call pack again, and keeps compiled code from using this one."""
        self.outdated, self.data = True, None

    def fits(self, geometry: AnyGeometry) -> bool:
        """Whether it is for this layer. Compiled code can check no more."""
        return _form(self.weight) == self.form and _steps(geometry) == self.steps

    def is_current(self) -> bool:
        weight = self.weight
        if self.outdated or _form(weight) != self.form:
            return False
        if self.data is None:
            return True
        if internals.version(weight) != self.version or weight.data_ptr() != self.address:
            return False
        if self.checksum is not None:
            with internals.without_modes():
                if self.checksum != _checksum(weight):
                    return False
            self.checksum = None
        return self.storage.nbytes() == self.bytes and self.sampled.tobytes() == self.sample


def _form(weight: Tensor) -> tuple[Any, ...]:
    """With `_steps`, what decides how the packed bytes are read."""
    return weight.dtype, weight.shape, weight.stride()


def _steps(geometry: AnyGeometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.dilation, geometry.groups


def _spread_over(weight: Tensor) -> memoryview:
    """Evenly spaced elements of `weight`. Reading them through torch would cost five times more."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True)
    )
    memory = (ctypes.c_char * (span * weight.element_size())).from_address(weight.data_ptr())
    code: Any = {2: "h", 4: "i", 8: "q"}[weight.element_size()]
    # An odd step does not keep to one tap or channel.
    return memoryview(memory).cast("B").cast(code)[:: span // _SAMPLES | 1]


def _checksum(weight: Tensor) -> int:
    """Of its elements as integers, which equal themselves."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    return int(weight.data.view(bits).sum(dtype=bits))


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
