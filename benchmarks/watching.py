"""What it costs a frozen layer to follow writes to its weight: time in each call, and memory.

Run with: python -m benchmarks.watching
"""

import torch
from torch import nn

import torch_pad_ext as tpe
from torch_pad_ext._ops import packed, watching

from .apart import resident
from .timing import race

REPEATS = 200


def time_of_the_check() -> None:
    """The layer is too small to be packed, so the watch is all that differs between the calls."""
    layer, input = tpe.freeze(nn.Conv1d(1, 1, 1)), torch.ones(1, 1, 1)
    weight, bias, unwatched = layer.weight, layer.bias, layer.weight.clone()
    arguments = False, ([1], [1], [0], [1], 1, [0])

    def with_the_check() -> None:
        for _ in range(REPEATS):
            watching.watch(weight)
            packed.convolve(input, weight, bias, arguments)

    def without() -> None:
        for _ in range(REPEATS):
            packed.convolve(input, unwatched, bias, arguments)

    def whole_call() -> None:
        for _ in range(REPEATS):
            layer(input)

    times = race({each.__name__: each for each in (with_the_check, without, whole_call)}, 1, 9)
    checked, bare, whole = (seconds / REPEATS * 1e6 for seconds in times.values())
    print(f"The check adds {checked - bare:.2f} us to a call of {whole:.1f} us")


def memory_of_the_witness() -> None:
    weight = nn.Parameter(torch.ones(2**24), requires_grad=False)
    before = resident("VmRSS")
    watching.watch(weight)
    watched = resident("VmRSS")
    weight[0] = 2
    written = resident("VmRSS")
    watching.watch(weight)
    print("MiB more for a weight of 64 MiB:")
    for when, size in ("watched", watched), ("written", written), ("next call", resident("VmRSS")):
        print(f"  {when}: {(size - before) / 2**20:.1f}")


if __name__ == "__main__":
    time_of_the_check()
    memory_of_the_witness()
