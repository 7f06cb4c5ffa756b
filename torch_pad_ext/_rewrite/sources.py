"""Lets callers reach the sources of a weight that `freeze` has computed, by the original's keys.

The weight is computed again when a source changes, so a call of its layer checks nothing.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._ops import torch_private


class Lent(Tensor):
    """A source in a state dict, or a view of one, which reports each write to it.

    What is computed, copied or pickled from it is a plain tensor.
    """

    _written: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        kwargs, found = kwargs or {}, list[Any]()
        torch_private.map_leaves(found.append, (args, kwargs))
        lent = [each for each in found if isinstance(each, Lent)]
        with torch_private.without_subclasses():
            versions = [*map(torch_private.version_of, lent)]
            result = func(*args, **kwargs)
            for each, version in zip(lent, versions, strict=True):
                if torch_private.version_of(each) != version:
                    each._written()
            if func in (Tensor.numpy, Tensor.__array__) and not result.flags.owndata:
                result.flags.writeable = False  # No write to it could be seen.
            if type(result) in (tuple, list):
                return type(result)(_lent_if_view(each, lent) for each in result)
            return _lent_if_view(result, lent)

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter` would only mark a subclass. A model that keeps it needs a real one."""
        if name == "_is_param":
            vars(self).clear()
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def _plain(self) -> Tensor:
        with torch_private.without_subclasses():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, copies: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), copies)


def lend(tensor: Tensor, written: Callable[[], None]) -> Tensor:
    lent = tensor.as_subclass(Lent)
    lent._written = written
    return lent


def _lent_if_view(result: Any, lent: list[Lent]) -> Any:
    if type(result) is Tensor and torch_private.has_storage(result):
        for each in lent:
            if result.untyped_storage() is each.untyped_storage():
                return lend(result, each._written)
    return result


class Buffers(dict[str, Any]):
    """A layer's buffers, and the keys of sources that `functional_call` would give it in vain.

    That reads the table which claims a key, and so raises. Pickles name this class, so it stays.
    """

    refused: frozenset[str] = frozenset()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.refused

    def __missing__(self, key: str) -> Any:
        if key not in self.refused:
            raise KeyError(key)
        raise AttributeError(f"freeze has computed a plain tensor from {key}: use that instead")

    def __delitem__(self, key: str) -> None:
        """A key that is given a new meaning is first deleted from each table that claims it."""
        self.pop(key, None)
        self.refused -= {key}


class Path(nn.Module):
    """Stands where a module that held sources stood, since `functional_call` sets them there.

    It is no child of its layer. Pickles name this class, so it stays for good.
    """

    def __init__(self, recipe: Any, parameters: dict[str, Any], prefix: str) -> None:
        super().__init__()
        vars(self)["_place"] = recipe, parameters, prefix
        for name, _ in recipe.sources.get_submodule(prefix).named_children():
            vars(self)[name] = Path(recipe, parameters, f"{prefix}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        recipe, parameters, prefix = vars(self)["_place"]
        recipe.stand_in(parameters, f"{prefix}.{name}", value)
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        setattr(self, name, None)
        del vars(self)[name]
