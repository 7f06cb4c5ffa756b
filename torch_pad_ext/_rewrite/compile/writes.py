"""Tells from its spelling what one node of a Dynamo graph may write in place.

Torch's own functions and methods follow a naming rule, and an operator has a schema. Any other
call is opaque: it may write all that it is given, and return any of it.
"""

import inspect
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..._ops.torch_private import NATIVE_MODULES, Operator, OperatorPacket, schema
from .calls import example

_MODULES = {
    "torch",
    "torch.functional",
    "torch.nn.functional",
    *NATIVE_MODULES,
    "_operator",
    "math",
    "builtins",
}
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNMENTS = {"setitem", "setattr", *[f"i{each}" for each in _ARITHMETIC.split()]}
# Their names and schemas hide that they update running statistics, or renormalise a weight.
_UPDATE_THEIR_STATE = "batch_norm", "instance_norm", "embedding", "fake_quant"
# These two say by an argument, which has this default, whether they do.
_NORMS: dict[Any, tuple[str, bool]] = {
    torch.nn.functional.batch_norm: ("training", False),
    torch.nn.functional.instance_norm: ("use_input_stats", True),
}


def name(node: Node) -> str:
    """The same for every spelling of a call: "add" for `+`, `x.__add__` and `aten.add.Tensor`."""
    if node.target is getattr:
        return str(node.args[1])
    text = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    if text in ("and_", "or_", "not_"):
        return text[:-1]
    return text[2:-2] if text.startswith("__") and text.endswith("__") else text


def is_opaque(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_module"
    if isinstance(node.target, Operator | OperatorPacket):
        return False
    is_method = getattr(torch.Tensor, getattr(node.target, "__name__", ""), None) is node.target
    return not is_method and getattr(node.target, "__module__", None) not in _MODULES


def _nodes(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def _keywords(node: Node) -> dict[str, Any]:
    """A Python function may get `inplace` by position."""
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    return dict(zip(inspect.signature(node.target).parameters, node.args, strict=False)) | dict(
        node.kwargs
    )


def _overloads(target: Any) -> list[Operator]:
    if isinstance(target, OperatorPacket):
        return [getattr(target, each) for each in target.overloads()]
    return [target] if isinstance(target, Operator) else []


def written(node: Node) -> list[Node]:
    """The operands whose elements `node` may change."""
    if not node.op.startswith("call"):
        return []
    if is_opaque(node):
        return node.all_input_nodes
    called, keywords = name(node), _keywords(node)
    first = node.args[:1] or [node.kwargs.get(each) for each in ("input", "self", "tensor")]
    found = [keywords.get("out")]
    if called.endswith("_") or called in _ASSIGNMENTS or keywords.get("inplace"):
        found.append(first)
    if node.target in _NORMS:
        flag, default = _NORMS[node.target]
        if keywords.get(flag, default):
            found += [keywords.get("running_mean"), keywords.get("running_var")]
    elif any(each in called for each in _UPDATE_THEIR_STATE):
        found.append([each for each in node.all_input_nodes if each not in _nodes(first)])
    for overload in _overloads(node.target):
        for place, argument in enumerate(schema(overload).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                by_place = () if argument.kwarg_only else node.args[place : place + 1]
                found += [by_place, keywords.get(argument.name)]
    return _nodes(found)


def changes_metadata(node: Node) -> bool:
    """Whether `node` may give a tensor that it writes other sizes, strides or `requires_grad`."""
    if name(node) in ("requires_grad_", "setattr") or "out" in node.kwargs:
        return True
    return any(torch.Tag.inplace_view in each.tags for each in _aten_overloads(node))


def may_return_operand(node: Node) -> bool:
    """Whether `node`, if it was traced as a copy, could be an alias for other strides."""
    if is_opaque(node):
        return True
    if example(node) is None or name(node) == "clone" or name(node).endswith("_like"):
        return False
    if name(node) in ("getitem", "to", "type", "cpu", "cuda", "float", "double", "half"):
        return "memory_format" in node.kwargs
    returns = [each for overload in _aten_overloads(node) for each in schema(overload).returns]
    aliases = any(each.alias_info and not each.alias_info.is_write for each in returns)
    return aliases or "memory_format" in node.kwargs


def _aten_overloads(node: Node) -> list[Operator]:
    return _overloads(getattr(torch.ops.aten, name(node), None))
