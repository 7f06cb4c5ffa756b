"""The operator that stands for a convolution and its neighbours in a frozen TorchScript graph.

A graph cannot ask whether autograd, autocast or a transform is at work, so this kernel does. It
makes a frozen layer's call where it may, and otherwise the stock calls that the graph used to hold.
Saved modules name the operator, so its schema stays for good.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import packed, torch_private
from .._spec.neighbours import ACTIVATIONS, Epilogue, Norm, norm_fits
from .frozen import LAYERS, frozen_class
from .layout import like_new_result

_LAYERS = {kind.__name__: kind for kind in LAYERS}

_library = torch.library.Library("torch_pad_ext", "FRAGMENT")
_library.define(
    "frozen_conv(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, bool transposed, int[] output_padding, int groups, str padding_name, "
    "int[] widths, str mode, Tensor? scale, Tensor? shift, Tensor? mean, Tensor? variance, "
    "float eps, str activation, float[] numbers) -> Tensor"
)


@functools.lru_cache(maxsize=1024)
def _layer(kernel: Any, transposed: bool, attributes: Any, widths: Any, mode: str) -> Any:
    """A frozen layer with no weight of its own, or None if none makes this call."""
    stride, padding, dilation, output_padding, groups, name = attributes
    rank = len(kernel)
    keywords = {"stride": stride, "padding": name or padding, "dilation": dilation}
    if transposed:
        keywords["output_padding"] = output_padding
    if widths:
        if transposed or name or any(padding) or len(widths) != 2 * rank or min(widths) < 0:
            return None
        keywords["padding"] = [*zip(widths[::2], widths[1::2], strict=True)][::-1]
        keywords["padding_mode"] = mode.replace("constant", "zeros")
    try:
        kind = frozen_class(_LAYERS[f"Conv{'Transpose' * transposed}{rank}d"])
        with torch_private.without_modes():
            return kind(groups, groups, kernel, groups=groups, device="meta", **keywords)
    except (KeyError, RuntimeError, ValueError):
        return None  # Stock then says what is wrong.


def _fused(input: Tensor, weight: Tensor, bias: Any, *arguments: Any) -> Tensor | None:
    stride, padding, dilation, transposed, output_padding, groups, name, widths, mode = arguments[
        :9
    ]
    norm, (activation, numbers) = Norm(*arguments[9:14]), arguments[14:]
    attributes = (*stride,), (*padding,), (*dilation,), (*output_padding,), groups, name
    layer = _layer(weight.shape[2:], transposed, attributes, (*widths,), mode)
    if layer is None and widths:  # The pad needs a pass of its own.
        input = F.pad(input, widths, mode)
        layer = _layer(weight.shape[2:], transposed, attributes, (), "")
    if layer is None or (call := layer._call_for(input, weight)) is None:
        return None
    epilogue: Any = Epilogue()
    if norm.mean is not None:
        tensors = [each for each in norm[:4] if each is not None]
        channels = weight.shape[1] * groups if transposed else weight.shape[0]
        is_plain = all(
            map(torch_private.is_real, tensors)
        ) and not torch_private.is_differentiating(norm[:4])
        if not (is_plain and norm.eps > 0 and norm_fits(tensors, channels, input)):
            return None
        epilogue = epilogue.then(norm)
    if activation:
        if (part := ACTIVATIONS[activation](*numbers)) is None:
            return None
        epilogue = epilogue.then(part)
    output = layer._fused(input, weight, bias, call, epilogue)
    keeps_strides = norm.mean is None and activation in ("", "hardtanh", "relu6")
    return output if keeps_strides else like_new_result(output)


def _in_stock(input: Tensor, weight: Tensor, bias: Any, *arguments: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups, name, widths, mode = arguments[
        :9
    ]
    scale, shift, mean, variance, eps, activation, numbers = arguments[9:]
    if widths:
        input = F.pad(input, widths, mode)
    if transposed:
        rest = stride, padding, output_padding, groups, dilation
    else:
        rest = stride, name or padding, dilation, groups  # type: ignore[assignment]
    convolve = getattr(torch, f"conv{'_transpose' * transposed}{weight.dim() - 2}d")
    output = convolve(input, weight, bias, *rest)
    if mean is not None:
        uses_cudnn = torch.backends.cudnn.enabled
        output = torch.batch_norm(output, scale, shift, mean, variance, False, 0.0, eps, uses_cudnn)
    return getattr(torch.ops.aten, activation)(output, *numbers) if activation else output


@torch_private.hide_from_dynamo
def _kernel(input: Tensor, weight: Tensor, bias: Any, *arguments: Any) -> Tensor:
    if not torch_private.COMPLETE:
        return _in_stock(input, weight, bias, *arguments)
    # TorchScript shows no call to a subclass's `__torch_function__`.
    with torch_private.without_subclasses():
        if type(input) not in torch_private.PLAIN_TYPES and torch_private.is_shallow(input):
            input = input.as_subclass(Tensor)
        output = None
        if packed.takes(input, weight, bias):
            output = _fused(input, weight, bias, *arguments)
        return _in_stock(input, weight, bias, *arguments) if output is None else output


_library.impl("frozen_conv", _kernel, "CompositeImplicitAutograd")
