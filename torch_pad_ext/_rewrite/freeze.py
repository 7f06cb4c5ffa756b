"""Makes an inference copy of a model, with all that depends only on its weights done once."""

from typing import Any

import torch
from torch import nn

from .._modules import followers, frozen, sized
from .._modules.frozen_layers import Frozen
from . import classes, torchscript, weights
from .convert import Model, checked, convert, swap_class
from .copying import copy_of


def freeze(model: Model) -> Model:
    """A converted copy of `model` in eval mode, whose parameters need no gradient.

    Each submodule returns what it did, and the state dict has the original's keys. Weight norms and
    other parametrizations are computed once. Each convolution keeps its weight packed until that is
    written, and an `nn.Sequential` runs it in one pass with a BatchNorm and an activation after it.
    """
    with torch.inference_mode(False), torch.no_grad():
        copied = copy_of(checked(model))
        copied.eval()  # An overridden `train` may return anything.
        wrapped = any("forward" in vars(layer) for layer in _python_modules(copied))
        for layer in reversed(_python_modules(copied)):
            if not (wrapped and _is_stored_away(layer)):
                weights.make_plain(layer)
        for parameter in copied.parameters():
            parameter.requires_grad_(False)
        copied = torchscript.with_our_convolutions(copied)
        layers = _python_modules(convert(copied, convolutions=True))
        for layer in filter(classes.can_freeze_layer, layers):
            _give_frozen_class(layer)
        for layer in filter(classes.can_freeze_sequence, layers):
            if followers.has_any(list(layer)):
                _give_frozen_class(layer)
        for block, mixins in classes.blocks(layers):
            _give_frozen_class(block, *mixins)
            if sized.Sized in mixins:
                vars(block)[sized.SIZES] = classes.sizes_of(block)
    for layer in layers:
        if isinstance(layer, Frozen):
            layer._watch()
        else:
            weights.refuse_sources(layer)
    return copied


def _give_frozen_class(layer: Any, *mixins: type) -> None:
    swap_class(layer, frozen.frozen_class(layer.__class__, *mixins))


def _python_modules(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if not isinstance(layer, torch.jit.ScriptModule)]


def _is_stored_away(layer: nn.Module) -> bool:
    """Whether a wrapper may be keeping the tensors elsewhere, or narrowed, between calls."""
    narrows = "forward" in vars(layer)
    return any(each.is_meta or (narrows and each.element_size() < 4) for each in layer.parameters())
