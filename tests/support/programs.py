"""Seeded small programs, whose results through the compile backend must equal eager's.

A program is Python source. It pads, convolves, slices, pools, views, copies and writes in place,
may break its graph, and returns several tensors. Its caller then writes to some inputs and results
before the backward pass. All values are small integers or halves of them, so ties are common.

Run with: python tests/support/programs.py --minutes 20
"""

import argparse
import contextlib
import itertools
import math
import random
import sys
import time
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from torch_pad_ext._rewrite.compile import backend

MODES = ["constant", "constant", "constant", "reflect", "replicate", "replicate", "circular"]
VIEWS = [
    *["{}[:1]", "{}[:, :1]", "{}.transpose(-1, -2)", "{}.detach()", "{}.view_as({})", "{}[...]"],
    *["{}.unsqueeze(2).squeeze(2)", "{}.split(1)[0]", "{}[..., ::2]"],
]
COPIES = [
    *["{}.contiguous()", "{}.contiguous()", "{}.clone()", "{}.flatten(1).view_as({})", "{} * 1"],
    *["{}.reshape(-1).view_as({})", "{}.to(torch.float64)", "{}.relu()", "{} * 2", "{}.abs()"],
    *["{}.to(memory_format=torch.contiguous_format)", "{}.flatten(0, 1).view_as({})", "{} + {}"],
]
WRITES = [
    *["{}.relu_()", "{}.mul_(2)", "{}.add_(1)", "{}[..., 0] = 3", "{} += 1", "{}[0].neg_()"],
    *["F.relu({}, True)", "F.hardtanh({}, inplace=True)", "torch.ops.aten.neg_.default({})"],
    *["with torch.no_grad(): {}.sub_(1)", "{}.transpose_(-1, -2)", "{}.detach().mul_(2)"],
]


class Program(NamedTuple):
    source: str
    inputs: dict  # A name gives values, and whether they need a gradient.
    overwritten: list  # The places, among inputs and results, that the caller writes to.
    grad: bool
    dynamic: bool


def _arguments(inputs):
    """Tensors that may be written in place, and the leaves that they come from."""
    leaves = [values.clone().requires_grad_(needs) for values, needs in inputs.values()]
    return [leaf.clone() for leaf in leaves], [leaf for leaf in leaves if leaf.requires_grad]


def _function(source):
    scope = {"torch": torch, "F": F, "inf": math.inf, "__name__": __name__}
    exec(source, scope)
    return scope["program"]


class _Writer:
    """Adds one statement at a time, and runs it to learn the shapes."""

    def __init__(self, rng):
        self.rng, self.rank = rng, rng.choice([1, 1, 2])
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.inputs, self.lines, self.values = {}, [], []
        self.scope = {"torch": torch, "F": F, "inf": math.inf}
        shape = [rng.randint(1, 2), rng.randint(1, 3), *self.each(lambda: rng.randint(4, 7))]
        self.values.append(self.input(shape))

    def each(self, draw, count=1):
        return [draw() for _ in range(count * self.rank)]

    def input(self, shape):
        values = torch.randint(-2, 3, shape, generator=self.generator).double()
        if len(shape) == 4 and self.rng.random() < 0.3:
            values = values.to(memory_format=torch.channels_last)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = values, self.rng.random() < 0.75
        self.scope[name] = values.clone()
        return name

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        self.run(f"{name} = {expression}")
        self.values.append(name)
        return name

    def recent(self):
        return self.values[max(-1 - int(self.rng.expovariate(0.8)), -len(self.values))]

    def pad(self, x, mode=None, value=None):
        rng, mode = self.rng, mode or self.rng.choice(MODES)
        widths = self.each(lambda: rng.choice([1, 1, 1, 2, 2, 0, -1]), 2)
        widths = widths if rng.random() < 0.4 and value is None else widths[:1] * len(widths)
        value = value or (rng.choice([0, 0, 0, 0, 2]) if mode == "constant" else None)
        return self.assign(f"F.pad({x}, {widths}, {mode!r}, {value})")

    def conv(self, x, transposed=False, kernel=None, stride=None):
        rng, channels = self.rng, self.scope[x].shape[1]
        groups, stride = rng.choice([1, channels]), stride or rng.randint(1, 2)
        kernel = kernel or self.each(lambda: rng.randint(1, 4))
        weight = self.input([channels, channels // groups, *kernel])
        bias = self.input([channels]) if rng.random() < 0.3 else None
        name = f"F.conv{'_transpose' * transposed}{self.rank}d"
        padding = rng.choice([0, 0, 1, 2]) if transposed else 0
        return self.assign(f"{name}({x}, {weight}, {bias}, {stride}, {padding}, groups={groups})")

    def slice(self, x):
        cuts = self.each(lambda: f"{self.rng.randint(0, 3)}:{-self.rng.randint(0, 3) or ''}")
        return self.assign(f"{x}[..., {', '.join(cuts)}]")

    def spell(self, forms, x):
        return self.rng.choice(forms).replace("{}", x)

    def aside(self):
        """Sometimes a statement that stands between the calls of a fold, or follows them."""
        draw = self.rng.random()
        if draw < 0.15:
            self.run(self.spell(WRITES, self.recent()))
        elif draw < 0.2:
            self.assign(self.spell(VIEWS, self.recent()))
        elif draw < 0.24:
            self.run("torch._dynamo.graph_break()")

    def padded(self, x, *arguments):
        x = self.pad(x, *arguments)
        self.aside()
        return x

    def upsample(self, x):
        y = self.conv(self.padded(x) if self.rng.random() < 0.6 else x, transposed=True)
        for _ in range(self.rng.choice([1, 1, 1, 2])):
            y = self.slice(self.assign(f"2 * {y}") if self.rng.random() < 0.3 else y)
        if self.rng.random() < 0.7:
            copy = self.assign(self.spell(COPIES, y))
            if self.rng.random() < 0.5:
                self.run(self.spell(WRITES, self.rng.choice([y, copy])))
                self.assign(f"{y} + {copy}")

    def residual(self, x):
        padded = self.assign(f"F.pad({x}, {[1, 1] * self.rank})")
        self.run(f"{x} += {self.conv(padded, kernel=[3] * self.rank, stride=1)}")
        self.values.append(x)

    def pool(self, x):
        options = f"{self.rng.choice([2, 4])}, {self.rng.randint(1, 2)}"
        if self.rng.random() < 0.5:
            self.assign(f"F.avg_pool{self.rank}d({self.padded(x, 'constant', '0')}, {options})")
            return
        masked = self.assign(f"{x} + torch.where({x} < 1, -inf, 0.0)")
        padded = self.padded(masked, "constant", "-inf")
        pooled = self.assign(f"F.max_pool{self.rank}d({padded}, {options})")
        # The infinities go no further, but their gradients pass.
        self.assign(f"{pooled}.clone()")
        self.run(f"with torch.no_grad(): {self.values[-1]}.clamp_(min=-3)")
        del self.values[self.values.index(padded) - 1 : -1]

    def flat_crop(self, x):
        """Ends within a channel, so a fused loop over it does not divide evenly."""
        scale = self.input([self.scope[x].shape[1], *[1] * self.rank])
        flat = f"({x} * {scale}).flatten(1)[:, {'None, ' * self.rank}]"
        self.assign(f"F.pad({flat}, [0, {-self.rng.randint(1, 5)}])")

    def step(self):
        steps = [
            *[self.upsample] * 4,
            *[self.pool, self.pool, self.residual, self.slice, self.pad, self.flat_crop],
            *[lambda x: self.conv(self.padded(x))] * 2,
            *[lambda x: self.assign(self.spell(COPIES + VIEWS, x))] * 2,
            lambda x: self.pad(self.padded(x)),
        ]
        self.rng.choice(steps)(self.recent())
        self.aside()


def _draw(rng):
    writer = _Writer(rng)
    if rng.random() < 0.5:
        writer.assign("x0 * 2")
    for _ in range(rng.randint(1, 4)):
        writer.step()
    results = [writer.values[-1], *rng.choices(writer.values, k=rng.choice([0, 0, 1, 2]))]
    if not all(0 < writer.scope[name].numel() < 5000 for name in writer.values):
        raise RuntimeError("a tensor is empty or large")
    lines = [*writer.lines, f"return {', '.join(results)},"]
    source = "\n    ".join([f"def program({', '.join(writer.inputs)}):", *lines])
    places = [0, *range(len(writer.inputs), len(writer.inputs) + len(results))]
    overwritten = [place for place in places if rng.random() < 0.25]
    return Program(source, writer.inputs, overwritten, rng.random() < 0.7, rng.random() < 0.1)


def outcome(program, compile=lambda function: function):
    """The results, the inputs after the caller's writes, and the gradients."""
    arguments, leaves = _arguments(program.inputs)
    with torch.set_grad_enabled(program.grad):
        results = compile(_function(program.source))(*arguments)
    seen = {"results": [each.detach().clone() for each in results]}
    tensors, generator = [*arguments, *results], torch.Generator().manual_seed(0)
    weights = [torch.randint(1, 4, each.shape, generator=generator) for each in results]
    loss = sum((each * weight).sum() for each, weight in zip(results, weights, strict=True))
    for place in program.overwritten:
        tensors[place].detach().contiguous().add_(1)
    seen["after the caller's writes"] = [each.detach().clone() for each in tensors]
    if loss.requires_grad:
        found = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    else:
        found = [torch.zeros_like(leaf) for leaf in leaves]
    return seen | {"gradients": list(found)}


def generate(seed):
    """The first program of this seed that eager PyTorch runs, and its outcome."""
    rng = random.Random(seed)
    while True:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            program = _draw(rng)
            expected = outcome(program)
            if all(each.isfinite().all() for group in expected.values() for each in group):
                return program, expected


def _difference(program, expected, compiler):
    torch.compiler.reset()
    try:
        found = outcome(
            program, lambda f: torch.compile(f, backend=compiler, dynamic=program.dynamic)
        )
        for stage in expected:
            torch.testing.assert_close({stage: found[stage]}, {stage: expected[stage]})
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def check(seed, stock="aot_eager"):
    """Returns "same", or "stock differs" where `stock` alone is not eager either, or raises."""
    program, expected = generate(seed)

    def rewritten(module, inputs):
        return torch._dynamo.lookup_backend(stock)(backend.rewrite(module), inputs)

    ours = backend.backend if stock == "inductor" else rewritten
    with mock.patch.object(backend.choice, "FEWEST_PADDED", 0 if seed % 4 else 2**14):
        difference = _difference(program, expected, ours)
    if difference is None:
        return "same"
    # Stock's Inductor miscompiles a flat crop, which is no excuse for the backend.
    excuse = "aot_eager" if stock == "inductor" and "flatten(1)[" in program.source else stock
    if _difference(program, expected, excuse):
        return "stock differs"
    settings = program._replace(source="", inputs={k: v[1] for k, v in program.inputs.items()})
    raise AssertionError(f"seed {seed}, {stock}\n{program.source}\n{settings}\n{difference[:600]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--inductor", type=int, default=100, help="one seed in so many, or 0")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    end, counts = time.monotonic() + 60 * options.minutes, {}
    for seed in itertools.count(options.seed):
        stock = "aot_eager" if seed % 3 else "eager"
        if options.inductor and seed % options.inductor == options.inductor - 1:
            stock = "inductor"
        try:
            verdict = check(seed, stock)
        except AssertionError as error:
            verdict = "FAILED"
            print(error, end="\n\n", flush=True)
        counts[stock, verdict] = counts.get((stock, verdict), 0) + 1
        if time.monotonic() > end:
            break
    print(f"seeds {options.seed} to {seed}: {dict(sorted(counts.items()))}")
    return any(verdict == "FAILED" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
