"""Keeps a layer's result contiguous wherever its stock namesake's is, since callers `view` it.

The functions give channels-last for channels-last. Stock does so for only some operators.
"""

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops import internals
from .._spec.geometry import Geometry


def contiguous(output: Tensor) -> Tensor:
    """`output.contiguous()`, which adds no node to a compiled graph unless it has to copy."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if torch.compiler.is_dynamo_compiling() and output.is_contiguous():
            return output
    return output.contiguous()


def like_stock_pad(output: Tensor) -> Tensor:
    """Stock's CUDA kernels for reflection and replication write contiguous results."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if isinstance(output, Proxy):
            return output
    return contiguous(output) if output.is_cuda else output


def keeps_layout(output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether a 3-D transposed convolution's result may stay as it is.

    Stock's is channels-last only from oneDNN and cuDNN. Torch cannot be asked which it would pick
    while a graph is recorded, or before autocast has chosen the dtype, and contiguous is safe.
    """
    if not internals.is_plain_eager((input, weight)) or internals.any_autocast_enabled():
        return input.is_cuda
    if output.is_contiguous():
        return True
    stride, before, after, dilation, groups, _ = geometry
    extra = [first - last for first, last in zip(before, after, strict=True)]
    format = internals.stock_conv_format(
        input, weight, stride, before, dilation, True, extra, groups
    )
    return format != torch.contiguous_format
