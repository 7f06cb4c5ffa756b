"""Batching rules: each turns a mapped call into one call of the same operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._spec import checks
from .. import library
from ..torch_private import Operator

Dims = tuple[int | None, ...]


def _pad(op: Operator, info: Any, dims: Dims, input: Tensor, *arguments: Any) -> Any:
    checks.pad_lists(input.dim() - 1, *arguments[:2])
    return op(_mapped_first(input, dims[0], info.batch_size), *arguments), 0


def _mapped_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _folded(tensor: Tensor, dim: int | None, count: int, axis: int) -> Tensor:
    """Merges the mapped axis into `axis`, as its outer part."""
    return _mapped_first(tensor, dim, count).movedim(0, axis).flatten(axis, axis + 1)


def _unfolded(tensor: Tensor, count: int, axis: int) -> Tensor:
    return tensor.unflatten(axis, (count, tensor.shape[axis] // count))


def _convolution(
    op: Operator, info: Any, dims: Dims, input: Tensor, weight: Tensor, *arguments: Any
) -> Any:
    count = info.batch_size
    if all(dim is None for dim in dims[1:3] if not isinstance(dim, list)):
        samples = _mapped_first(input, dims[0], count)
        output = op(samples.flatten(0, 1), weight, *arguments)
        return output.unflatten(0, samples.shape[:2]), 0
    # Each mapped weight or bias becomes groups of its own.
    *middle, groups, modes = arguments
    if isinstance(middle[0], Tensor):
        middle[0] = _folded(middle[0], dims[2], count, 0)
    input, weight = _folded(input, dims[0], count, 1), _folded(weight, dims[1], count, 0)
    return _unfolded(op(input, weight, *middle, groups * count, modes), count, 1), 1


def _conv_weight(
    op: Operator, info: Any, dims: Dims, input: Tensor, grad: Tensor, *arguments: Any
) -> Any:
    count = info.batch_size
    *middle, groups, modes = arguments
    input, grad = _folded(input, dims[0], count, 1), _folded(grad, dims[1], count, 1)
    outputs = op(input, grad, *middle, groups * count, modes)
    return tuple(_unfolded(output, count, 0) for output in outputs), (0, 0)


for _op in (library.pad, library.pad_adjoint):
    torch.library.register_vmap(_op, partial(_pad, _op), lib=library.registry)
for _family in library.FAMILIES:
    for _op, _rule in (
        (_family.forward, _convolution),
        (_family.input, _convolution),
        (_family.weight, _conv_weight),
    ):
        torch.library.register_vmap(_op, partial(_rule, _op), lib=library.registry)
