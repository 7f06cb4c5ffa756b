"""The private operator of a frozen layer, which uses the packed forms of a watched weight."""

from typing import Any

import torch
from torch import Tensor

from .._spec import checks
from .._spec.neighbours import Epilogue
from . import torch_private
from .rules import fakes
from .torch_private import PLAIN_TYPES

_ops = torch.ops._torch_pad_ext
fused_conv = _ops.fused_conv.default
_boxed_conv = torch_private.boxed(fused_conv)
# It has no derivative, and torch's stand-in for one would cost each call some microseconds.
_registry = torch.library.Library("_torch_pad_ext", "IMPL")
_registry.impl(fused_conv, torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake(fused_conv)
def _fake(input: Tensor, weight: Tensor, bias: Any, transposed: bool, *rest: Any) -> Tensor:
    """The other arguments are those of `padded_conv`, and then any of the epilogue's."""
    return fakes.forward(transposed, input, weight, bias, *rest[:6])


def takes(input: Any, weight: Any, bias: Any) -> bool:
    """Whether `convolve` can make a call. It has no derivative, vmap rule or autocast kernel."""
    return type(input) in PLAIN_TYPES and input.is_cpu and is_inference(input, weight, bias)


def is_inference(input: Any, weight: Any, bias: Any) -> bool:
    """The part of `takes` that holds on any device."""
    return (
        type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and input.dtype in checks.KERNEL_DTYPES
        and not (
            input.is_mkldnn or torch_private.is_recording() or torch_private.any_autocast_enabled()
        )
        and not torch_private.is_differentiating((input, weight, bias))
    )


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    arguments: tuple[bool, Any],
    epilogue: Epilogue | None = None,
) -> Tensor:
    """For a call that `takes` allows, with the result of `arguments_for`.

    The epilogue may have a norm without a factor, and an activation without tensors.
    """
    transposed, rest = arguments
    if epilogue is not None:
        rest = *rest, *epilogue.norm[:5], *epilogue.activation[:3]
    call = fused_conv if torch_private.is_intercepting() else _boxed_conv
    return call(input, weight, bias, transposed, *rest)
