"""The convolutions run in autocast's dtype, as stock's do. Pads are left alone."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .. import library
from ..torch_private import Operator, hide_from_dynamo, without_autocast


def lowered(device_type: str, arguments: tuple[Any, ...]) -> list[Any]:
    """`arguments`, with the tensors among them cast as autocast would."""
    dtype = torch.get_autocast_dtype(device_type)
    return [value.to(dtype) if is_lowered(value) else value for value in arguments]


def is_lowered(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


@hide_from_dynamo
def _kernel(op: Operator, device_type: str, *arguments: Any) -> Any:
    with without_autocast():
        return op(*lowered(device_type, arguments))


for _family, _device in product(library.FAMILIES, ("CPU", "CUDA", "MPS", "XPU")):
    for _op in (_family.forward, _family.input, _family.weight):
        library.registry.impl(_op, partial(_kernel, _op, _device.lower()), f"Autocast{_device}")
