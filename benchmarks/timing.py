"""How every CPU benchmark measures."""

import ctypes
import resource
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

Call = Callable[[], object]

# The seconds in which the threads of torch, ONNX Runtime and OpenVINO stop spinning after a call.
REST = 0.03


def keep_heap_warm() -> None:
    """Stops glibc from returning memory, since page faults move stock's times up to tenfold."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)


def settle(call: Call) -> None:
    """Calls until the heap has stopped growing, which takes a training step several calls."""
    most_calls, few_pages = 6, 256
    for _ in range(most_calls):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < few_pages:
            return


def _is_far_behind(own: list[float], times: Mapping[str, list[float]]) -> bool:
    """Such a contender is timed once. Without AVX-512, stock takes seconds on a bfloat16 layer."""
    leader = next(iter(times.values()))
    return bool(own and leader) and min(own) > max(0.1, 30 * max(leader))


def race(
    contenders: Mapping[str, Call],
    seconds: float = 0.4,
    rounds: int = 5,
    rest: float = 0.0,
    setting: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> dict[str, float]:
    """The median seconds of a call of each contender.

    They take turns, so that a slow spell of the machine hits all alike. Each turn starts with an
    untimed call, and after `rest` seconds, in which another runtime's threads stop spinning. It
    runs in the `setting` of the contender's name.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    turn = seconds / rounds / len(contenders)
    for _ in range(rounds):
        for name, call in contenders.items():
            if _is_far_behind(times[name], times):
                continue
            time.sleep(rest)
            with setting(name):
                first = [timeit.timeit(call, number=1)]
                samples = first if _is_far_behind(first, times) else []
                while not samples or sum(samples) < turn:
                    start = time.perf_counter()
                    call()
                    samples.append(time.perf_counter() - start)
            times[name].append(statistics.median(samples))
    return {name: statistics.median(values) for name, values in times.items()}


def copy_of(moved_bytes: int) -> Call:
    """A clone that reads and writes this many bytes in all."""
    return torch.ones(max(moved_bytes // 8, 1)).clone


def gemm_rate() -> float:
    """The float32 FLOPs that `torch.mm` does in a second."""
    size = 1536
    matrix = torch.randn(size, size)
    return 2 * size**3 / race({"mm": lambda: matrix @ matrix})["mm"]


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)
