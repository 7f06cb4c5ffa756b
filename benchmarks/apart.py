"""The peak memory and the compile time of a way to run a model, each in a process of its own.

The first needs Linux and glibc.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from . import networks, routes


def resident(field: str) -> int:
    """The bytes of a field of the process's status, after the heap has returned its free pages."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _peak(contender: str, name: str, batch: int | None) -> int:
    model, input = networks.build(name, batch)
    libraries = resident("VmRSS") - sum(each.nbytes for each in model.state_dict().values())
    call = routes.prepare(contender, name, model, input)
    del model
    with routes.setting(contender):
        call()
        resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        call()
    return resident("VmHWM") - libraries


def _first_calls(contender: str, name: str, batch: int | None, cache: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    call = routes.prepare(contender, name, *networks.build(name, batch))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sum(times) - 3 * times[-1]


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context, threads = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, context, torch.set_num_threads, threads) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(contender: str, name: str, batch: int | None) -> int:
    """During a warm call: the weights, the work, and any compiler or engine that it has loaded."""
    return _in_a_new_process(_peak, contender, name, batch)


def compile_seconds(contender: str, name: str, batch: int | None) -> dict[str, float]:
    """What the first two calls take beyond a later one, with an empty cache and then with that."""
    with tempfile.TemporaryDirectory() as cache:
        return {
            f"{contender}, {state}": _in_a_new_process(_first_calls, contender, name, batch, cache)
            for state in ("cold", "warm")
        }
