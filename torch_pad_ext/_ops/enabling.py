"""Puts the kernels of csrc/bindings/enable in the place of stock's."""

import functools
import warnings

import torch

from . import lookup, torch_private
from .settings import lock

_private = torch.ops._torch_pad_ext
_enable_thread = torch_private.boxed(_private.enable_thread.default)


@functools.cache
def register_kernels() -> bool:
    """Returns whether they are in place. They then stay for the life of the process."""
    if not torch_private.COMPLETE:
        return False
    # Torch warns about the first kernel that is replaced in a process. A warning from C++ cannot be
    # filtered, so it is spent here, on an operator that only tests call.
    with lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        with torch_private.scoped_library("_torch_pad_ext", "IMPL") as spare:
            spare.impl("pads_run", int, "CompositeExplicitAutograd")
        if _private.register_kernels():
            return True
    lookup.missing.append("the C++ functions behind torch.convolution")
    lookup.warn_once("enable() does nothing")
    return False


@torch_private.hide_from_dynamo
def enable_thread(value: bool) -> bool:
    """Has this thread's CPU calls reach them while `enable` is off. Returns what held before."""
    if not register_kernels():
        return False
    with torch_private.without_modes():
        return _enable_thread(value)
