"""Runs a program under `enable()`, or with no arguments the demo."""

import os
import runpy
import sys
import types
import zipfile
from pathlib import Path

from . import enable
from ._demo import demo

USAGE = """\
usage: python -m torch_pad_ext SCRIPT [ARGS...]      run a script under enable()
       python -m torch_pad_ext -m MODULE [ARGS...]   run a module under enable()
       python -m torch_pad_ext                       check and time a U-Net"""


def run_script(path: str) -> None:
    """As `python path` does."""
    is_source = not (os.path.isdir(path) or zipfile.is_zipfile(path) or path.endswith(".pyc"))
    # Unless told not to, Python has put the working directory first for `-m`.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = [str(Path(path).resolve().parent)] if is_source else []
    if not is_source:
        runpy.run_path(path, run_name="__main__")
        return
    # `run_path` would give a relative `__file__`, and take `__main__` back before threads end.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = os.path.abspath(path)
    exec(compile(Path(path).read_bytes(), module.__file__, "exec"), vars(module))


def refuse(problem: str) -> None:
    print(f"{problem}\n{USAGE}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    first, *rest = sys.argv[1:]
    if first in ("-h", "--help"):
        print(USAGE)
    elif first == "-m" and rest:
        enable()
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first.startswith("-"):
        refuse("-m needs a module's name" if first == "-m" else f"unknown option {first!r}")
    elif not os.path.exists(first):
        refuse(f"can't open file {first!r}: it does not exist")
    else:
        enable()
        del sys.argv[0]
        run_script(first)


if __name__ == "__main__":
    main() if sys.argv[1:] else demo()
