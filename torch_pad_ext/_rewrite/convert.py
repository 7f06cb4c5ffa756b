"""Swaps stock layers for ours, and back.

Only a layer's class changes. So it keeps its identity, and with it its parameters, hooks,
parametrizations and place in every container and optimizer.
"""

from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._modules import conv, conv_transpose, pad
from .._modules.frozen import LAYERS, thawed_class
from .._modules.sized import SIZES
from .._ops import torch_private, watching
from . import weights
from .copying import Model
from .references import Redirection

_OURS: dict[type, type] = {
    getattr(nn, name): ours
    for module in (pad, conv, conv_transpose)
    for name, ours in vars(module).items()
    if isinstance(ours, type) and issubclass(ours, nn.Module) and hasattr(nn, name)
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def convert(model: Model, *, convolutions: bool = False) -> Model:
    """Makes the pads and transposed convolutions of `model` ours, in place, and returns it.

    Convolutions that pad with anything but zeros are swapped too, and with `convolutions` all of
    them. Subclasses of stock layers are left alone, since their `forward` may do anything.
    """
    if not isinstance(convolutions, bool):
        raise TypeError(f"convolutions must be True or False, got {convolutions!r}")
    for layer in list(checked(model).modules()):
        ours = _OURS.get(parametrize.type_before_parametrizations(layer))
        is_ordinary = isinstance(layer, _CONVS) and layer.padding_mode == "zeros"
        if ours and (convolutions or not is_ordinary):
            swap_class(layer, ours)
    return model


def revert(model: Model) -> Model:
    """Makes our layers in `model` stock ones, in place, and returns it.

    A layer that stock cannot express stays as it is.
    """
    for layer in list(checked(model).modules()):
        weights.forget_sources(layer)
        kind = parametrize.type_before_parametrizations(layer)
        thawed = thawed_class(kind)
        # A sequence, a block or a user's subclass only stops being frozen.
        new = _STOCK.get(thawed, kind if thawed in LAYERS else thawed)
        if new is not kind and (new is thawed or _stock_can_express(layer)):
            swap_class(layer, new)
            vars(layer).pop(SIZES, None)
            watching.unwatch(torch_private.parameters_of(layer).get("weight"))
    return model


def checked(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return model


def _stock_can_express(layer: Any) -> bool:
    convolves = isinstance(layer, conv._Conv | conv_transpose._ConvTranspose)
    return not convolves or layer._stock_can_express()


def swap_class(layer: nn.Module, new: type) -> None:
    """Makes `layer` a `new`, also for the wrappers that hold on to its `forward`."""
    if parametrize.is_parametrized(layer):
        # Its generated class holds the properties. Deep copies share it, so make another.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(layer))))
    old_forward = type(layer).forward
    layer.__class__ = new

    def rebound(value: Any) -> Any:
        held = type(value) is MethodType and value.__self__ is layer
        return (
            MethodType(type(layer).forward, layer)
            if held and value.__func__ is old_forward
            else value
        )

    if "forward" in vars(layer) and type(layer).forward is not old_forward:
        Redirection(rebound, lambda _: True).apply(vars(layer))
