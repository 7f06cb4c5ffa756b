"""Keeps Inductor's caches from serving a graph that another version of this package compiled.

Their keys hold the names of our operators, but not the derivatives and rewrites behind them.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from .._version import __version__


@functools.cache
def _tag() -> str:
    """The digest tells apart the builds from git that share a version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"+torch_pad_ext-{__version__}-{digest.hexdigest()[:16]}"


def add_version() -> None:
    """Call it as a graph with our operators is traced, which is before its key is made."""
    if _tag() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _tag()


class Decompositions(dict[Any, Any]):
    """A table that the version stands for. Inductor caches nothing that it cannot pickle."""

    def __reduce__(self) -> Any:
        return dict, ()
