"""Fuses a program's steps into the epilogues before them, and lays their results out.

Each value is written once, so nothing here has to reason about memory.
"""

import math
import statistics
from collections import defaultdict

from torch.fx import Node

from ..._ops.programs import Op, Step
from ..._spec.neighbours import Epilogue, Kind, Sum
from . import log
from .calls import example

# From so many layers and channels on, channels-last pays for the changes of layout at a run's ends.
_FEWEST_LAYERS, _FEWEST_CHANNELS = 3, 16


def _readers(steps: list[Step]) -> dict[object, list[Step]]:
    """A step that reads a value twice is there twice."""
    readers = defaultdict(list)
    for step in steps:
        for operand in step.operands():
            readers[operand].append(step)
    return readers


def without_unused(steps: list[Step]) -> list[Step]:
    needed = set()
    for step in reversed(steps):
        if step.is_output or step in needed:
            needed.update([step, *step.operands()])
    return [step for step in steps if step in needed]


def _longer(earlier: Step, step: Step) -> Epilogue | None:
    """The epilogue with which `earlier` would make the result of `step`, a `MAP` that reads it."""
    norm, residual, activation = step.epilogue
    if step.epilogue == Epilogue():
        return earlier.epilogue
    if earlier.op in (Op.MEAN, Op.JOIN):
        return None
    if residual is not None:
        return earlier.epilogue.then(Sum(step.input if residual is earlier else residual))
    return earlier.epilogue.then(activation if norm == Epilogue().norm else norm)


def fuse_epilogues(steps: list[Step], nodes: dict[Step, Node], gates: set[Step]) -> list[Step]:
    """A fused step stands where its last part stood, since its residual may not exist before."""
    readers, places = _readers(steps), {step: place for place, step in enumerate(steps)}
    for step in steps:
        if step.op is not Op.MAP or step in gates:
            continue
        # The later of two steps takes their sum, and so has less far to move.
        operands = [each for each in (step.input, step.epilogue.residual) if each in places]
        for earlier in sorted(operands, key=places.__getitem__, reverse=True):
            if len(readers[earlier]) > 1 or earlier.is_output:
                continue
            if (epilogue := _longer(earlier, step)) is not None:
                if earlier.op is Op.CONV and step.epilogue != Epilogue():
                    log.folded(nodes[step], nodes[earlier])
                vars(step).update(vars(earlier), epilogue=epilogue, is_output=step.is_output)
                nodes[step] = nodes[earlier]
                del places[earlier]
                break
    return list(places)


def prefers_channels_last(steps: list[Step]) -> bool:
    weights = [example(step.weight) for step in steps if step.op is Op.CONV]
    if any(step.op in (Op.MAX_POOL, Op.LAYER_NORM) for step in steps):
        return True
    if any(weight.dim() == 2 for weight in weights):
        return True
    channels = statistics.median(int(weight.shape[0]) for weight in weights)
    return len(weights) >= _FEWEST_LAYERS and channels >= _FEWEST_CHANNELS


def lay_out(steps: list[Step], is_last: bool, outputs: dict[Step, bool]) -> None:
    """All have one layout, but for a layer that only writes an output, which has the one traced."""
    readers = _readers(steps)
    for step in steps:
        is_free = step.op is Op.CONV and step.epilogue.residual is None and not readers[step]
        step.is_channels_last = outputs[step] if is_free else is_last


def relaid(step: Step) -> Step:
    """A step that takes over from `step` as an output, in the other layout."""
    step.is_output = False
    return Step(Op.RELAYOUT, step, is_channels_last=not step.is_channels_last, is_output=True)


def without_copies(steps: list[Step]) -> list[Step]:
    """A join reads an operand where it lies, so that needs no copy of its own."""
    for step in steps:
        for side in ("input", "other") if step.op is Op.JOIN else ():
            copy = getattr(step, side)
            if isinstance(copy, Step) and copy.op is Op.MAP and copy.epilogue == Epilogue():
                setattr(step, side, copy.input)
    return without_unused(steps)


def fuse_prologues(steps: list[Step], nodes: dict[Step, Node], is_last: bool) -> list[Step]:
    """Layers that copy their input into tiles apply a leaky ReLU on the way.

    Channels-last ones with one tap or with groups read it in place. The activation then stays a
    step, which can run in a chain with them.
    """
    readers, kept = _readers(steps), []
    for step in steps:
        activation = step.epilogue.activation
        is_leaky = step.epilogue == Epilogue(activation=activation) and not step.is_output
        is_leaky = is_leaky and step.op is Op.MAP and activation.kind == Kind.LEAKY_RELU
        if is_leaky and all(_stages_input(each, step, is_last) for each in readers[step]):
            for layer in readers[step]:
                log.folded(nodes[step], nodes[layer])
                layer.input, layer.input_slope = step.input, activation.first
        else:
            kept.append(step)
    return kept


def _stages_input(layer: Step, input: Step, is_last: bool) -> bool:
    if layer.op is not Op.CONV or input in layer.operands()[1:]:
        return False
    return not is_last or (math.prod(layer.kernel) > 1 and layer.geometry.groups == 1)
