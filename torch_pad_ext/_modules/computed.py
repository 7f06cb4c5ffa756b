"""Lets `functional_call` reach the sources that a hook computed a frozen module's weight from."""

from typing import Any

from torch import Tensor, nn

from .._ops import torch_private

# How the hooks of weight norms, spectral norms and pruning name their sources.
_SOURCE_ENDS = "_g", "_v", "_u", "_orig", "_mask"


def recipes_of(module: nn.Module) -> list[Any]:
    hooks = map(torch_private.bare_hook, torch_private.weight_hooks(module)[2].values())
    return [hook for hook in hooks if hasattr(hook, "stand_in")]


def _stands_in(module: nn.Module, name: str, value: Any) -> bool:
    """Whether `name` is a source of a weight that `freeze` computed, which then follows `value`."""
    if not name.endswith(_SOURCE_ENDS) or not isinstance(value, Tensor | None):
        return False
    parameters = torch_private.parameters_of(module)
    return any(each.stand_in(parameters, name, value) for each in recipes_of(module))


class Computed(nn.Module):
    """`functional_call` sets the tensors that a module lacks, and deletes them afterwards.

    Pickles name this class, so it stays for good.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if _stands_in(self, name, value):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _stands_in(self, name, None)
        super().__delattr__(name)
