"""`enable` and `disable`, which send stock's own pads and convolutions to our kernels.

The kernels are in csrc/bindings/enable.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import cuda, enabling, torch_private
from .._ops.select import Choice
from .._ops.settings import ENABLED, STOCK, Switch, tune
from .._spec.geometry import REFLECT, REPLICATE

_private = torch.ops._torch_pad_ext
_PADS = {
    f"{name}_pad{rank}d{backward}": (rank, mode)
    for name, mode in (("reflection", REFLECT), ("replication", REPLICATE))
    for rank in (1, 2, 3)
    for backward in ("", "_backward")
}


class enable(Switch):
    """Speeds up stock's pads and convolutions, as a call or a `with` block.

    It covers every model and thread in the process, forward and backward. Strides, dtypes and
    errors stay stock's, and so does every call on which stock is faster. On CUDA it acts only
    together with `tune`.
    """

    def __init__(self) -> None:
        super().__init__(ENABLED, enabling.register_kernels())


class disable(Switch):
    """Gives every call back to stock's kernels, as a call or a `with` block."""

    def __init__(self) -> None:
        super().__init__(ENABLED, False)


def is_enabled() -> bool:
    """Whether stock's calls reach our kernels now."""
    return ENABLED.value


def follow_environment() -> None:
    value = os.environ.get("TORCH_PAD_EXT", "")
    if value not in ("", "0", "1", "tune"):
        raise ValueError(f"TORCH_PAD_EXT must be 0, 1 or tune, got {value!r}")
    if value in ("1", "tune"):
        enable()
    if value == "tune":
        tune()


def choices(op: Any, args: Sequence[Any]) -> list[Choice]:
    """What would make `op(*args)` under `enable`, where `op` is an overload of `torch.ops.aten`.

    For `convolution_backward` it is one choice for the input's gradient and one for the weight's,
    where they are wanted.
    """
    name = torch_private.schema(op).name.removeprefix("aten::")
    if name not in ("convolution", "convolution_backward", *_PADS):
        return [Choice(STOCK, reason=f"{name} cannot be replaced")]
    if not all(_has_kernels(each) for each in args if isinstance(each, Tensor)):
        return [Choice(STOCK, reason="it is not a dense CPU tensor")]
    if name == "convolution":
        answers = [_private.explain_stock_convolution(None, *args, False)]
    elif name == "convolution_backward":
        grad, input, weight, _, *geometry, mask = args
        answers = [
            _private.explain_stock_convolution(grad, input, weight, None, *geometry, of_weight)
            for of_weight in (False, True)
            if mask[of_weight]
        ]
    else:
        tensors = args[:2] if name.endswith("_backward") else (None, args[0])
        answers = [_private.explain_stock_pad(*tensors, args[-1], *_PADS[name])]
    return [*map(Choice.read, answers)] or [Choice(STOCK, reason="only the bias needs a gradient")]


def verdict(op: Any, args: Sequence[Any]) -> str:
    """Its `choices` as text, joined by " / " where they differ."""
    return " / ".join(dict.fromkeys(map(str, choices(op, args))))


def _has_kernels(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and (tensor.is_cpu or cuda.has_kernels(tensor))
