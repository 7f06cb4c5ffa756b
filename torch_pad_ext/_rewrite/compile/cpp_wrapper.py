"""Keeps lists of one tensor from Inductor's C++ wrapper, which takes them for tensors."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..._ops.programs import run_program

_library = torch.library.Library("_torch_pad_ext", "FRAGMENT")
_library.define("run_to_one(Tensor[] tensors, int[] code, float[] numbers) -> Tensor")
_run_to_one = torch.ops._torch_pad_ext.run_to_one.default


def _only_result(*arguments: Any) -> Tensor:
    (result,) = run_program(*arguments)
    return result


_library.impl(_run_to_one, _only_result, "CPU")
torch.library.register_fake(_run_to_one, _only_result, lib=_library)


def unpack_lists(module: GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=run_program):
                # A program's result is read by one node for each of its tensors.
                user, *others = node.users
                if not others and user.target is operator.getitem:
                    node.target = _run_to_one
                    user.replace_all_uses_with(node)
                    each.graph.erase_node(user)
            each.recompile()
