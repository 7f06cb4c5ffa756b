"""The peak memory of a way to run a model, in a process of its own. It needs Linux and glibc."""

import ctypes
import gc
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import networks, routes


def _resident(field: str) -> int:
    """The bytes of a field of the process's status, after the heap has returned its free pages."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _peak(contender: str, name: str) -> int:
    model, input = networks.build(name)
    libraries = _resident("VmRSS") - sum(each.nbytes for each in model.state_dict().values())
    call = routes.prepare(contender, name, model, input)
    del model
    with routes.setting(contender):
        call()
        _resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        call()
    return _resident("VmHWM") - libraries


def peak_bytes(contender: str, name: str) -> int:
    """During a warm call: the weights, the work, and any compiler or engine that it has loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, contender, name).result()
