"""The ways to run a whole model, and which is measured against which."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_pad_ext as tpe

from .networks import TRAINED, with_batch

# A call returns the output and, in training, the gradients of the parameters.
Step = Callable[[], list[Tensor]]


class Route(NamedTuple):
    title: str
    ours: str
    peers: tuple[str, ...]  # The fastest of them counts.


_BEST = "stock", "ONNX Runtime", "OpenVINO"
ROUTES = {
    "enable": Route("enable()", "enable", ("stock",)),
    "training": Route("enable(), a training step", "enable, training", ("stock, training",)),
    "freeze": Route("freeze", "freeze", _BEST),
    "frozen_backend": Route("The backend on a frozen model", "frozen backend", _BEST),
    "backend": Route("The backend", "backend", ("Inductor",)),
    "unguarded": Route("The same without the modules' guards", "unguarded backend", _BEST),
    "both": Route("freeze and enable()", "enable, frozen", _BEST),
}

_MODELS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "stock": lambda model: model,
    "enable": lambda model: model,
    "stock, training": lambda model: copy.deepcopy(model).train(),
    "enable, training": lambda model: copy.deepcopy(model).train(),
    "freeze": tpe.freeze,
    "enable, frozen": tpe.freeze,
    "frozen backend": lambda model: torch.compile(tpe.freeze(model), backend="torch_pad_ext"),
    "unguarded backend": lambda model: torch.compile(
        tpe.freeze(model),
        # Under the same name it would find the guarded graph in Dynamo's cache.
        backend=functools.partial(torch._dynamo.lookup_backend("torch_pad_ext")),
        options={"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe},
    ),
    "backend": lambda model: torch.compile(model, backend="torch_pad_ext"),
    "Inductor": torch.compile,
}


def stock_of(contender: str) -> str:
    """The contender whose results this one's must match."""
    return "stock, training" if contender.endswith("training") else "stock"


def setting(contender: str) -> AbstractContextManager[object]:
    return tpe.enable() if contender.startswith("enable") else nullcontext()


def prepare(contender: str, name: str, model: nn.Module, input: Tensor) -> Step:
    """The contender's call, which is to be made in its `setting`."""
    if contender not in _MODELS:
        from .engines import ENGINES, onnx_model

        run = ENGINES[contender](onnx_model(name, model, input), input)
        return lambda: [torch.as_tensor(run())]
    model = _MODELS[contender](model)
    if stock_of(contender) != "stock":
        input = with_batch(input, TRAINED[name])

    @torch.no_grad()
    def infer() -> list[Tensor]:
        return [model(input)]

    def train() -> list[Tensor]:
        output = model(input)
        loss = nn.functional.softplus(-output).mean()
        return [output.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    return infer if stock_of(contender) == "stock" else train
