"""Shows our operators to a policy of selective checkpointing as the stock ones that they replace.

So a policy that saves `aten.convolution` saves our convolutions, in eager and in compiled code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ..._spec.geometry import CONSTANT, REFLECT, REPLICATE
from .. import library

_aten = torch.ops.aten
_MIRRORS = {REFLECT: "reflection", REPLICATE: "replication"}

# An operator, and then its arguments.
Call = tuple[Any, ...]


def _as_convolution(transposed: bool, input: Tensor, weight: Tensor, *rest: Any) -> Call:
    """Stock has no arguments for the modes or for uneven ends, so the policy does not see those."""
    bias, _, stride, offset, dilation, groups, _ = rest
    geometry = stride, offset, dilation, transposed, [0] * len(stride), groups
    return _aten.convolution.default, input, weight, bias, *geometry


def _as_pad(input: Tensor, widths: list[int], modes: list[int], *fill: Any) -> Call:
    if set(modes) == {CONSTANT}:
        return _aten.constant_pad_nd.default, input, widths, fill[0] if fill else 0.0
    if len(set(modes)) == 1 and modes[0] in _MIRRORS and len(modes) <= 3:
        return getattr(_aten, f"{_MIRRORS[modes[0]]}_pad{len(modes)}d").default, input, widths
    return library.pad, input, widths, modes, *fill


def _dispatch(as_stock: Callable[..., Call], mode: Any, *call: Any) -> Any:
    policy = mode.policy_fn
    mode.policy_fn = lambda context, _, *arguments: policy(context, *as_stock(*arguments))
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy


_AS_STOCK: dict[Any, Callable[..., Call]] = {library.pad: _as_pad}
_AS_STOCK |= {each.forward: partial(_as_convolution, each.transposed) for each in library.FAMILIES}

# One mode serves the forward pass and one its repetition. Some versions ask the policy in both.
for _mode in create_selective_checkpoint_contexts([]):
    if hasattr(_mode, "policy_fn"):
        for _op, _as_stock in _AS_STOCK.items():
            _rule = partial(_dispatch, _as_stock)
            torch.library.register_torch_dispatch(_op, type(_mode), _rule, lib=library.registry)
