"""Runs the compile backend's rewrites without Inductor, and lists the calls that are left."""

import logging
import operator

import pytest
import torch

from torch_pad_ext._ops import programs
from torch_pad_ext._rewrite.compile import backend, choice

UP, CONV, PROGRAM = "our conv_transpose", "our padded_conv", "our run_program"


@pytest.fixture
def pads_of_any_size(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_PADDED", 0)


@pytest.fixture
def stock_convolutions(monkeypatch):
    """As on a device for which we have no kernel."""
    monkeypatch.setattr(choice, "_why_no_kernel", lambda conv: None if conv.transposed else "none")


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "torch_pad_ext.compile")
    return lambda: [each.message for each in caplog.records if each.name == "torch_pad_ext.compile"]


def table(*rows):
    """Names each row by its line, since a lambda has no name."""
    ids = [f"line{row[0].__code__.co_firstlineno}" for row in rows]
    return pytest.mark.parametrize("function, expected", rows, ids=ids)


def kind(node):
    """For our operators "our NAME", and "pad", "conv", "pool" or "slice" for stock's."""
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(node.target, "namespace", None) in ("torch_pad_ext", "_torch_pad_ext"):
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

    def nodes(self):
        nodes = [node for module in self.graphs[-1].modules() for node in module.graph.nodes]
        return [node for node in nodes if node.op.startswith("call")]

    def programs(self):
        """The steps of each."""
        found = [node for node in self.nodes() if node.target is programs.run_program]
        return [programs.decode(*node.args) for node in found]

    def calls(self):
        return [kind(node) for node in self.nodes() if kind(node)]
