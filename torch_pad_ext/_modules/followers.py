"""Runs a sequence's layers, each frozen one in a single pass with the modules that follow it.

Those are a BatchNorm and then an activation. They may stand in sequences of their own, and between
modules that do nothing. No hook is on any of them, so nothing can see the tensors between.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._functional import subclasses
from .._ops import cuda, packed, torch_private
from .._spec.neighbours import ACTIVATIONS, Activation, Epilogue, Norm, norm_fits
from .frozen_layers import Frozen
from .layout import has_both_layouts, like_new_result
from .patches import is_patched

# The numbers of axes that each norm takes.
NORM_RANKS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
}
# The function that each activation calls, and the attributes that are its arguments.
_ACTIVATIONS: dict[type, tuple[str, ...]] = {
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.GELU: ("gelu", "approximate"),
    nn.ELU: ("elu", "alpha"),
    **dict.fromkeys([nn.ReLU6, nn.Hardtanh], ("hardtanh", "min_val", "max_val")),
    **{
        kind: (kind.__name__.lower(),)
        for kind in (nn.ReLU, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.Sigmoid, nn.Tanh)
    },
}
_FOLDED = {*NORM_RANKS, *_ACTIVATIONS}
_IDLE = nn.Identity, nn.Dropout


def run(layers: list[Any], input: Any) -> Any:
    waiting = layers[::-1]
    while waiting:
        layer = waiting.pop()
        may_fuse = _may_fuse(layer) and isinstance(input, Tensor)
        may_fuse = may_fuse and (input.is_cpu or cuda.may_fuse(input))
        if not (may_fuse and _runs_unchanged(layer) and _peek(waiting) is not None):
            input = layer(input)
        elif subclasses.only_carries(input) and _has_plain_operands(layer):
            input = subclasses.carried(partial(_with_followers, layer, waiting), input)
        else:
            input = _with_followers(layer, waiting, input)
    return input


def traced(layers: list[Any], input: Any) -> Any:
    """Calls them in turn under Dynamo, which would not give a follower's result eager's strides."""
    for layer in layers:
        input = layer(input)
        if type(input) is Tensor and has_both_layouts(input) and _chooses_strides(layer):
            input = input.clone(memory_format=torch.contiguous_format)
    return input


def _chooses_strides(module: Any) -> bool:
    """Whether it is a follower whose result does not simply have its input's strides."""
    keeps = isinstance(module, nn.Hardtanh) or getattr(module, "inplace", False)
    return type(module) in _FOLDED and not keeps


def _operands(layer: Any) -> tuple[Any, Any]:
    """A computed weight or bias is not in this table."""
    parameters = torch_private.parameters_of(layer)
    return parameters.get("weight"), parameters.get("bias", NotImplemented)


def _has_plain_operands(layer: Any) -> bool:
    weight, bias = _operands(layer)
    return weight is not None and torch_private.is_real(weight) and torch_private.is_real(bias)


def _with_followers(layer: Any, waiting: list[Any], input: Any) -> Any:
    """Takes from `waiting` those that it runs."""
    weight, bias = _operands(layer)
    call = layer._call_for(input, weight) if packed.is_inference(input, weight, bias) else None
    if call is None or not (input.is_cpu or cuda.fuses(input, weight, *call)):
        return layer(input)
    channels = weight.shape[1] * call.geometry.groups if layer.transposed else weight.shape[0]
    epilogue, keeps_strides = Epilogue(), True
    while (part := _part(_peek(waiting), input, channels)) and (longer := epilogue.then(part)):
        epilogue, module = longer, waiting.pop()
        keeps_strides = keeps_strides and not _chooses_strides(module)
    output = layer._fused(input, weight, bias, call, epilogue)
    return output if keeps_strides else like_new_result(output)


def has_any(layers: list[Any]) -> bool:
    """Whether a layer is followed by a module of a kind that `run` folds."""
    return any(
        _may_fuse(layer) and _peek(layers[:index:-1], hooked=True) is not None
        for index, layer in enumerate(layers)
    )


def _may_fuse(layer: Any) -> bool:
    return isinstance(layer, Frozen) and layer._has_our_methods()


def _runs_unchanged(layer: Any) -> bool:
    return (
        torch_private.only_runs_forward(layer)
        and "_conv_forward" not in layer.__dict__
        and not is_patched(layer._namesake)
    )


def _peek(waiting: list[Any], hooked: bool = False) -> Any:
    """The next module that does something, if it is of a kind that folds.

    `waiting` is a stack. On the way, sequences on it give way to their children and idle modules
    are dropped. With `hooked`, a module's hooks and patches do not count.
    """
    while waiting:
        module = waiting[-1]
        kind = type(module)
        if not (kind in _FOLDED or kind in _IDLE or _calls_in_turn(module)):
            return None
        name = "Sequential" if isinstance(module, nn.Sequential) else kind.__name__
        if not hooked and (is_patched(name) or not torch_private.only_runs_forward(module)):
            return None
        if kind in _FOLDED:
            return module
        if kind is nn.Dropout and module.training:
            return None
        waiting.pop()
        if kind not in _IDLE:
            waiting.extend(list(module)[::-1])
    return None


def _calls_in_turn(module: Any) -> bool:
    if not isinstance(module, nn.Sequential):
        return False
    kind: Any = getattr(module, "_thawed", type(module))
    return kind.forward is nn.Sequential.forward and kind.__call__ is nn.Module.__call__


def _part(module: Any, input: Tensor, channels: int) -> Activation | Norm | None:
    """What `module` does, or None if it would do more, or raise an error."""
    kind = type(module)
    if kind in _ACTIVATIONS:
        function, *names = _ACTIVATIONS[kind]
        return ACTIVATIONS[function](*[getattr(module, name) for name in names])
    if kind not in NORM_RANKS or module.training or input.dim() not in NORM_RANKS[kind]:
        return None
    norm = Norm(module.weight, module.bias, module.running_mean, module.running_var, module.eps)
    if norm.mean is None or norm.variance is None or not norm.eps > 0:
        return None
    tensors = [each for each in norm[:4] if each is not None]
    are_plain = all(type(each) in torch_private.PLAIN_TYPES for each in tensors)
    if not are_plain or torch_private.is_differentiating(norm[:4]):
        return None
    return norm if norm_fits(tensors, channels, input) else None
