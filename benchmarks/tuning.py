"""What `tune()` costs and gains: `python -m benchmarks.tuning [layers] [MODEL ...]`.

Stock's layers run under `enable()`. A cost is the first tuned call's time, in calls of stock's.
"""

import argparse
import contextlib
import statistics
import timeit
from collections.abc import Iterator
from functools import partial

import torch

import torch_pad_ext as tpe

from . import networks
from .seeded import odd_conv_layer
from .timing import Call, geometric_mean, keep_heap_warm, race

LEAST_SECONDS = 20e-6  # On shorter calls the fixed cost of `enable()` is all that shows.


@contextlib.contextmanager
def setting(name: str) -> Iterator[None]:
    with tpe.disable() if name == "stock" else tpe.enable(), tpe.tune(name == "tuned"):
        yield


def measure(call: Call, seconds: float) -> dict[str, float]:
    """The seconds of the first tuned call, and then of each contender's."""
    first = {}
    for name in "stock", "enabled", "tuned":
        with setting(name):
            first[name] = timeit.timeit(call, number=1)
    times = race(dict.fromkeys(first, call), seconds, rounds=3, setting=setting)
    return times | {"first": first["tuned"]}


def layers(seeds: range, seconds: float) -> None:
    print("\n| Under 0.9x once tuned | Stock, us | `enable()` | Tuned |\n|---|--:|--:|--:|")
    rows = []
    for seed in seeds:
        for transposed in False, True:
            layer = odd_conv_layer(seed, transposed)
            times = measure(partial(layer.stock(), layer.tensor()), seconds)
            if (stock := times["stock"]) >= LEAST_SECONDS:
                rows.append(
                    (stock / times["enabled"], stock / times["tuned"], times["first"] / stock)
                )
                if rows[-1][1] < 0.9:
                    print(
                        f"| {layer} | {stock * 1e6:.0f} | {rows[-1][0]:.2f} | {rows[-1][1]:.2f} |"
                    )
    *speeds, costs = zip(*rows, strict=True)
    print(f"\n| {len(rows)} layers | Mean | Worst | Under 0.9x |\n|---|--:|--:|--:|")
    for name, each in zip(("`enable()`", "Tuned"), speeds, strict=True):
        slow = sum(ratio < 0.9 for ratio in each)
        print(f"| {name} | {geometric_mean(each):.2f} | {min(each):.2f} | {slow} |")
    print(f"\nTuning cost {statistics.median(costs):.0f} calls in the median.")
    print(f"It cost {max(costs):.0f} at most.")


def model(name: str, seconds: float) -> None:
    module, input = networks.build(name)
    times = measure(partial(module.eval(), input), seconds)
    cells = ", ".join(f"{each} {value * 1e3:.1f}" for each, value in times.items())
    print(f"{name}, in ms: {cells}. Tuning cost {times['first'] / times['stock']:.1f} calls.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=["layers", *networks.BUILDERS])
    parser.add_argument("--seeds", type=int, default=250, help="each gives two layers")
    parser.add_argument("--first-seed", type=int, default=10000)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each row, at least")
    options = parser.parse_args()
    keep_heap_warm()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with torch.no_grad():
        for suite in options.suites:
            layers(seeds, options.seconds) if suite == "layers" else model(suite, options.seconds)


if __name__ == "__main__":
    main()
