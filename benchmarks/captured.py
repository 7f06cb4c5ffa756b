"""Times a route on a MetaTensor, a traced model and an AOTInductor package, beside a plain model.

python -m benchmarks.captured [metatensor] [traced] [package] [--models unet nnunet]
"""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe

from . import networks
from .timing import keep_heap_warm, race

# A route's name, its call on the plain model and input, and its call on the other form.
Pairs = Iterator[tuple[str, Callable[[], Tensor], Callable[[], Tensor]]]


def metatensor(model: nn.Module, input: Tensor) -> Pairs:
    from monai.data import MetaTensor

    converted = tpe.convert(copy.deepcopy(model), convolutions=True)
    routes = {"stock": model, "enable": model, "convert": converted, "freeze": tpe.freeze(model)}
    for name, each in routes.items():
        yield name, partial(each, input), partial(each, MetaTensor(input))


def traced(model: nn.Module, input: Tensor) -> Pairs:
    forms = model, torch.jit.trace(model, input, check_trace=False)
    plain, frozen = (partial(tpe.freeze(each), input) for each in forms)
    yield "freeze", plain, frozen


def package(model: nn.Module, input: Tensor) -> Pairs:
    frozen = tpe.freeze(model)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(frozen, (input,)),
            package_path=f"{folder}/model.pt2",
            inductor_configs=tpe.aoti_configs(),
        )
        loaded = torch._inductor.aoti_load_package(path)
    call = partial(loaded, input)
    yield "backend", partial(torch.compile(model, backend="torch_pad_ext"), input), call
    yield "frozen backend", partial(torch.compile(frozen, backend="torch_pad_ext"), input), call


FORMS = {form.__name__: form for form in (metatensor, traced, package)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=list(FORMS))
    parser.add_argument("--models", nargs="+", default=["unet", "nnunet"])
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_heap_warm()
    print("| Model | Form | Route | Plain ms | This form's ms | Ratio | Error |")
    print("|---|---|---|--:|--:|--:|--:|")
    for name in options.models:
        model, input = networks.build(name)
        expected = model(input)
        for form in options.forms:
            for route, plain, other in FORMS[form](model, input):
                with tpe.enable() if route == "enable" else nullcontext():
                    results = [call() for call in (plain, other) * 2]
                    error = float((results[-1] - expected).norm() / expected.norm())
                    if not error < 1e-4:
                        raise SystemExit(f"{name}, {form}, {route}: the error is {error:.1e}")
                    times = race({"plain": plain, form: other}, options.seconds, options.rounds)
                first, second = (1e3 * each for each in times.values())
                figures = f"{first:.1f} | {second:.1f} | {second / first:.2f} | {error:.0e}"
                print(f"| {name} | {form} | {route} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
