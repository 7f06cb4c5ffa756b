"""Lets our operators keep packed forms of a weight, for as long as nothing writes to it.

The weight is given a copy-on-write witness, which shares its memory. Whatever asks torch for a
pointer to write through then moves the weight elsewhere, where csrc/bindings/frozen/packing.cpp
finds no forms for it. So no write can leave a form stale, in eager or in compiled code, and a
weight that is not watched only runs slower. The one hazard is a pointer that was taken before the
witness, so a weight is watched only while nothing else holds its memory.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._spec import checks
from . import library, torch_private  # noqa: F401 (the second defines the operators)

_ops = torch.ops._torch_pad_ext
_watch, _forget = torch_private.boxed(_ops.watch.default), torch_private.boxed(_ops.forget.default)
# A weight that is written before every call, as a masked layer's is, would be packed for nothing.
# So each watch that served at most one call doubles the calls until the next, up to this many.
_LONGEST_PAUSE = 1024


class _Watch:
    """An attribute of a weight's storage, so the witness and the forms last no longer than that."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.forget: Any = None
        self.pause = self.waiting = 0

    def start(self, weight: Tensor) -> None:
        storage: Any = self.storage()
        vars(storage).update(_watch=self, resize_=self.resize_)
        key = _watch(torch_private.lazy_clone(weight.detach()))
        self.forget = weakref.finalize(self, _unseen, _forget, key)
        self.forget.atexit = False

    def end(self) -> None:
        forget, self.forget = self.forget, None
        if forget is not None:
            self.pause = 0 if forget() > 1 else min(2 * self.pause + 1, _LONGEST_PAUSE)
            self.waiting = self.pause // 2

    def resize_(self, size: int) -> Any:
        """Torch can never write again to a storage that it resized while it was copy-on-write."""
        storage: Any = self.storage()
        self.end()
        storage.data_ptr()
        return UntypedStorage.resize_(storage, size)


@torch_private.hide_from_dynamo
def _unseen(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch_private.without_modes(), torch_private.without_function_modes():
        return function(*arguments)


def watch(weight: Any) -> None:
    """Watches a dense `weight` if that is safe. For a watched one, this is one comparison."""
    if type(weight) is torch.nn.Parameter and not torch_private.is_copy_on_write(weight):
        _unseen(_renew, weight)


def watch_all(weights: Sequence[Any]) -> None:
    """A whole model's call has many, which are all watched as a rule."""
    if not all(map(torch_private.is_copy_on_write, weights)):
        for weight in weights:
            watch(weight)


def watch_afresh(weight: Any) -> None:
    """The same for anything, however often it has been written."""
    if type(weight) is torch.nn.Parameter and _can_watch(weight):
        if (found := _watch_of(weight)) and not torch_private.is_copy_on_write(weight):
            found.end()
            found.pause = found.waiting = 0
        watch(weight)


def watch_own(weight: Tensor) -> None:
    """Watches any tensor that torch has just allocated, and to which no pointer is kept."""
    if _can_watch(weight) and not torch_private.is_copy_on_write(weight):
        _unseen(_Watch(weight.untyped_storage()).start, weight)


def unwatch(weight: Any) -> None:
    if isinstance(weight, Tensor) and _can_watch(weight) and (found := _watch_of(weight)):
        found.end()
        storage = weight.untyped_storage()
        storage.data_ptr()  # With the witness gone, it takes its memory back.
        del storage._watch, storage.resize_  # type: ignore[attr-defined]


def _can_watch(weight: Tensor) -> bool:
    return (
        torch_private.COMPLETE
        and torch_private.is_real(weight)
        and weight.is_cpu
        and weight.dtype in checks.KERNEL_DTYPES
        and 0 < weight.nbytes <= weight.untyped_storage().nbytes()
    )


def _watch_of(weight: Tensor) -> _Watch | None:
    return vars(weight.untyped_storage()).get("_watch")


def _renew(weight: Tensor) -> None:
    # Another holder of the tensor may be a call that is reading the old witness's memory.
    if not _can_watch(weight) or torch_private.is_held_elsewhere(weight):
        return
    if found := _watch_of(weight):
        found.end()
        if found.waiting > 0:
            found.waiting -= 1
            return
    storage = weight.untyped_storage()
    if torch_private.is_storage_shared(storage):
        return
    try:
        # It is refused for shared memory, mapped files, and memory that another library owns.
        torch_private.lazy_clone(weight.detach())
    except RuntimeError:
        return
    if not storage.resizable():
        # That of `torch.load` has no allocator, and a write would crash as it made its copy.
        old = weight.data
        with torch.inference_mode(weight.is_inference()):
            weight.data = old.clone()
        found = _Watch(weight.untyped_storage())
        if torch_private.is_held_elsewhere(
            weight
        ):  # Another thread has begun to read the old memory.
            vars(found)["kept"] = old
    (found or _Watch(storage)).start(weight)
