"""Slower ways, in public names, to what `torch_private` must still do without a private name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"


_EMPTY = torch.empty(0, device="cpu")


def is_tracing() -> bool:
    """Sizes are tensors under `torch.jit.trace`, and only there."""
    return isinstance(_EMPTY.size(0), Tensor)


class Compiler:
    """Any graph counts as exported, since each now holds only stock operators."""

    @property
    def _is_exporting_flag(self) -> bool:
        return torch.compiler.is_compiling()


class BroadcastingList:
    """TorchScript reads an annotation's source, so any subscript will do."""

    def __class_getitem__(cls, _: Any) -> None:
        return None


def any_autocast_enabled() -> bool:
    return any(torch.is_autocast_enabled(device) for device in AUTOCAST_DEVICES)


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def map_leaves(function: Any, tree: Any) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, value) for value in tree)
    return function(tree)
