"""The backend behind `torch.compile(model, backend="torch_pad_ext")`."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ..._ops import programs, watching
from ..._ops.torch_private import inductor, known_number, plain_inductor
from ..._spec.symbolic import is_static
from . import antialias, choice, cpp_wrapper, crops, folds, log, lowering, operations, runs, writes
from .calls import Conv, Layer, Pad, Pool, Unfit, example, is_layer, is_ours, read_layer
from .effects import Effects
from .steps import Crop


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """Rewrites a captured graph, and compiles it as `backend="inductor"` would.

    Any other keyword that `torch.compile` may pass, such as `name`, changes no result.
    """
    compiler = inductor(mode, options, crops.without_remainders, cpp_wrapper.unpack_lists)
    if compiler is None:
        return plain_inductor(mode, options)(module, inputs)
    is_lone_pad = choice.is_lone_pad_by_tensor(module.graph)
    graph = rewrite(module).graph
    marks = [node.meta.get(runs.PACKED) for node in graph.find_nodes(op="placeholder", sort=True)]
    compiled = module.forward if is_lone_pad or _is_all_ours(graph) else compiler(module, inputs)
    if not any(marks):
        return compiled

    def with_packed_weights(*arguments: Any) -> Any:
        watching.watch_all([*itertools.compress(arguments, marks)])
        return compiled(*arguments)

    return with_packed_weights


def _is_all_ours(graph: Graph) -> bool:
    """Whether it holds only our calls and views, so that Inductor would only add to their cost."""
    if not graph.find_nodes(op="call_function", target=programs.run_program):
        return False
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    rest = [node for node in calls if node.target is not programs.run_program and not is_ours(node)]
    free = *operations.VIEWS, "reshape", "flatten", "contiguous", "to"
    return all(runs.is_size_query(node) or writes.name(node) in free for node in rest)


def rewrite(module: GraphModule) -> GraphModule:
    """Rewrites a Dynamo graph in place, with its subgraphs, such as checkpointed regions."""
    trains = any(getattr(example(node), "requires_grad", False) for node in module.graph.nodes)
    for each in module.modules():
        if isinstance(each, GraphModule):
            differentiated = trains and each is not module
            _drop_queries(each.graph)
            if each is module:  # A subgraph may serve other numbers than its examples show.
                _fix_known_widths(each.graph)
            _fold_layers(each.graph, Effects(each.graph, differentiated))
            if any(map(is_ours, each.graph.nodes)):
                antialias.fuse(each.graph, Effects(each.graph, differentiated))
                runs.gather(each.graph, differentiated)
            each.recompile()
    return module


def _drop_queries(graph: Graph) -> None:
    """Dynamo leaves a node for each `x.is_cpu` that it answered, which would count as a use."""
    for node in reversed(graph.nodes):
        is_query = node.target is getattr or writes.name(node) == "_are_functorch_transforms_active"
        if is_query and not node.users:
            graph.erase_node(node)


def _fix_known_widths(graph: Graph) -> None:
    """Gives pads as ints the widths that are tensors whose numbers the graph is tied to."""
    numbers = {node: known_number(example(node)) for node in graph.nodes}
    known = {node: number for node, number in numbers.items() if is_static(number)}
    if not known:
        return
    effects = Effects(graph)
    known = {node: number for node, number in known.items() if not effects.is_written(node)}
    for node in filter(is_layer, graph.nodes):
        widths = node.args[1] if writes.name(node) == "pad" and len(node.args) > 1 else None
        if isinstance(widths, tuple | list):
            node.update_arg(1, [int(known[w]) if w in known else w for w in widths])
    for node in reversed(graph.nodes):
        is_known = numbers[node] is not None and node.op.startswith("call")
        if is_known and not node.users and not writes.written(node):
            graph.erase_node(node)


def _fold_layers(graph: Graph, effects: Effects) -> None:
    # From the end, so that a call can take in its pads before they are replaced.
    for node in reversed(graph.nodes):
        if node in effects:
            _rewrite_node(node, effects)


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
        # Pools are never ours, and would only crowd the log.
        log.left(node, unfit, logging.DEBUG if isinstance(call, Pool) else logging.INFO)
        return
    if is_ours(node):
        if not pads and all(each.stays for each in slices):
            return
    elif not reason:
        log.replaced(node)
    # A slice that stays still hides the outputs that a folded pad changes.
    for each in slices:
        if each.stays and isinstance(call, Conv):
            call = folds.without_crop(each.crop, call)
    moved = {node: lowering.replace(node, call, not reason, copies_input)}
    for each in slices:
        if not each.stays:
            source = moved[each.node] = moved.get(each.crop.input, each.crop.input)
            lowering.note_crop(source, example(each.node))
            each.node.replace_all_uses_with(source)
    for unused in (*reversed(moved), *pads):
        _erase(unused)


def _read(node: Node, effects: Effects) -> Layer | None:
    if not is_layer(node):
        return None
    effects.check_as_traced(node)
    call = read_layer(node)
    choice.check_plain(node, call)
    return call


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
            log.not_folded(end, node, unfit)
            break
        if stays := stays or effects.why_strides_matter(end):
            log.not_folded(end, node, stays)
        else:
            log.folded(end, node)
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
            if isinstance(call, Conv) and source in (call.weight, call.bias):
                raise Unfit("it is another operand too")
            folds.check_only_user(source, pads[-1] if pads else node, dropped=node)
            folded = _fold(pad, call, effects.needs_gradient(node))
            effects.check_can_wait(pad.input, source, node)
            ours = not choice.why_stock(node, folded)
            if not ours:
                choice.check_stock_can(folded, source)
            # The backward pass used to save the pad's result, which nothing else could reach.
            saves = effects.needs_gradient(node) and choice.saves_input(folded, ours)
            risk = effects.why_not_saved(pad.input, node) if saves else None
            if risk and not (ours and any(pad.modes)):
                raise Unfit(risk)  # A copy would cost more than a pad that Inductor fuses.
        except Unfit as unfit:
            log.not_folded(source, node, unfit)
            break
        log.folded(source, node)
        call, at_risk = folded, risk
        pads.append(source)
    if at_risk:
        log.copied(node, at_risk)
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
