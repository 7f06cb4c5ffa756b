"""Gives an AOTInductor package the rewrites that the backend gives a compiled graph."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from .._ops import torch_private


def aoti_configs() -> dict[str, Any]:
    """The `inductor_configs` with which `aoti_compile_and_package` uses our operators.

    A program must load this library before it loads such a package.
    """
    return {"pre_grad_custom_pass": _rewrite} if torch_private.COMPLETE else {}


def _rewrite(graph: Graph) -> None:
    from .compile.backend import rewrite  # It imports much of torch's compiler.

    module: Any = graph.owning_module
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    for node in (node for each in graphs for node in each.nodes if "val" in node.meta):
        value = node.meta["val"]
        # A package takes no gradients, whatever the model's parameters needed as it was exported.
        needs_gradient = isinstance(value, Tensor) and value.requires_grad
        node.meta["example_value"] = value.detach() if needs_gradient else value
    with torch_private.not_exporting():
        rewrite(module)
