"""Runs the compile backend's rewrites without Inductor, and lists the calls that are left."""

import operator

import pytest
import torch

from torch_pad_ext._rewrite.compile import backend, choice

UP = "our conv_transpose"


@pytest.fixture
def pads_of_any_size(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_PADDED", 0)


def kind(node):
    """For our operators "our NAME", and "pad", "conv", "pool" or "slice" for stock's."""
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(node.target, "namespace", None) == "torch_pad_ext":
        return "our " + name.removesuffix(".default")
    if node.target is operator.getitem:
        return "slice" if isinstance(node.args[1], tuple | slice) else None
    name = name.replace("narrow", "slice")
    return next((each for each in ("pad", "conv", "pool", "slice") if each in name), None)


class Rewritten:
    """A function whose graphs are rewritten and then run eagerly."""

    def __init__(self, function, **options):
        torch.compiler.reset()
        self.graphs = []
        self.run = torch.compile(function, backend=self.keep, fullgraph=True, **options)

    def keep(self, module, inputs):
        self.graphs.append(backend.rewrite(module))
        module.graph.lint()
        return module.forward

    def calls(self):
        nodes = [node for module in self.graphs[-1].modules() for node in module.graph.nodes]
        return [kind(node) for node in nodes if node.op.startswith("call") and kind(node)]
