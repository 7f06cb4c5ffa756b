"""Redirects the references that hooks and wrapped `forward`s keep to a model.

They hide in bound methods, partials, closures and helper objects, where neither a change of class
nor `copy.deepcopy` reaches them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn


class Redirection:
    """Puts `replace(x)` in place of each `x` that can be reached from a module's attributes.

    Functions, methods, partials and tuples are made anew if they hold such an `x`. Lists, dicts
    and other objects are edited, and are entered only if `may_edit` allows it. Other modules are
    never entered.
    """

    def __init__(self, replace: Callable[[Any], Any], may_edit: Callable[[Any], bool]) -> None:
        self._replace, self._may_edit = replace, may_edit
        # It holds the old values too, so that no id is used twice.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._waiting: list[Any] = []
        self.edited = False

    def apply(self, attributes: dict[str, Any]) -> None:
        self._waiting.append(attributes)
        while self._waiting:  # A queue, since a chain of objects may be too long for recursion.
            self._edit(self._waiting.pop())

    def _visit(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            new = self._replace(value)
            self._done[id(value)] = value, self._rebuilt(value) if new is value else new
        return self._done[id(value)][1]

    def _changed(self, *parts: Any) -> list[Any] | None:
        new = [self._visit(part) for part in parts]
        return new if any(a is not b for a, b in zip(new, parts, strict=True)) else None

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            parts = self._changed(value.__func__, value.__self__)
            return MethodType(*parts) if parts else value
        if kind is BuiltinMethodType:
            parts = self._changed(value.__self__)
            return getattr(parts[0], value.__name__) if parts else value
        if kind is weakref.ref:
            parts = self._changed(value())
            return weakref.ref(parts[0]) if parts else value
        if kind is functools.partial:
            held = value.func, value.args, *_items(value.keywords, vars(value))
            if parts := self._changed(*held):
                value = functools.partial(parts[0], *parts[1], **dict(parts[2]))
                vars(value).update(parts[3])
            return value
        if kind is tuple:
            return tuple(self._changed(*value) or ()) or value
        if kind is CellType:
            with contextlib.suppress(ValueError):  # The variable may be unset.
                if parts := self._changed(value.cell_contents):
                    return CellType(*parts)
            return value
        if not issubclass(kind, nn.Module | Tensor | type | ModuleType) and self._may_edit(value):
            listed = issubclass(kind, list | dict)
            self._waiting.append(value if listed else getattr(value, "__dict__", {}))
        return value

    def _function(self, old: FunctionType) -> FunctionType:
        parts = self._changed(
            old.__defaults__, old.__closure__, *_items(old.__kwdefaults__ or {}, vars(old))
        )
        if parts is None:
            return old
        new = FunctionType(old.__code__, old.__globals__, old.__name__, parts[0], parts[1])
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(old, name))
        new.__kwdefaults__ = dict(parts[2])
        vars(new).update(parts[3])
        return new

    def _edit(self, holder: Any) -> None:
        for key, item in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            new = self._visit(item)
            if new is not item:
                holder[key], self.edited = new, True


def _items(*tables: dict[str, Any]) -> list[tuple[tuple[str, Any], ...]]:
    return [tuple(table.items()) for table in tables]
