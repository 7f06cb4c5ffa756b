"""The name by which release 0.1.0's pickles of compiled modules know the backend."""

from .compile.backend import backend

__all__ = ["backend"]
