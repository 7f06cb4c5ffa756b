"""Loads the state dicts of release 0.1.0's frozen models, which folded norms into weights.

Such a dict has a weight and a bias for the layer, and no key for the norm after it. A partial
dict may look the same, so the proof is in its `_metadata`: an `nn.Identity` stood in the norm's
place, and that is at version 1, where every BatchNorm is at 2.
"""

import copy
from typing import Any

import torch
from torch import nn

from .._ops import torch_private


def unfold(
    parent: nn.Module,
    first: str,
    second: str,
    state: dict[str, Any],
    prefix: str,
    errors: list[str],
) -> None:
    """If `state` has the norm `second` folded into `first`, adds a norm that changes nothing."""
    layer, norm = getattr(parent, first), getattr(parent, second)
    layer_key, norm_key = f"{prefix}{first}.", f"{prefix}{second}."
    if norm.running_mean is None or any(key.startswith(norm_key) for key in state):
        return
    if layer_key + "weight" not in state or layer_key + "bias" not in state:
        return
    metadata, strict = torch_private.current_load()
    version = metadata.get(prefix + second, {}).get("version")
    if version is None and strict:
        errors.append(
            f"There are no keys for the norm {prefix + second}. If a model that release 0.1.0 "
            "froze saved this state dict, make it an OrderedDict again, with its "
            f'_metadata["{prefix + second}"] = {{"version": 1}}.'
        )
    if version != 1:
        return
    # Other places may use the same modules or tensors, and the dict has other values for those.
    layer, norm = _apart(layer), _apart(norm)
    parent.add_module(first, layer)
    parent.add_module(second, norm)

    bias = state[layer_key + "bias"]
    zeros = torch.zeros_like(norm.running_mean, device=bias.device)
    neutral = {
        "running_mean": zeros if layer.bias is not None else -state.pop(layer_key + "bias"),
        "running_var": zeros + (1 - norm.eps),
        "weight": zeros + 1,
        "bias": zeros.clone(),
        "num_batches_tracked": torch.tensor(0, device=bias.device),
    }
    state.update({norm_key + name: neutral[name] for name in norm.state_dict() if name in neutral})


def _apart(module: nn.Module) -> Any:
    """`module`, with tensors of its own. One with a wrapper stays, since that is bound to it."""
    other = module if "forward" in vars(module) else copy.copy(module)
    with torch.inference_mode(False):
        torch_private.untie(other, module)
    return other
