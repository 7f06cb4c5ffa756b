"""Times whole models on each route, against stock, Inductor, ONNX Runtime and OpenVINO.

Run with: python -m benchmarks.models [model ...] [--routes route ...]
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from torch_pad_ext._ops import select

from . import apart, networks, routes
from .model_results import Results, draw, summarise
from .options import CAPS, hold_to
from .routes import ROUTES, stock_of
from .timing import REST, copy_of, gemm_rate, keep_heap_warm, race, settle

# Gradients get more room: a ReLU's flips where rounding moves its input across zero.
TOLERANCES = {"error": 1e-4, "gradient error": 2e-2}
COMPILED = "frozen backend", "Inductor"


def contenders_for(name: str, chosen: list[str]) -> list[str]:
    """Stock comes before the contenders that are checked against it."""
    wanted = [ROUTES[each] for each in chosen if each != "training" or name in networks.TRAINED]
    listed = (each for _, ours, peers in wanted for each in (stock_of(ours), *peers, ours))
    return list(dict.fromkeys(listed))


def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    result, wanted = (torch.cat([t.flatten() for t in each]) for each in (actual, expected))
    return float((result - wanted).double().norm() / wanted.double().norm())


@torch.no_grad()
def limit(model: nn.Module, input: Tensor) -> float:
    """The seconds of its direct FLOPs at `torch.mm`'s rate or, if longer, of moving its weights."""
    with FlopCounterMode(display=False) as counter:
        model(input)
    weights = copy_of(sum(each.nbytes for each in model.parameters()))
    return max(counter.get_total_flops() / gemm_rate(), race({"copy": weights}, 0.1)["copy"])


def measure(name: str, contenders: list[str], options: argparse.Namespace) -> Results:
    torch.compiler.reset()
    model, input = networks.build(name, options.batch)
    calls = {each: routes.prepare(each, name, model, input) for each in contenders}
    found: dict[str, dict[str, float]] = {key: {} for key in TOLERANCES}
    expected = {}
    for contender, call in calls.items():
        with routes.setting(contender):
            output, *gradients = call()
            settle(call)
        if contender == stock_of(contender):
            expected[contender] = output, gradients
            continue
        stocks = expected[stock_of(contender)]
        found["error"][contender] = relative_error([output], [stocks[0]])
        if gradients:
            found["gradient error"][contender] = relative_error(gradients, stocks[1])
    seconds = options.seconds * len(calls)
    found["seconds"] = race(calls, seconds, options.rounds, REST, routes.setting)
    if "stock" in calls:
        found["seconds"]["limit"] = limit(model, input)
    times = ", ".join(f"{each} {time * 1e3:.2f} ms" for each, time in found["seconds"].items())
    print(f"{name}: {times}", flush=True)
    return {key: {name: row} for key, row in found.items() if row}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, known = parser.add_argument, [*networks.GROUPS, *networks.BUILDERS]
    add("models", nargs="*", help=f"of {', '.join(known)}; main and backbones by default")
    add("--routes", nargs="+", choices=ROUTES, default=[*ROUTES][:5])
    add("--seconds", type=float, default=1, help="for each contender on a model, at least")
    add("--rounds", type=int, default=5, help="the turns of each contender")
    add("--memory", action="store_true", help="measure peak memory instead, in fresh processes")
    add("--compile-time", action="store_true", help="measure that instead, beside Inductor's")
    add("--batch", type=int, help="of every input but a training step's")
    add("--threads", type=int, default=torch.get_num_threads(), help="of every contender")
    add("--instruction-set", choices=select.INSTRUCTION_SETS, help=CAPS)
    add("--save", type=Path, help="write the results to this JSON file, after each model")
    add("--load", type=Path, nargs="+", default=[], help="start from these saved results")
    add("--chart", type=Path, help="draw the results into this picture")
    options = parser.parse_args()
    if unknown := set(options.models) - set(known):
        parser.error(f"models must be among {', '.join(known)}, got {', '.join(unknown)}")
    names = options.models or ([] if options.load else ["main", "backbones"])
    options.models = [each for name in names for each in networks.GROUPS.get(name, [name])]
    return options


def main() -> None:
    options = parse()
    keep_heap_warm()
    torch.set_num_threads(options.threads)
    hold_to(options.instruction_set)
    # The graphs of four contenders count against one limit for each function.
    torch._dynamo.config.recompile_limit *= 4
    results: Results = {key: {} for key in ("seconds", *TOLERANCES, "bytes", "compiling")}

    def add(more: Results) -> None:
        """A model's new row replaces its old one, so that every ratio comes from one race."""
        for key, rows in more.items():
            results[key].update(rows)
        if options.save:
            options.save.write_text(json.dumps(results, indent=1) + "\n")

    for saved in [json.loads(path.read_text()) for path in options.load]:
        add(saved)
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {select.instruction_set()}"
    )
    for name in options.models:
        contenders = contenders_for(name, options.routes)
        if options.memory:
            row = {each: apart.peak_bytes(each, name, options.batch) for each in contenders}
            add({"bytes": {name: row}})
        elif options.compile_time:
            ours, theirs = (apart.compile_seconds(each, name, options.batch) for each in COMPILED)
            add({"compiling": {name: ours | theirs}})
        elif contenders:
            add(measure(name, contenders, options))
    summarise(results)
    if options.chart:
        draw(results, options.chart)
    wrong = [
        f"{name}, {contender}: {key} {error:.1e}"
        for key, tolerance in TOLERANCES.items()
        for name, row in results[key].items()
        for contender, error in row.items()
        if not error < tolerance
    ]
    if wrong:
        raise SystemExit("\n".join(["These differ from stock:", *wrong]))


if __name__ == "__main__":
    main()
