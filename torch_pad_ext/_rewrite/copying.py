"""Copies a model more thoroughly than `copy.deepcopy`, which leaves closures on the original."""

import copy
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .outside import named_by_code
from .references import Redirection

Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model, kept: Iterable[Any] = ()) -> Model:
    """A deep copy whose hooks and wrappers refer to the copy, as will those of its own copies.

    It shares with `model` the objects in `kept`, and those that its code finds outside it.
    """
    # Hooks may hold Python modules, which `deepcopy` refuses.
    shared = [*sys.modules.values(), *_unfinished_owners(model), *named_by_code(model), *kept]
    copies: dict[int, Any] = {id(each): each for each in shared}
    with _Detaching():
        copied = copy.deepcopy(model, copies)
    if _redirect(copies):
        vars(copied)["_follow_copies"] = _FollowCopies()
    return copied


def uncopyable(model: nn.Module) -> list[Any]:
    """The attributes of its modules that `copy_of` would refuse, such as locks and files."""
    modules, found = list(model.modules()), []
    known = *sys.modules.values(), *modules, *model.parameters(), *model.buffers()
    copies: dict[int, Any] = {id(each): each for each in known}
    for module in modules:
        for value in [] if isinstance(module, torch.jit.ScriptModule) else vars(module).values():
            try:
                with _Detaching():
                    copy.deepcopy(value, copies)
            except TypeError:
                found.append(value)
    return found


def _redirect(copies: dict[int, Any]) -> bool:
    """Points what `deepcopy` has made at its copies. Returns whether anything had to change."""
    made = {id(new): new for old, new in copies.items() if id(new) != old}
    redirection = Redirection(lambda old: copies.get(id(old), old), lambda new: id(new) in made)
    for each in made.values():
        if isinstance(each, nn.Module) and not isinstance(each, torch.jit.ScriptModule):
            redirection.apply(vars(each))
        elif type(each) is dict:  # It may be the state of a module that is still being copied.
            redirection.apply(each)
    return redirection.edited


class _FollowCopies:
    """A model's last attribute, which `deepcopy` therefore reaches after all the others."""

    def __deepcopy__(self, copies: dict[int, Any]) -> "_FollowCopies":
        _redirect(copies)
        return self

    def __reduce__(self) -> Any:
        return tuple, ()  # A pickle holds no closures, so it need not name this class.


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take computed tensors, such as a weight norm's result or a kept feature."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _unfinished_owners(model: nn.Module) -> list[nn.Module]:
    """The parents, still without their state, whose methods are hooks of `model`.

    Pickles from release 0.1.0 call `freeze` on each layer while its parents are being loaded.
    """
    tables = (table for table in vars(model).values() if isinstance(table, dict))
    owners = (getattr(hook, "__self__", None) for table in tables for hook in table.values())
    return [owner for owner in owners if isinstance(owner, nn.Module) and not vars(owner)]
