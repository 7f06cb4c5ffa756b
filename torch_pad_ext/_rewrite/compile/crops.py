"""Keeps the cropping pads that no rewrite sees, such as a backward pass's, away from Inductor.

Inductor's CPU code splits a loop whose index is divided by a constant, and drops the remainder of
its range. A crop that is fused with what precedes it makes such a range, and so does a slice. Our
operator is fused with nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._functional.arguments import as_fill
from ..._ops import library
from ..._spec.geometry import CONSTANT
from ..._spec.symbolic import always

aten = torch.ops.aten


def may_crop(widths: Sequence[Any]) -> bool:
    return not all(always(width >= 0) for width in widths)


def _constant_pad(input: Tensor, widths: Sequence[Any], value: Any = 0) -> Any:
    if not input.is_cpu or not may_crop(widths):
        return NotImplemented
    output = library.pad(input, widths, [CONSTANT] * (len(widths) // 2), *as_fill(value))
    if all(isinstance(width, int) and width <= 0 for width in widths):
        # A pad that only crops keeps any order of the axes in memory, and views rely on that.
        kept = input[tuple(slice(size) for size in output.shape)]
        return aten.copy.default(torch.empty_like(kept), output)
    return output


DECOMPOSITIONS = {aten.constant_pad_nd.default: _constant_pad}
