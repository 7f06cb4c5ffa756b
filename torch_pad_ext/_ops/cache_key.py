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


def of_the_backend() -> Any:
    """Within it, the caches do not serve what plain Inductor made of the same graph."""
    tag = torch.compiler.config.cache_key_tag.removesuffix("+backend").replace(_tag(), "")
    return torch.compiler.config.patch(cache_key_tag=f"{tag}{_tag()}+backend")  # type: ignore[attr-defined]
