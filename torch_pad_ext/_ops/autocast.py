"""The convolutions run in autocast's dtype, as stock's do. Pads are left alone."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from . import library
from .internals import Operator, hide_from_dynamo, without_autocast


@hide_from_dynamo
def _kernel(op: Operator, device_type: str, *arguments: Any) -> Any:
    dtype = torch.get_autocast_dtype(device_type)

    def lowered(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(dtype)
        return value

    with without_autocast():
        return op(*map(lowered, arguments))


for _family, _device in product(library.FAMILIES, ("CPU", "CUDA", "MPS", "XPU")):
    for _op in (_family.forward, _family.input, _family.weight):
        library.registry.impl(_op, partial(_kernel, _op, _device.lower()), f"Autocast{_device}")
