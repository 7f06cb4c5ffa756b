"""Finds what a model's code reaches by other ways than through the model.

Such are a global dict that a hook fills and `forward` reads, a class's attribute, or a variable
that a method closes over. A copy of the model runs the same code, which still finds those objects
there. So wherever the copy refers to one of them too, it must not have a copy of its own.
"""

import collections
import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# How far the objects that code names are searched for further ones.
_DEPTH, _MOST_ITEMS = 4, 1000
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torch_pad_ext", "numpy"} - {"test"}
_LISTS = list, tuple, set, collections.deque


def named_by_code(model: nn.Module) -> list[Any]:
    search = _Search(model)
    for module in model.modules():
        search.attributes(type(module), frozenset({"forward", "__call__"}))
    own_names = set(search.names)
    for module in model.modules():
        for value in vars(module).values():
            for each in value.values() if isinstance(value, dict) else [value]:
                search.held(each)
    for function, owner, attribute in search.stores:
        if attribute in own_names:
            raise RuntimeError(
                f"{function.__qualname__} sets {owner}.{attribute}, which the model reads, and a "
                f"copy could not follow the global {owner}: make it a method or a closure"
            )
    return list(search.found.values())


def _is_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _closed_over(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is unset.
            continue


class _Search:
    def __init__(self, model: nn.Module) -> None:
        self._own = {id(each) for each in (*model.modules(), *model.parameters())}
        self._seen: dict[Any, Any] = {}  # It holds the objects, so that no id is used twice.
        self.found: dict[int, Any] = {}
        self.names: set[str] = set()
        # Each function that sets an attribute of one of the model's modules through a global.
        self.stores: list[tuple[FunctionType, str, str]] = []

    def _is_new(self, value: Any, *how: Any) -> bool:
        key = id(value), *how
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def held(self, value: Any, owner: type | None = None) -> None:
        """Reads the code of what the model holds. Its closures will follow the copy."""
        if not callable(value) or isinstance(value, nn.Module) or not self._is_new(value, "held"):
            return
        if isinstance(value, FunctionType):
            self._code(value, owner)
            parts = list(_closed_over(value))
        elif isinstance(value, MethodType):
            parts, owner = [value.__func__], type(value.__self__)
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        else:
            parts = []
            self.attributes(type(value), frozenset({"__call__"}))
        for part in parts:
            self.held(part, owner)

    def attributes(self, holder: Any, names: frozenset[str]) -> None:
        """Follows these attributes of a class, a Python module, or a module of the model."""
        is_class = isinstance(holder, type)
        for each in holder.__mro__ if is_class else [holder]:
            table = vars(each)
            if _is_library(table.get("__module__" if is_class else "__name__")):
                continue
            if isinstance(each, nn.Module):
                table = {**table, **dict(each.named_children())}
            for name in names & table.keys():
                self._reach(table[name], names, owner=holder if is_class else None)

    def _code(self, function: FunctionType, owner: type | None) -> frozenset[str]:
        scope = function.__globals__
        if _is_library(scope.get("__name__")):
            return frozenset()
        names = frozenset(name for code in _codes(function.__code__) for name in code.co_names)
        self.names |= names
        for name in names & scope.keys():
            self._reach(scope[name], names)
            if id(scope[name]) in self._own:
                self._note_stores(function, name)
        if owner is not None:
            self.attributes(owner, names)
        return names

    def _note_stores(self, function: FunctionType, name: str) -> None:
        for code in _codes(function.__code__):
            for first, second in itertools.pairwise(dis.get_instructions(code)):
                if (first.opname, first.argval, second.opname) == (
                    "LOAD_GLOBAL",
                    name,
                    "STORE_ATTR",
                ):
                    self.stores.append((function, name, second.argval))

    def _reach(self, value: Any, names: frozenset[str], depth: int = 0, owner: Any = None) -> None:
        """Notes an object that code finds outside the model. `names` are those that it uses."""
        kind = type(value)
        if issubclass(kind, staticmethod | classmethod | property):
            value = value.fget if kind is property else getattr(value, "__func__", None)
            kind = type(value)
        if kind is FunctionType:
            if depth == 0 and self._is_new(value, owner):
                names = self._code(value, owner)
                for each in _closed_over(value):
                    self._reach(each, names, owner=owner)
        elif issubclass(kind, type | ModuleType) or id(value) in self._own:
            if depth == 0 and not issubclass(kind, Tensor) and self._is_new(value, names):
                self.attributes(value, names)
        elif depth < _DEPTH and self._is_new(value):
            self._keep(value, names, depth)

    def _keep(self, value: Any, names: frozenset[str], depth: int) -> None:
        kind, items = type(value), []
        if issubclass(kind, (dict, *_LISTS)):
            listed = dict.values(value) if issubclass(kind, dict) else value
            items = list(itertools.islice(listed, _MOST_ITEMS))
        # The copy needs a list of its own layers.
        if not any(id(item) in self._own for item in items):
            self.found[id(value)] = value
        if kind is MethodType:
            self._reach(value.__func__, names, depth, type(value.__self__))
            items = [value.__self__]
        elif not issubclass(kind, Tensor):
            # A lazy proxy's own `__getattribute__` could do anything.
            with contextlib.suppress(AttributeError, TypeError):
                items += object.__getattribute__(value, "__dict__").values()
            if depth == 0:
                self.attributes(kind, names | {"__call__"})
        for item in items:
            self._reach(item, names, depth + 1)
