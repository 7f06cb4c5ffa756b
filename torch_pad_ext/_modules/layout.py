"""Keeps a layer's result contiguous wherever its stock namesake's is, since callers `view` it.

The functions give channels-last for channels-last. Stock does so for only some operators.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops import shortcuts, torch_private
from .._ops.rules.autocast import is_lowered
from .._ops.shortcuts import Shortcut
from .._spec.geometry import Geometry, PaddedGeometry, padded_widths
from .._spec.layout import is_channels_last
from .._spec.symbolic import holds


def contiguous(output: Tensor) -> Tensor:
    """`output.contiguous()`, which adds no node to a compiled graph unless it has to copy."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if torch.compiler.is_dynamo_compiling() and output.is_contiguous():
            return output
    return output.contiguous()


def has_both_layouts(tensor: Tensor) -> bool:
    """Whether it is contiguous and has channels-last strides: one position or one channel."""
    is_dense = tensor.dim() > 3 and holds(tensor.stride(1) == 1) and tensor.is_contiguous()
    return is_dense and is_channels_last(tensor)


def like_new_result(output: Tensor) -> Tensor:
    """Gives a fused call's result the strides that a norm or an activation would have allocated.

    Where both layouts fit, they choose the contiguous one, which the next convolution follows.
    """
    if has_both_layouts(output):
        output.resize_(output.shape, memory_format=torch.contiguous_format)
    return output


def is_always_contiguous(input: Tensor, weight: Tensor) -> bool:
    """Whether our operator's result is contiguous, for an input that may lack the batch."""
    if input.dim() == weight.dim():
        return not (is_channels_last(input) or is_channels_last(weight))
    with torch_private.without_modes():
        return is_always_contiguous(input.unsqueeze(0), weight)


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
    if not torch_private.is_plain_eager((input, weight)) or torch_private.any_autocast_enabled():
        return input.is_cuda
    if output.is_contiguous():
        return True
    stride, before, after, dilation, groups, _ = geometry
    extra = [first - last for first, last in zip(before, after, strict=True)]
    format = torch_private.stock_conv_format(
        input, weight, stride, before, dilation, True, extra, groups
    )
    return format != torch.contiguous_format


def like_stock_conv(
    output: Tensor, input: Tensor, weight: Tensor, geometry: PaddedGeometry, circular: bool
) -> Tensor:
    """For a plain convolution's result that is not contiguous.

    Stock's circular pad is contiguous, as are all its CUDA pads with a mode, so only the weight can
    make their convolution channels-last. In 3-D it depends on the backend, as in `keeps_layout`.
    """
    circular = circular or (output.is_cuda and max(geometry.modes) > 0)
    if not torch.jit.is_scripting():
        if circular and not is_channels_last(weight):
            return output.contiguous()
        if output.dim() != 5 or output.is_cuda:
            return output
        if torch_private.is_plain_eager((input, weight)):
            # Stock's choice of a backend also reads these settings.
            settings = torch.backends.mkldnn.enabled, torch.get_num_threads()
            shortcut = shortcuts.find(_shortcut_of_conv3d, (settings, *geometry), input, weight)
            if shortcut is not None:
                return shortcut(output)
    keeps = (output.dim() != 5 or output.is_cuda) and not (circular and weight.is_contiguous())
    return output if keeps else output.contiguous()


def _shortcut_of_conv3d(
    input: Tensor, weight: Tensor, _bias: None, _settings: Any, *fields: Any
) -> Shortcut:
    """Asks about the tensors that stock would convolve, after its pad and autocast."""
    geometry = PaddedGeometry(*fields)
    stride, _, _, dilation, groups, modes, _ = geometry
    shape = list(input.shape)
    before, after = padded_widths(shape, list(weight.shape), geometry)
    if any(modes) or before != after:
        shape[2:] = [size + before[a] + after[a] for a, size in enumerate(shape[2:])]
        before = [0, 0, 0]
    device = input.device
    is_cast = not input.is_meta and torch.is_autocast_enabled(device.type) and is_lowered(input)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else input.dtype
    with torch_private.without_modes():
        filters = torch.empty(weight.shape, dtype=dtype, device=device)
        padded = torch.empty(
            shape, dtype=dtype, device=device, memory_format=torch.channels_last_3d
        )
        format = torch_private.stock_conv_format(
            padded, filters, stride, before, dilation, False, [0, 0, 0], groups
        )
    return lambda output: output.contiguous(memory_format=format)
