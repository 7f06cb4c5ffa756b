"""The settings of the whole process, which the selector reads as each operator starts."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import library, shortcuts  # noqa: F401 (the first defines the operators)

_ops = torch.ops._torch_pad_ext

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a child could inherit it from a thread that it lacks.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Setting:
    """A flag. The newest of its switches that has not been undone holds."""

    def __init__(self, default: bool, *listeners: Callable[[bool], Any]) -> None:
        self.value = self.default = default
        self.listeners = list(listeners)  # They are told each new value.
        self.switches: list[Switch] = []

    def update(self) -> None:
        value = self.switches[-1]._value if self.switches else self.default
        if value != self.value:
            self.value = value
            for listener in self.listeners:
                listener(value)


def _forget(_: bool) -> None:
    shortcuts.forget()


ENABLED = Setting(False, _ops.set_enabled)
TUNES = Setting(False, _ops.set_tunes, _forget)
ALLOWS_WINOGRAD = Setting(True, _ops.set_allows_winograd, _forget)


class Switch:
    """Sets a flag, as a call or a `with` block. Blocks of several threads may overlap."""

    def __init__(self, setting: Setting, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"enabled must be True or False, got {value!r}")
        self._setting, self._value = setting, value
        self._thread, self._open = threading.get_ident(), False
        with lock:
            # Any `with` block that this call opens goes back to the newest of the earlier calls.
            earlier = setting.switches
            if earlier and not earlier[-1]._open:
                earlier[:-1] = [s for s in earlier[:-1] if not s._is_hidden_by(earlier[-1])]
            earlier.append(self)
            setting.update()

    def _is_hidden_by(self, call: "Switch") -> bool:
        switches = self._setting.switches
        between = switches[switches.index(self) : switches.index(call)]
        return self._thread == call._thread and not any(switch._open for switch in between)

    def __enter__(self) -> None:
        with lock:
            self._thread, self._open = threading.get_ident(), True
            if self not in self._setting.switches:
                self._setting.switches.append(self)
                self._setting.update()

    def __exit__(self, *_: Any) -> None:
        with lock:
            self._open, switches = False, self._setting.switches
            if self in switches:
                # The calls that this thread made inside the block end with it.
                start = switches.index(self)
                switches[start:] = [
                    s for s in switches[start + 1 :] if s._open or s._thread != self._thread
                ]
            self._setting.update()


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
