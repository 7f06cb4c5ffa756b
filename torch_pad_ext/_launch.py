"""`python -m torch_pad_ext PROGRAM`: starts the program afresh, with TORCH_PAD_EXT set.

Python imports the package before its `__main__`, and the package imports this first. So the program
starts before torch has been imported, which takes seconds and may pin the process to one core.
"""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from typing import NoReturn

USAGE = """\
usage: python -m torch_pad_ext SCRIPT [ARGS...]      run a script under enable()
       python -m torch_pad_ext -m MODULE [ARGS...]   run a module under enable()
       python -m torch_pad_ext                       check and time a U-Net"""


def _refuse(problem: str) -> NoReturn:
    print(f"{problem}\n{USAGE}", file=sys.stderr)
    sys.exit(2)


def launch(arguments: list[str], options: list[str]) -> NoReturn:
    """`options` are the interpreter's own."""
    first = arguments[0]
    if first in ("-h", "--help"):
        print(USAGE)
        sys.exit()
    if arguments == ["-m"]:
        _refuse("-m needs a module's name")
    if first != "-m" and first.startswith("-"):
        _refuse(f"unknown option {first!r}")
    if first != "-m" and not os.path.exists(first):
        _refuse(f"can't open file {first!r}: it does not exist")
    if not entry_points(group="torch.backends", name="torch_pad_ext"):
        _refuse("torch would not find torch_pad_ext: install it with pip")
    if (autoload := os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        _refuse(f"TORCH_DEVICE_BACKEND_AUTOLOAD must be 1 for torch to load us, got {autoload!r}")
    if os.environ.get("TORCH_PAD_EXT", "") in ("", "0"):
        os.environ["TORCH_PAD_EXT"] = "1"
    command = [sys.executable, *options, *arguments]
    if sys.platform == "win32":  # There `exec` returns to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _own_options() -> list[str] | None:
    """What stands before `-m torch_pad_ext`, if Python is about to run that with arguments."""
    options = sys.orig_argv[1 : 1 - len(sys.argv)]
    if sys.argv[:1] != ["-m"] or not options:
        return None
    if options[-1] == __package__:
        options[-2:] = [options[-2] + __package__]
    # The -m may end a run of one-letter options.
    letters, found, rest = options.pop().partition(f"m{__package__}")
    if not (found and letters.startswith("-")) or rest:
        return None
    return options if letters == "-" else [*options, letters]


if (_options := _own_options()) is not None:
    launch(sys.argv[1:], _options)
