"""Gives the traced and scripted modules of a frozen copy graphs whose convolutions are ours.

Each convolution becomes a `frozen_conv`, which takes in the pad before it and the norm and the
activation after it. A neighbour is taken only if nothing else uses the tensor between, and nothing
that could write to a tensor runs between, so the call may stand where the last of them stood.
"""

import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Node, Tensor, Value, nn

from .._modules import frozen_conv  # noqa: F401 (defines the operator)
from .._ops import lookup, torch_private, watching
from .._spec.neighbours import ACTIVATIONS
from .copying import Model

Graph = Any  # Torch's stubs lack most of its methods.

_OPERATOR = "torch_pad_ext::frozen_conv"
# The arguments of `frozen_conv` after the weight, with the values that make each part do nothing.
_IDLE: dict[str, Any] = {
    **{"bias": None, "stride": [], "padding": [], "dilation": [], "transposed": False},
    **{"output_padding": [], "groups": 1, "padding_name": "", "widths": [], "mode": ""},
    **{"scale": None, "shift": None, "mean": None, "variance": None, "eps": 0.0},
    **{"activation": "", "numbers": []},
}
_PLAIN = "input", "weight", "bias", "stride", "padding", "dilation"
# The names in `frozen_conv` of each stock operator's first arguments.
_CONVOLUTIONS = {
    **dict.fromkeys(
        ["aten::convolution", "aten::_convolution"],
        (*_PLAIN, "transposed", "output_padding", "groups"),
    ),
    **dict.fromkeys(
        ["aten::_convolution_mode", *(f"aten::conv{rank}d" for rank in (1, 2, 3))],
        (*_PLAIN, "groups"),
    ),
    **dict.fromkeys(
        [f"aten::conv_transpose{rank}d" for rank in (1, 2, 3)],
        (*_PLAIN[:5], "output_padding", "groups", "dilation"),
    ),
}
_HARMLESS = "prim::Constant", "prim::GetAttr", "prim::ListConstruct"
_DROPOUTS = "aten::dropout", "aten::dropout_", "aten::feature_dropout", "aten::feature_dropout_"
# The last arguments of these operators, at the only values for which they are fused.
_USUAL: dict[str, list[Any]] = {"gelu": ["none"], "elu": [1, 1]}
_VARIES = object()


def with_our_convolutions(model: Model) -> Model:
    """`model`, with its scripted parts replaced, or the replacement if it is scripted itself."""
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(module: Any) -> Any:
        if module not in replaced:
            is_script = isinstance(module, torch.jit.ScriptModule)
            replaced[module] = _rewritten(module) if is_script else module
            for name, child in {} if is_script else torch_private.children_of(module).items():
                if child is not None and visit(child) is not child:
                    module.add_module(name, replaced[child])
        return replaced[module]

    return visit(model)


def _rewritten(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    inline = lookup.find("torch._C:_jit_pass_inline")
    if not (inline and lookup.has(module, "_c") and lookup.has(module._c, "_method_names")):
        lookup.warn_once("freeze leaves traced and scripted modules as they are")
        return module
    try:
        # A deep copy shares its graphs with the original.
        copied = _reloaded(module)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"freeze leaves {module.original_name} as it is: {reason}", stacklevel=2)
        return module
    for _, graph in _graphs(copied):
        inline(graph)
    for _, graph in _graphs(copied):
        neighbours = _neighbours(graph)
        for kind, names in _CONVOLUTIONS.items():
            for node in graph.findAllNodes(kind):
                _replace(graph, node, names, neighbours)
    # Inlining has made each method that another calls remember its old graph.
    copied = _reloaded(copied)
    weights = (
        _held(node.inputsAt(1), owner, graph)
        for owner, graph in _graphs(copied)
        for node in graph.findAllNodes(_OPERATOR)
    )
    for weight in {each for each in weights if isinstance(each, Tensor)}:
        # Loaded memory cannot be watched, and a part of a larger tensor must stay a part of it.
        if weight.is_cpu and weight.nbytes == weight.untyped_storage().nbytes():
            weight.data = weight.detach().clone()
            watching.watch_own(weight)
    return copied


def _reloaded(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.")  # That they are deprecated.
        torch.jit.save(module, file)
        file.seek(0)
        return torch.jit.load(file)


def _graphs(root: torch.jit.ScriptModule) -> Iterator[tuple[nn.Module, Graph]]:
    module: Any
    for module in root.modules():
        for name in module._c._method_names():
            # The class has methods of its own, such as `__len__`, that would hide the scripted one.
            yield module, module._c.__getattr__(name).graph


def _held(value: Value, owner: nn.Module, graph: Graph) -> Any:
    """The attribute or constant that `value` is, or None."""
    node = value.node()
    if value.unique() == next(graph.inputs()).unique():
        return owner
    if node.kind() == "prim::GetAttr":
        return getattr(_held(node.input(), owner, graph), node.s("name"), None)
    return value.toIValue() if node.kind() == "prim::Constant" else None


def _constant(value: Value) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else _VARIES


def _neighbours(block: Any) -> set[tuple[int, int]]:
    """The results of each two nodes between which nothing runs, by their numbers."""
    nodes = [node for node in block.nodes() if node.kind() not in _HARMLESS]
    pairs = {
        (first.output().unique(), second.output().unique())
        for first, second in itertools.pairwise(nodes)
        if first.outputsSize() == second.outputsSize() == 1
    }
    return pairs.union(*(_neighbours(inner) for node in nodes for inner in node.blocks()))


def _next_step(node: Node, neighbours: set[tuple[int, int]]) -> Node | None:
    """The one user of its result, if that takes it as its input, and is the next to run."""
    uses = node.output().uses()
    if len(uses) != 1 or uses[0].offset != 0 or (user := uses[0].user).outputsSize() != 1:
        return None
    return user if (node.output().unique(), user.output().unique()) in neighbours else None


def _replace(graph: Graph, node: Node, names: tuple[str, ...], neighbours: Any) -> None:
    given: dict[str, Any] = dict(zip(names, node.inputs(), strict=False))
    if given["padding"].type().kind() == "StringType":
        given["padding_name"] = given.pop("padding")
    if "transpose" in node.kind():
        given["transposed"] = True
    taken = [node]
    if (pad := given["input"].node()).kind() == "aten::pad" and _next_step(pad, neighbours):
        input, widths, mode, value = pad.inputs()
        if _constant(value) in (None, 0) and "transpose" not in node.kind():
            given |= {"input": input, "widths": widths, "mode": mode}
            taken.insert(0, pad)
    while "activation" not in given and (step := _next_step(taken[-1], neighbours)):
        parts = _parts(step)
        if parts is None or parts.keys() & given.keys():
            break
        given |= parts
        taken.append(step)

    graph.setInsertPoint(taken[-1])
    arguments = {"input": None, "weight": None} | _IDLE | given
    values = [_value(graph, name, each) for name, each in arguments.items()]
    result = graph.insertNode(graph.create(_OPERATOR, values, 1)).output()
    result.setType(torch.TensorType.get())
    graph.setInsertPoint(graph.return_node())
    taken[-1].output().replaceAllUsesWith(result)
    for each in reversed(taken):
        each.destroy()


def _parts(step: Node) -> dict[str, Any] | None:
    """The arguments with which `frozen_conv` does the work of `step`, if there are any."""
    kind, (_, *rest) = step.kind(), step.inputs()
    if kind in _DROPOUTS:
        return {} if _constant(rest[1]) is False else None
    if kind == "aten::batch_norm":
        scale, shift, mean, variance, training, _, eps, _ = rest
        has_statistics = all(each.type().kind() == "TensorType" for each in (mean, variance))
        parts = {"scale": scale, "shift": shift, "mean": mean, "variance": variance, "eps": eps}
        return parts if has_statistics and _constant(training) is False else None
    name, numbers = kind.removeprefix("aten::").removesuffix("_"), [*map(_constant, rest)]
    if usual := _USUAL.get(name):
        if numbers[-len(usual) :] != usual:
            return None
        numbers = numbers[: -len(usual)]
    if name not in ACTIVATIONS or not all(type(each) in (int, float) for each in numbers):
        return None
    try:
        is_fused = ACTIVATIONS[name](*numbers) is not None
    except TypeError:
        return None
    return {"activation": name, "numbers": [*map(float, numbers)]} if is_fused else None


def _value(graph: Graph, name: str, argument: Any) -> Value:
    if isinstance(argument, Value):
        return argument
    if not isinstance(argument, list):
        return graph.insertConstant(argument)
    items = [graph.insertConstant(each) for each in argument]
    value = graph.insertNode(graph.create("prim::ListConstruct", items, 1)).output()
    return value.setType(
        torch.ListType.ofFloats() if name == "numbers" else torch.ListType.ofInts()
    )
