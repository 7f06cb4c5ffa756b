"""The routes that `report` times, each with the line that puts a program on it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ops.settings import tune
from .convert import convert
from .copying import copy_of, uncopyable
from .enable import disable, enable
from .freeze import freeze

AS_IT_IS = "as it is"
_BACKEND = "torch_pad_ext"

Function = Callable[..., Any]


class Route(NamedTuple):
    name: str
    line: str
    make: Callable[[], Function]
    enables: bool = False
    tunes: bool = False

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with enable() if self.enables else disable(), tune(self.tunes):
            yield

    def enabled(self) -> "Route":
        return self._with("enable()")._replace(enables=True)

    def tuned(self) -> "Route":
        return self._with("tune()")._replace(tunes=True)

    def _with(self, call: str) -> "Route":
        if self.name == AS_IT_IS:
            return self._replace(name=call, line=f"tpe.{call}")
        return self._replace(name=f"{self.name} and {call}", line=f"{self.line}; tpe.{call}")


def module_of(function: Function) -> nn.Module | None:
    """The module that `function` is, or is a method of."""
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, nn.Module) else None


class Subject:
    """What is timed. A module, or a method of one, is copied. Any other function cannot be."""

    def __init__(self, function: Function) -> None:
        self.model, self.function, self.method = module_of(function), function, None
        if self.model is not None:
            if self.model is not function:
                self.method = _attribute_name(self.model, function)
            self.shared = uncopyable(self.model)
            self.model = copy_of(self.model, self.shared)
            self.function = self._of(self.model)

    def _of(self, model: Any) -> Function:
        return model if self.method is None else getattr(model, self.method)

    def as_it_is(self) -> Route:
        return Route(AS_IT_IS, "", lambda: self.function)

    def routes(self, trains: bool, compiles: bool) -> list[Route]:
        """Those that suit it, the simplest first."""
        model, start = self.model, self.as_it_is()
        routes = [start.enabled()]
        is_script = isinstance(model, torch.jit.ScriptModule)
        if model is not None and not (trains or model.training or self.shared):
            start = Route("freeze(model)", "model = tpe.freeze(model)", self._frozen)
            routes += [start, start.enabled()]
        elif model is not None and not is_script:
            line = "tpe.convert(model, convolutions=True)"
            routes.append(Route("convert(model)", line, self._converted))
        if compiles and not is_script:
            routes.append(self._compiled(start))
        return routes

    def _frozen(self) -> Function:
        return self._of(freeze(self.model))  # type: ignore[type-var]

    def _converted(self) -> Function:
        copied: Any = copy_of(self.model, self.shared)  # type: ignore[type-var]
        return self._of(convert(copied, convolutions=True))

    def _compiled(self, route: Route) -> Route:
        def make() -> Function:
            function = route.make()
            # Dynamo keeps its graphs on the code that it is given, and allows each code only eight.
            own = _call.__code__.replace(co_name=f"timed_{id(function)}")
            compiled = torch.compile(FunctionType(own, globals()), backend=_BACKEND)
            return lambda *args, **kwargs: compiled(function, args, kwargs)

        if self.model is None:
            name = getattr(self.function, "__name__", "")
            name = name if name.isidentifier() else "function"
        else:
            name = f"model.{self.method}" if self.method else "model"
        line = f'{name} = torch.compile({name}, backend="{_BACKEND}")'
        if route.name == AS_IT_IS:
            return Route("the backend", line, make)
        return Route(f"{route.name} and the backend", f"{route.line}; {line}", make)


def _call(function: Function, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _attribute_name(model: nn.Module, method: Any) -> str:
    """A decorator or an alias may have given the method another name than its function's."""
    names = (method.__name__, *dir(type(model)), *vars(model))
    for name in names:
        found = inspect.getattr_static(model, name, None)
        if found is method or found is method.__func__:
            return name
    raise TypeError(f"model must be a method that its module holds, got {method.__qualname__}")
