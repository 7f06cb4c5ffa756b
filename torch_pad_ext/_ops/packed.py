"""The private operators that pack a weight ahead of time, and that use and explain the result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._spec import checks
from .._spec.geometry import Geometry, PaddedGeometry
from . import fakes, route
from .internals import any_autocast_enabled, is_differentiating

_ops = torch.ops._torch_pad_ext
fused_conv = _ops.fused_conv.default

ALGORITHMS = tuple(bytes(_ops.algorithm_names()).decode().split())
# In the order of csrc/cpu/runtime/instruction_set.h.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


class Explanation(NamedTuple):
    algorithm: str
    instruction_set: str
    scratch_bytes: int | None


@torch.library.register_fake(fused_conv)
def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """The other arguments start `packed, affine, residual, transposed` and the two slopes."""
    return fakes.forward(arguments[3], input, weight, bias, *arguments[6:])


def pack(weight: Tensor, geometry: Geometry) -> Tensor | None:
    """The weight in the CPU kernels' form, for inputs of any size, if it has one."""
    if type(weight) is not torch.nn.Parameter or not weight.is_cpu or weight.numel() == 0:
        return None
    if weight.dtype not in checks.KERNEL_DTYPES:
        return None
    stride, before, _, dilation, groups, modes = geometry
    packed: Tensor = _ops.pack(weight.detach(), True, stride, before, dilation, groups, modes)
    return packed if packed.numel() > 0 else None


def takes_packed(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> bool:
    """The packed operator has no derivative, no batching rule and no autocast kernel."""
    return (
        route.runs_our_kernels(input, weight, bias, geometry)
        and input.is_cpu
        and not any_autocast_enabled()
        and not is_differentiating((input, weight, bias))
    )


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    packed: Tensor | None,
    geometry: Geometry,
    affine: Tensor | None = None,
) -> Tensor:
    arguments = route.operator_arguments(input, weight, geometry)
    return fused_conv(input, weight, bias, packed, affine, None, True, 1.0, 1.0, *arguments)


def explain(
    input: Tensor, weight: Tensor, packed: Tensor | None, geometry: Geometry | PaddedGeometry
) -> Explanation:
    if isinstance(geometry, PaddedGeometry):
        transposed, arguments = False, route.padded_arguments(input, weight, geometry)
    else:
        transposed, arguments = True, route.operator_arguments(input, weight, geometry)
    algorithm, code, scratch, _ = _ops.explain(
        input.detach(), weight.detach(), packed, transposed, *arguments
    )
    return Explanation(ALGORITHMS[algorithm], INSTRUCTION_SETS[code], scratch)


def instruction_set() -> str:
    """The one that the CPU kernels use."""
    one = torch.ones(1, 1, 1, dtype=torch.float32, device="cpu")
    return explain(one, one, None, Geometry([1], [0], [0], [1], 1, [0])).instruction_set
