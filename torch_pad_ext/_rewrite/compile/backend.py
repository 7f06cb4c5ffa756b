"""The backend behind `torch.compile(model, backend="torch_pad_ext")`."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from ..._ops.internals import inductor
from . import choice, folds, lowering
from .calls import Conv, Layer, Pad, Pool, Unfit, example, read_layer

log = logging.getLogger("torch_pad_ext.compile")


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Rewrites a captured graph, and compiles it as `backend="inductor"` would."""
    compiler = inductor(mode, options)
    if choice.is_lone_pad_by_tensor(module.graph):
        return rewrite(module).forward
    return compiler(rewrite(module), inputs)


def rewrite(module: GraphModule) -> GraphModule:
    """Rewrites a Dynamo graph in place, with its subgraphs, such as checkpointed regions."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            # From the end, so that a call can take in its pads before they are replaced.
            for node in reversed(each.graph.nodes):
                _rewrite_node(node)
            each.recompile()
    return module


def _rewrite_node(node: Node) -> None:
    call = read_layer(node)
    if call is None:
        return
    try:
        choice.check_plain(node, call)
        if isinstance(call, Conv) and call.transposed:
            if reason := choice.why_stock(node, call):
                raise Unfit(reason)
            call = _with_crops(node, call)
        call, pads = _with_pads(node, call)
        reason = choice.why_stock(node, call)
        if reason and not pads:
            raise Unfit(reason)
    except Unfit as unfit:
        # Pools and most plain convolutions are never ours, and would only crowd the log.
        of_note = isinstance(call, Pad) or (isinstance(call, Conv) and call.transposed)
        log.log(logging.INFO if of_note else logging.DEBUG, "left %s: %s", node.name, unfit)
        return
    if not reason:
        log.info("replaced %s with our operator", node.name)
    lowering.replace(node, call, ours=not reason)
    for unused in (node, *pads):
        _erase(unused)


def _with_crops(node: Node, conv: Conv) -> Conv:
    """`conv` with the slices after it folded in. Those leave the graph."""
    while found := folds.next_crop(node):
        path, crop = found
        try:
            for value, user in itertools.pairwise(path):
                folds.check_only_user(value, user, dropped=path[-1])
            folds.check_same_modes(crop.input, path[-1])
            conv = folds.crop_into_conv_transpose(crop, conv)
        except Unfit as unfit:
            log.info("did not fold %s into %s: %s", path[-1].name, node.name, unfit)
            break
        log.info("folded %s into %s", path[-1].name, node.name)
        crop.input.meta["example_value"] = example(path[-1])
        path[-1].replace_all_uses_with(crop.input)
        _erase(path[-1])
    return conv


def _with_pads(node: Node, call: Layer) -> tuple[Layer, list[Node]]:
    """`call` with the pads before it folded in, and the nodes of those."""
    pads: list[Node] = []
    while isinstance(pad := read_layer(source := call.input), Pad):
        try:
            choice.check_plain(source, pad)
            if isinstance(call, Conv) and source in (call.weight, call.bias):
                raise Unfit("it is the weight too")
            folds.check_only_user(source, pads[-1] if pads else node)
            folds.check_can_wait(source, pad.input, node)
            folded = _fold(pad, call)
            if choice.why_stock(node, folded):
                choice.check_stock_can(folded)
        except Unfit as unfit:
            log.info("did not fold %s into %s: %s", source.name, node.name, unfit)
            break
        log.info("folded %s into %s", source.name, node.name)
        call = folded
        pads.append(source)
    return call, pads


def _fold(pad: Pad, call: Layer) -> Layer:
    if isinstance(call, Pad):
        return folds.pad_into_pad(pad, call)
    if isinstance(call, Pool):
        return folds.pad_into_pool(pad, call)
    return (folds.pad_into_conv_transpose if call.transposed else folds.pad_into_conv)(pad, call)


def _erase(node: Node) -> None:
    """Erases `node` and its users, which are sizes that nothing needs any more."""
    while node.users:
        _erase(next(iter(node.users)))
    node.graph.erase_node(node)
