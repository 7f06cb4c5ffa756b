"""The private operators that pack a weight ahead of time, and that use the result."""

from typing import Any

import torch
from torch import Tensor

from .._spec import checks
from .._spec.geometry import Geometry, PaddedGeometry
from . import fakes, internals
from .internals import PLAIN_TYPES

_ops = torch.ops._torch_pad_ext
fused_conv = _ops.fused_conv.default
_boxed_conv = internals.boxed(fused_conv)
# It has no derivative, and torch's stand-in for one would cost each call some microseconds.
_registry = torch.library.Library("_torch_pad_ext", "IMPL")
_registry.impl(fused_conv, torch.library.fallthrough_kernel, "Autograd")

AnyGeometry = Geometry | PaddedGeometry


@torch.library.register_fake(fused_conv)
def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """The other arguments start `packed, affine, residual, transposed` and the two slopes."""
    return fakes.forward(arguments[3], input, weight, bias, *arguments[6:])


def pack(weight: Tensor, geometry: AnyGeometry) -> Tensor | None:
    """The weight in the CPU kernels' form, for inputs of any size, if it has one."""
    if type(weight) is not torch.nn.Parameter or not weight.is_cpu or weight.numel() == 0:
        return None
    if weight.dtype not in checks.KERNEL_DTYPES:
        return None
    stride, before, _, dilation, groups, modes = geometry[:6]
    layer = isinstance(geometry, Geometry), stride, before, dilation, groups, modes
    packed: Tensor = _ops.pack(weight.detach(), *layer)
    return packed if packed.numel() > 0 else None


def takes(input: Any, weight: Any, bias: Any) -> bool:
    """Whether `convolve` can make a call. It has no derivative, vmap rule or autocast kernel."""
    return (
        type(input) in PLAIN_TYPES
        and input.is_cpu
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and input.dtype in checks.KERNEL_DTYPES
        and not (input.is_mkldnn or internals.is_recording() or internals.any_autocast_enabled())
        and not internals.is_differentiating((input, weight, bias))
    )


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    packed: Tensor | None,
    arguments: tuple[bool, Any],
    affine: Tensor | None,
    slope: float,
) -> Tensor:
    """For a call that `takes` allows, with the result of `arguments_for`."""
    transposed, rest = arguments
    call = fused_conv if internals.is_intercepting() else _boxed_conv
    return call(input, weight, bias, packed, affine, None, transposed, 1.0, slope, *rest)


def scale_and_shift(mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """A batch norm as an `affine`, in the dtype of `variance`. It takes FX proxies too."""
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    return torch.stack([scale, shift])
