"""Reads the calls that may stand between the convolutions of a run, in any spelling."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..._ops.programs import Op
from ..._spec.neighbours import ACTIVATIONS, Activation, Norm
from .calls import by_target, example, is_tensor, read


class Activate(NamedTuple):
    input: Node
    activation: Activation


class Normalize(NamedTuple):
    """A batch norm that uses its running statistics is a `MAP`."""

    input: Node
    op: Op
    norm: Norm
    groups: int = 1


class Add(NamedTuple):
    input: Node
    other: Node


class Multiply(NamedTuple):
    input: Node
    other: Node | float


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None


class Mean(NamedTuple):
    input: Node
    axes: list[int]


class Join(NamedTuple):
    """Along axis 1."""

    input: Node
    other: Node


class Same(NamedTuple):
    """It may have its input's elements, as a view or as a copy. The examples tell."""

    input: Node
    may_copy: bool = False


class Idle(NamedTuple):
    """It returns its input."""

    input: Node


Operation = Activate | Normalize | Add | Multiply | Linear | Mean | Join | Same | Idle


def _constant(argument: Any) -> Any:
    """`dynamic=True` makes a symbol of every float, so this ties the graph to its value."""
    value = example(argument)
    if isinstance(value, torch.SymFloat) and not has_free_unbacked_symbols(value):
        return float(value)
    return argument


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _activate(make: Callable[..., Any], input: Node, *arguments: Any, **keywords: Any) -> Any:
    try:
        found = make(*map(_constant, arguments), **{k: _constant(v) for k, v in keywords.items()})
    except TypeError:  # It has an argument that makes it another kind of call.
        return None
    return found and Activate(input, found)


def _normalize(input: Node, op: Op, *rows: Any, eps: Any, groups: Any = 1) -> Normalize | None:
    eps = _constant(eps)
    if not _is_number(eps) or type(groups) is not int:
        return None
    return Normalize(input, op, Norm(*rows)._replace(eps=eps), groups)


def _functional_batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Normalize | None:
    if training or running_mean is None or running_var is None:
        return None
    return _normalize(input, Op.MAP, weight, bias, running_mean, running_var, eps=eps)


def _functional_instance_norm(
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Normalize | None:
    if not use_input_stats:
        return _functional_batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        return None
    return _group_norm(input, int(example(input).shape[1]), weight, bias, eps)


def _native_norm(
    functional: Callable[..., Any],
    input: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: Any,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool,
) -> Any:
    return functional(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _group_norm(
    input: Node,
    num_groups: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> Normalize | None:
    return _normalize(input, Op.GROUP_NORM, weight, bias, eps=eps, groups=num_groups)


def _layer_norm(
    input: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Normalize | None:
    is_last_axis = isinstance(normalized_shape, tuple | list) and len(normalized_shape) == 1
    return _normalize(input, Op.LAYER_NORM, weight, bias, eps=eps) if is_last_axis else None


def _add(input: Any, other: Any, *, alpha: Any = 1) -> Add | None:
    return Add(input, other) if is_tensor(input) and is_tensor(other) and alpha == 1 else None


def _is_factor(value: Any) -> bool:
    """Whether it and its reciprocal are ordinary numbers in every dtype's sums."""
    return _is_number(value) and 1e-30 < abs(value) < 1e30


def _multiply(input: Any, other: Any) -> Multiply | None:
    if not is_tensor(input):
        input, other = other, input
    other = _constant(other)
    return Multiply(input, other) if is_tensor(other) or _is_factor(other) else None


def _divide(input: Any, other: Any) -> Multiply | None:
    other = _constant(other)
    return Multiply(input, 1 / other) if _is_factor(other) else None


def _linear(input: Node, weight: Node, bias: Node | None = None) -> Linear:
    return Linear(input, weight, bias)


def _mean(input: Node, dim: Any, keepdim: Any = False, *, dtype: Any = None) -> Mean | None:
    axes = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not axes or any(type(axis) is not int for axis in axes):
        return None
    return Mean(input, [axis % example(input).dim() for axis in axes])


def _adaptive_pool(rank: int, input: Node, output_size: Any) -> Mean | None:
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size]
    return _mean(input, [*range(-rank, 0)]) if all(size == 1 for size in sizes) else None


def _cat(tensors: Any, dim: Any = 0) -> Join | None:
    is_pair = isinstance(tensors, tuple | list) and len(tensors) == 2
    return Join(*tensors) if is_pair and dim in (1, 1 - example(tensors[0]).dim()) else None


def _same(may_copy: bool, input: Any, *_: Any, **__: Any) -> Same | None:
    return Same(input, may_copy) if is_tensor(input) else None


def _dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Idle | None:
    return Idle(input) if p == 0 or not training else None


VIEWS = ["view", "view_as", "unflatten", "permute", "transpose", "movedim", "squeeze", "unsqueeze"]
VIEWS += ["getitem", "detach", "expand", "expand_as"]
_READERS = by_target(
    {
        name + end: partial(_activate, make)
        for name, make in ACTIVATIONS.items()
        for end in ("", "_")
    }
    | {"batch_norm": partial(_native_norm, _functional_batch_norm)}
    | {"instance_norm": partial(_native_norm, _functional_instance_norm)}
    | {"group_norm": _group_norm, "layer_norm": _layer_norm, "linear": _linear, "mean": _mean}
    | {f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, rank) for rank in (1, 2, 3)}
    | dict.fromkeys(["add", "add_", "iadd", "__add__", "__iadd__", "__radd__"], _add)
    | dict.fromkeys(["mul", "mul_", "imul", "multiply"], _multiply)
    | dict.fromkeys(["div", "div_", "truediv", "itruediv", "divide"], _divide)
    | dict.fromkeys(["cat", "concat"], _cat)
    | dict.fromkeys(VIEWS, partial(_same, False))
    | dict.fromkeys(["contiguous", "clone", "reshape", "flatten", "to"], partial(_same, True))
    | dict.fromkeys(["float", "type_as"], partial(_same, True))
    | dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d"], _dropout)
) | {F.batch_norm: _functional_batch_norm, F.instance_norm: _functional_instance_norm}


def read_operation(node: Node) -> Operation | None:
    """It may tie the graph to the value of a number, so it is for the nodes beside a layer."""
    return read(node, _READERS)
