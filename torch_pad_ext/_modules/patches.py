"""Notices a method or a function of stock's layers that a program has replaced for all of them.

Seamless tiling does so with `nn.Conv2d._conv_forward`. Our layers and folds go round these, so they
ask first, at each call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Proxy


def _original(owner: Any, name: str) -> Any:
    """What `owner` has under `name`, or None if it was replaced before this module was imported."""
    value = getattr(owner, name)
    home = getattr(value, "__globals__", {}).get("__name__", "")
    is_native = type(value) is type(torch.conv1d)
    return value if is_native or home.startswith("torch.nn.") else None


def _watched(kind: type, function: str) -> tuple[tuple[Any, str, Any], ...]:
    places = [(kind, "forward"), (F, function)]
    if function in ("conv1d", "conv2d", "conv3d"):
        places.append((kind, "_conv_forward"))
    return tuple((*place, _original(*place)) for place in places if hasattr(*place))


_PADS = "Constant", "Zero", "Reflection", "Replication", "Circular"
# For each class of `torch.nn`, the function that it calls.
_FUNCTIONS = {
    **{f"Conv{rank}d": f"conv{rank}d" for rank in (1, 2, 3)},
    **{f"ConvTranspose{rank}d": f"conv_transpose{rank}d" for rank in (1, 2, 3)},
    **{f"BatchNorm{rank}d": "batch_norm" for rank in (1, 2, 3)},
    **{f"{kind}Pad{rank}d": "pad" for kind in _PADS for rank in (1, 2, 3)},
    **{"LeakyReLU": "leaky_relu", "ReLU6": "hardtanh", "Sequential": "", "Identity": ""},
    **{name: name.lower() for name in ("ReLU", "Hardtanh", "Hardswish", "Hardsigmoid", "SiLU")},
    **{name: name.lower() for name in ("GELU", "Sigmoid", "Tanh", "ELU", "Dropout")},
}
_WATCHED = {name: _watched(getattr(nn, name), function) for name, function in _FUNCTIONS.items()}
_WATCHED[""] = ()


def is_patched(name: str) -> bool:
    """Whether the class of this name in `torch.nn` may no longer do what torch wrote."""
    for owner, attribute, original in _WATCHED[name]:
        if getattr(owner, attribute) is not original:
            return True
    return False


def is_being_quantized(input: Any) -> bool:
    """Whether FX quantization is tracing `input`. It passes over our calls in silence."""
    return isinstance(input, Proxy) and type(input.tracer).__module__.startswith("torch.ao.")


def name_namesakes(classes: dict[str, Any]) -> None:
    """Tells each of a module's classes that has a namesake in `torch.nn` what that is called."""
    for name in classes.keys() & _FUNCTIONS.keys():
        classes[name]._namesake = name
