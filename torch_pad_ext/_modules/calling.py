"""What `freeze` adds to a model's own module that calls `F.pad` or a convolution itself.

Its `forward` runs unchanged, under a mode that answers those calls with ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._functional.pad import pad
from .._ops import packed, torch_private
from .sized import is_size

PAD_MODES = "reflect", "replicate"
# On fewer elements, showing each function to the mode would cost more than our kernels save.
_FEWEST_ELEMENTS = 2**14
# The last arguments of the operator in frozen_conv.py, for no pad, norm or activation.
_ALONE = "", (), "", None, None, None, None, 0.0, "", ()

# Each of these returns None to leave a call to stock, which also says what is wrong with it.


def _takes(input: Any, weight: Any, bias: Any = None) -> bool:
    are_real = all(map(torch_private.is_real, (input, weight, bias)))
    return are_real and packed.takes(input, weight, bias)


def _pad(input: Any, widths: Any, mode: Any, value: Any) -> Tensor | None:
    if mode not in PAD_MODES or value or not _takes(input, input):
        return None
    widths = [int(each) if is_size(each) else each for each in widths]
    if {*map(type, widths)} != {int} or len(widths) != 2 * input.dim() - 4 or input.dim() > 5:
        return None
    are_usual = all(0 <= width < input.shape[-1 - i // 2] for i, width in enumerate(widths))
    return pad(input, widths, mode) if are_usual and input.numel() else None


def _convolve(
    rank: int, transposed: bool, input: Any, weight: Any, bias: Any, groups: Any, *given: Any
) -> Tensor | None:
    lists = [each if isinstance(each, list | tuple) else [each] * rank for each in given]
    kinds = {type(number) for each in (*lists, [groups]) for number in each}
    if kinds != {int} or {*map(len, lists)} != {rank} or not _takes(input, weight, bias):
        return None
    if weight.dim() != rank + 2:
        return None
    stride, padding, dilation, output_padding = lists
    geometry = stride, padding, dilation, transposed, output_padding, groups
    return torch.ops.torch_pad_ext.frozen_conv.default(input, weight, bias, *geometry, *_ALONE)


def _plain(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor | None:
    return _convolve(rank, False, input, weight, bias, groups, stride, padding, dilation, 0)


def _transposed(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor | None:
    lists = stride, padding, dilation, output_padding
    return _convolve(rank, True, input, weight, bias, groups, *lists)


CONVOLUTIONS = {
    getattr(torch, f"conv{kind}{rank}d"): partial(ours, rank)
    for kind, ours in (("", _plain), ("_transpose", _transposed))
    for rank in (1, 2, 3)
}
_OURS: dict[Any, Callable[..., Tensor | None]] = {**CONVOLUTIONS, F.pad: _pad}
# Torch's own functions also take NumPy's names for their input, which ours lack.
_KEYWORDS = {"input", "weight", "bias", "stride", "padding", "output_padding", "dilation", "groups"}
_KEYWORDS |= {"mode", "value"}


class _OurFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, output = kwargs or {}, None
        if not torch.compiler.is_compiling() and func in _OURS and kwargs.keys() <= _KEYWORDS:
            output = _OURS[func](*args, **kwargs)
        return func(*args, **kwargs) if output is None else output


def _gains(input: Any) -> bool:
    is_usual = type(input) is Tensor and input.is_cpu and input.layout == torch.strided
    if not is_usual or input.requires_grad or input.numel() < _FEWEST_ELEMENTS:
        return False
    return input.dim() < 5 or input.is_contiguous()  # Under a mode, 3-D layers lose their layout.


class Calling(nn.Module):
    """Pickles name this class, so it stays for good."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_transforming() or not (args and _gains(args[0])):
            return super().__call__(*args, **kwargs)
        with _OurFunctions():
            return super().__call__(*args, **kwargs)
