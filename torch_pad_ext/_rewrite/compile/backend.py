"""The backend behind `torch.compile(model, backend="torch_pad_ext")`."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from ..._ops.internals import inductor
from . import choice, crops, folds, lowering
from .calls import Conv, Crop, Layer, Pad, Pool, Unfit, example, is_layer, read_layer
from .effects import Effects

log = logging.getLogger("torch_pad_ext.compile")


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Rewrites a captured graph, and compiles it as `backend="inductor"` would."""
    compiler = inductor(mode, options, crops.DECOMPOSITIONS)
    if choice.is_lone_pad_by_tensor(module.graph):
        return rewrite(module).forward
    return compiler(rewrite(module), inputs)


def rewrite(module: GraphModule) -> GraphModule:
    """Rewrites a Dynamo graph in place, with its subgraphs, such as checkpointed regions."""
    trains = any(getattr(example(node), "requires_grad", False) for node in module.graph.nodes)
    for each in module.modules():
        if isinstance(each, GraphModule):
            effects = Effects(each.graph, differentiated=trains and each is not module)
            # From the end, so that a call can take in its pads before they are replaced.
            for node in reversed(each.graph.nodes):
                if node in effects:
                    _rewrite_node(node, effects)
            each.recompile()
    return module


class _Slice(NamedTuple):
    """A slice that a transposed convolution could take in, and why it stays, if it does."""

    node: Node
    crop: Crop
    stays: str | None


def _rewrite_node(node: Node, effects: Effects) -> None:
    call: Layer | None = None
    slices: list[_Slice] = []
    try:
        if (call := _read(node, effects)) is None:
            return
        choice.check_plain(node, call)
        choice.check_layout(node)
        if isinstance(call, Conv) and call.transposed:
            if reason := choice.why_stock(node, call):
                raise Unfit(reason)
            call, slices = _with_slices(node, call, effects)
        call, pads, copies_input = _with_pads(node, call, effects)
        reason = choice.why_stock(node, call)
        if reason and not pads:
            raise Unfit(reason)
    except Unfit as unfit:
        # Pools and most plain convolutions are never ours, and would only crowd the log.
        common = isinstance(call, Pool) or (isinstance(call, Conv) and not call.transposed)
        log.log(logging.DEBUG if common else logging.INFO, "left %s: %s", node.name, unfit)
        return
    if not reason:
        log.info("replaced %s with our operator", node.name)
    # A slice that stays still hides the outputs that a folded pad changes.
    for each in slices:
        if each.stays and isinstance(call, Conv):
            call = folds.without_crop(each.crop, call)
    moved = {node: lowering.replace(node, call, not reason, copies_input)}
    for each in slices:
        if not each.stays:
            source = moved[each.node] = moved.get(each.crop.input, each.crop.input)
            source.meta["example_value"] = example(each.node)
            each.node.replace_all_uses_with(source)
    for unused in (*reversed(moved), *pads):
        _erase(unused)


def _read(node: Node, effects: Effects) -> Layer | None:
    if is_layer(node):
        effects.check_as_traced(node)
    return read_layer(node)


def _with_slices(node: Node, conv: Conv, effects: Effects) -> tuple[Conv, list[_Slice]]:
    """`conv` with the slices after it folded in, and those slices."""
    slices: list[_Slice] = []
    end, stays = node, None
    while found := folds.next_crop(end, effects):
        path, crop = found
        end = path[-1]
        try:
            for value, user in itertools.pairwise(path):
                folds.check_only_user(value, user, dropped=end)
            effects.check_same_modes(crop.input, end)
            effects.check_stays_inside(end)
            conv = folds.crop_into_conv_transpose(crop, conv)
        except Unfit as unfit:
            log.info("did not fold %s into %s: %s", end.name, node.name, unfit)
            break
        if stays := stays or effects.why_strides_matter(end):
            log.info("did not fold %s into %s: %s", end.name, node.name, stays)
        else:
            log.info("folded %s into %s", end.name, node.name)
        slices.append(_Slice(end, crop, stays))
    return conv, slices


def _with_pads(node: Node, call: Layer, effects: Effects) -> tuple[Layer, list[Node], bool]:
    """`call` with the pads before it folded in, their nodes, and whether to copy its input."""
    pads: list[Node] = []
    at_risk = None
    while is_layer(source := call.input):
        try:
            if not isinstance(pad := _read(source, effects), Pad):
                break
            choice.check_plain(source, pad)
            if isinstance(call, Conv) and source in (call.weight, call.bias):
                raise Unfit("it is the weight too")
            folds.check_only_user(source, pads[-1] if pads else node)
            folded = _fold(pad, call, effects.needs_gradient(node))
            effects.check_can_wait(pad.input, source, node)
            ours = not choice.why_stock(node, folded)
            if not ours:
                choice.check_stock_can(folded)
            # The backward pass used to save the pad's result, which nothing else could reach.
            saves = effects.needs_gradient(node) and choice.saves_input(folded, ours)
            risk = effects.why_not_saved(pad.input, node) if saves else None
            if risk and not (ours and any(pad.modes)):
                raise Unfit(risk)  # A copy would cost more than a pad that Inductor fuses.
        except Unfit as unfit:
            log.info("did not fold %s into %s: %s", source.name, node.name, unfit)
            break
        log.info("folded %s into %s", source.name, node.name)
        call, at_risk = folded, risk
        pads.append(source)
    if at_risk:
        log.info("copied the input of %s: %s", node.name, at_risk)
    return call, pads, bool(at_risk)


def _fold(pad: Pad, call: Layer, needs_gradient: bool) -> Layer:
    if isinstance(call, Pad):
        return folds.pad_into_pad(pad, call)
    if isinstance(call, Pool):
        return folds.pad_into_pool(pad, call, needs_gradient)
    return (folds.pad_into_conv_transpose if call.transposed else folds.pad_into_conv)(pad, call)


def _erase(node: Node) -> None:
    """Erases `node` and its users, which are sizes that nothing needs any more."""
    while node.users:
        _erase(next(iter(node.users)))
    node.graph.erase_node(node)
