"""The settings of the whole process, which the selector reads as each operator starts."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from . import library, shortcuts, torch_private  # noqa: F401 (the first defines the operators)

_ops = torch.ops._torch_pad_ext

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a child could inherit it from a thread that it lacks.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@dataclass(eq=False)
class _Request:
    """What a call of a switch, or one of its `with` blocks, asks for."""

    value: bool
    switch: "weakref.ref[Switch]"
    is_block: bool
    thread: int = field(default_factory=threading.get_ident)


class Setting:
    """A flag. The newest request that has not been undone holds."""

    def __init__(self, default: bool, setter: Any, *listeners: Callable[[bool], Any]) -> None:
        self.value = self.default = default
        self.setter = setter
        self.listeners = list(listeners)  # They are told each new value.
        self.requests: list[_Request] = []

    def replace(self, requests: list[_Request]) -> None:
        before, value = self.value, requests[-1].value if requests else self.default
        try:
            self._apply(requests, value, value != before)
        except KeyboardInterrupt:  # Python and the library must still agree.
            self._apply(requests, value, value != before)
            raise

    def _apply(self, requests: list[_Request], value: bool, is_new: bool) -> None:
        self.requests, self.value = requests, value
        if not is_new:
            return
        with contextlib.ExitStack() as stack:
            if torch_private.COMPLETE:  # No graph that is being recorded may see these operators.
                stack.enter_context(torch_private.without_function_modes())
                stack.enter_context(torch_private.without_modes())
            for tell in self.setter, *self.listeners:
                tell(value)


def _forget(_: bool) -> None:
    shortcuts.forget()


ENABLED = Setting(False, _ops.set_enabled)
TUNES = Setting(False, _ops.set_tunes, _forget)
ALLOWS_WINOGRAD = Setting(True, _ops.set_allows_winograd, _forget)


def _without_hidden(requests: list[_Request]) -> list[_Request]:
    """Drops each call that its thread's next one hides for good.

    That is so once the later call's switch is gone, and so can no longer become a block.
    """
    kept: list[_Request] = []
    hiding: set[int] = set()
    for request in reversed(requests):
        if request.is_block:
            hiding.clear()
        elif request.thread in hiding:
            continue
        elif request.switch() is None:
            hiding.add(request.thread)
        kept.append(request)
    return kept[::-1]


class Switch:
    """Sets a flag, as a call, a `with` block or a decorator. Blocks of threads may overlap."""

    def __init__(self, setting: Setting, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"enabled must be True or False, got {value!r}")
        self._setting, self._value = setting, value
        with lock:
            call = _Request(value, weakref.ref(self), is_block=False)
            setting.replace([*_without_hidden(setting.requests), call])

    def _without_its_call(self) -> list[_Request]:
        return [r for r in self._setting.requests if r.is_block or r.switch() is not self]

    def __enter__(self) -> None:
        with lock:
            block = _Request(self._value, weakref.ref(self), is_block=True)
            self._setting.replace([*self._without_its_call(), block])

    def __exit__(self, *_: Any) -> None:
        with lock:
            requests, thread = self._setting.requests, threading.get_ident()
            blocks = [r for r in requests if r.is_block and r.switch() is self]
            if blocks:
                block = ([r for r in blocks if r.thread == thread] or blocks)[-1]
                # The calls that its thread made inside the block end with it.
                start = requests.index(block)
                later = [r for r in requests[start + 1 :] if r.is_block or r.thread != block.thread]
                self._setting.replace(requests[:start] + later)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        with lock:
            self._setting.replace(self._without_its_call())

        @functools.wraps(function)
        def within(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        return within


class allow_winograd(Switch):
    """Allows or forbids Winograd's algorithms in the whole process, as a call or a `with` block.

    They need fewer multiplies, and round differently from a direct sum. The setting is read as each
    kernel starts, so it covers backward passes and frozen and compiled models too.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__(ALLOWS_WINOGRAD, enabled)


class tune(Switch):
    """Chooses each convolution's kernel by timing, as a call or a `with` block.

    The first call of each shape checks the likely kernels against stock and times them, which takes
    up to about 20 calls' time. Results then repeat within the process, but not across processes.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(TUNES, enabled)


STOCK, OURS = "aten", "ours"
forced = ""


def forces_ours() -> bool:
    return forced != "" and forced != STOCK


@contextlib.contextmanager
def force(candidate: str) -> Iterator[None]:
    """For tests and benchmarks: this candidate makes every call that it supports.

    It is an algorithm's name or `STOCK`. The cheapest of ours makes the other calls, and with
    `OURS` all of them.
    """
    before = forced
    _force(candidate)
    try:
        yield
    finally:
        _force(before)


def _force(candidate: str) -> None:
    global forced
    forced = candidate
    _ops.force(list(candidate.encode()))
    shortcuts.forget()
