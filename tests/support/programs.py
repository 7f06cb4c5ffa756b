"""Seeded small programs, whose results through the compile backend must equal eager's.

A program is Python source. It pads and convolves, with stock's calls, ours and frozen layers. It
activates, normalises, gates, sums, slices, pools, views, copies and writes in place, may break its
graph, and returns several tensors. Its caller then writes to some inputs and results before the
backward pass. Where a gradient is recorded, all values are small integers or halves of them, so
ties are common.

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
from forcing import bands
from torch import nn

import torch_pad_ext as tpe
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
ACTIVATIONS = [
    *["{}.relu()", "F.leaky_relu({}, 0.5)", "F.leaky_relu({}, -2.0)", "F.leaky_relu({}, 0.0)"],
    *["{}.relu_()", "F.relu({}, inplace=True)", "F.leaky_relu_({}, 0.25)", "torch.relu({})"],
]
ACTIVATIONS += [
    "F.relu6({})",
    "F.hardtanh({}, -1.0, 0.5, True)",
    "{}.clamp(min=-1)",
    "{}.clamp_(0, 2)",
]
# These round, so they stand only where no gradient is recorded.
SMOOTH = [
    "F.silu({})",
    "F.silu({}, True)",
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
    "{}.tanh()",
]
SMOOTH += ["{}.sigmoid()", "F.elu({}, 0.5)", "F.hardswish({})", "F.hardsigmoid({})", "{} / 3"]
SMOOTH += ["F.group_norm({}, 1)", "F.instance_norm({})"]
SUMS = ["{} + {other}", "{other} + {}", "{}.add_({other})", "{other}.add_({})", "{} + {other}"]
SUMS += ["torch.add({}, {other}, alpha=2)", "{} + {other}[:, :1]"]
PASSES = ["F.dropout({}, 0.5, False)", "F.dropout({}, 0.0, True, True)", "{}.contiguous()"]
SCOPE = {"torch": torch, "F": F, "tpe": tpe, "inf": math.inf, "__name__": __name__}


class Program(NamedTuple):
    source: str
    inputs: dict  # A name gives values, and whether they need a gradient.
    layers: dict  # Frozen modules, by name.
    overwritten: list  # The places, among inputs and results, that the caller writes to.
    grad: bool
    dynamic: bool


def _arguments(inputs):
    """Tensors that may be written in place, and the leaves that they come from."""
    leaves = [values.clone().requires_grad_(needs) for values, needs in inputs.values()]
    return [leaf.clone() for leaf in leaves], [leaf for leaf in leaves if leaf.requires_grad]


def _function(program):
    scope = SCOPE | program.layers
    exec(program.source, scope)
    return scope["program"]


class _Writer:
    """Adds one statement at a time, and runs it to learn the shapes."""

    def __init__(self, rng):
        self.rng, self.rank = rng, rng.choice([1, 1, 1, 1, 2, 2, 2, 3])
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.inputs, self.layers, self.lines, self.values = {}, {}, [], []
        self.scope, self.trained = dict(SCOPE), rng.choice([0.75, 0.75, 0.2, 0])
        self.grad = rng.random() < 0.5
        shape = [rng.randint(1, 2), rng.randint(1, 3), *self.each(lambda: rng.randint(4, 7))]
        self.values.append(self.input(shape))

    def each(self, draw, count=1):
        return [draw() for _ in range(count * self.rank)]

    def integers(self, shape):
        return torch.randint(-2, 3, shape, generator=self.generator).double()

    def input(self, shape, constant=False):
        values = self.integers(shape)
        if len(shape) == 4 and self.rng.random() < 0.3:
            values = values.to(memory_format=torch.channels_last)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = values, self.rng.random() < self.trained and not constant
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
        if rng.random() < 0.2:
            mode = "symmetric" if mode == "circular" and rng.random() < 0.5 else mode
            return self.assign(f"tpe.pad({x}, {widths}, {mode!r}, {value})")
        return self.assign(f"F.pad({x}, {widths}, {mode!r}, {value})")

    def conv(self, x, transposed=False, kernel=None, stride=None, padding=None):
        rng, channels = self.rng, self.scope[x].shape[1]
        groups, stride = rng.choice([1, channels]), stride or rng.randint(1, 2)
        kernel = kernel or self.each(lambda: rng.randint(1, 4))
        if padding is None:
            padding = rng.choice([0, 0, 1, 2] if transposed else [0, 0, 0, 1])
        mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        if (draw := rng.random()) < 0.2:
            kind = getattr(nn, f"Conv{'Transpose' * transposed}{self.rank}d")
            options = {"groups": groups} | ({} if transposed else {"padding_mode": mode})
            return self.frozen(x, kind(channels, channels, kernel, stride, padding, **options))
        weight = self.input([channels, channels // groups, *kernel])
        bias = self.input([channels]) if rng.random() < 0.3 else None
        name = f"conv{'_transpose' * transposed}{self.rank}d"
        call = f"{name}({x}, {weight}, {bias}, {stride}, {padding}, groups={groups}"
        return self.assign(f"tpe.{call}, padding_mode={mode!r})" if draw < 0.4 else f"F.{call})")

    def frozen(self, x, layer):
        norm = getattr(nn, f"BatchNorm{self.rank}d")(layer.out_channels, eps=0.25)
        norm.running_var.fill_(3.75)
        followers = [each for each in (norm, nn.ReLU()) if self.rng.random() < 0.3]
        model = nn.Sequential(layer, *followers).double().eval()
        for parameter in model.parameters():
            parameter.data = self.integers(parameter.shape)
        name = f"m{len(self.layers)}"
        self.layers[name] = self.scope[name] = tpe.freeze(model)
        return self.assign(f"{name}({x})")

    def activation(self, x):
        """One that works in place may be a statement, whose result goes by the old name."""
        expression = self.spell(ACTIVATIONS, x)
        if "relu_" in expression and self.rng.random() < 0.5:
            self.run(expression)
            return x
        return self.assign(expression)

    def norm(self, x):
        shape = [self.scope[x].shape[1]]
        mean, spread = self.input(shape, constant=True), self.input(shape, constant=True)
        affine = [self.input(shape) if self.rng.random() < 0.7 else None for _ in range(2)]
        arguments = x, mean, f"4 ** {spread}.abs() - 0.25", *affine
        normed = self.assign(f"F.batch_norm({', '.join(map(str, arguments))}, eps=0.25)")
        if self.rng.random() < 0.15:
            self.run(f"{mean}.add_(1)")
        return normed

    def block(self, x):
        """A layer that keeps the size, with what may be fused into it, in any order."""
        rng, skip = self.rng, x
        x = self.activation(x) if rng.random() < 0.6 else x
        self.aside()
        transposed, padding = rng.random() < 0.3, 1
        if rng.random() < 0.4:
            widths = rng.choice([[1, 1], [2, 0]]) * self.rank
            x = self.assign(f"F.pad({x}, {widths}, {rng.choice(MODES)!r})")
            padding = 2 * transposed
        y = self.conv(x, transposed, [3] * self.rank, 1, padding)
        if rng.random() < 0.25:
            skip = self.conv(rng.choice([skip, skip, y]), False, [1] * self.rank, 1, 0)
        steps = [
            self.norm,
            lambda y: self.assign(self.spell(PASSES, y)),
            lambda y: self.assign(self.spell(SUMS, y).replace("{other}", skip)),
            self.activation,
        ]
        if rng.random() < 0.2:
            steps = rng.choices(steps, k=4)
        for step in steps:
            if rng.random() < 0.6:
                self.aside()
                y = step(y)
        self.values.append(y)

    def between(self, x):
        """What a run takes in between its layers."""
        rng, x = self.rng, self.conv(x, False, [1] * self.rank, 1, 0)
        for _ in range(rng.randint(1, 3)):
            channels, axes = self.scope[x].shape[1], tuple(range(2, 2 + self.rank))
            row, kind = [channels, *[1] * self.rank], rng.randrange(7)
            if kind == 0:
                squeezed = self.assign(f"{x}.mean({axes}, keepdim=True)")
                gate = self.conv(squeezed, False, [1] * self.rank, 1, 0)
                x = self.assign(rng.choice([f"{x} * {gate}", f"{gate}.expand_as({x}) * {x}"]))
            elif kind == 1:
                y = self.assign(f"{x}.movedim(1, -1)")
                if rng.random() < 0.5:
                    normed = f"F.layer_norm({y}, [{channels}], {self.input([channels])})"
                    y = self.assign(rng.choice([normed, f"{y} + {normed}"]))
                self.aside()
                y = self.assign(f"F.linear({y}, {self.input([channels, channels])})")
                x = self.assign(f"{self.activation(y)}.movedim(-1, 1)")
            elif kind == 2:
                shape = rng.choice([row, [len(self.scope[x]), *row]])
                x = self.assign(f"{x} {rng.choice('*+')} {self.input(shape)}")
            elif kind == 3:
                x = self.assign(f"F.max_pool{self.rank}d({x}, 3, {rng.randint(1, 2)}, 1)")
            elif kind == 4:
                # Dynamo may trace another layout than eager's for a join of single channels.
                settled = ".contiguous()" * (channels == 1)
                x = self.assign(f"torch.cat([{x}, {self.activation(x)}], 1){settled}")
            elif kind == 5:
                x = self.assign(f"{x} + {self.input(row)} * ({x} * {self.input(row)}).sin() ** 2")
            else:
                x = self.assign(rng.choice(["", f"{x} + "]) + self.spell(SMOOTH, x))
            self.aside()
        self.conv(x, False, [3] * self.rank, 1, 1)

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
        self.run(f"{x} += {self.conv(padded, kernel=[3] * self.rank, stride=1, padding=0)}")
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
            *[self.block] * 9,
            *[self.between] * (0 if self.grad else 12),
            self.activation,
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
    grad, dynamic = writer.grad, rng.random() < 0.1
    return Program(source, writer.inputs, writer.layers, overwritten, grad, dynamic)


def outcome(program, compile=lambda function: function):
    """The results, the inputs after the caller's writes, and the gradients."""
    arguments, leaves = _arguments(program.inputs)
    with torch.set_grad_enabled(program.grad):
        results = compile(_function(program))(*arguments)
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
    # Winograd's rounding would move results off a ReLU's corner, and so change their gradients.
    with tpe.allow_winograd(False):
        return _check(seed, stock)


def _check(seed, stock):
    program, expected = generate(seed)

    def rewritten(module, inputs):
        return torch._dynamo.lookup_backend(stock)(backend.rewrite(module), inputs)

    ours = backend.backend if stock == "inductor" else rewritten
    choices = {"FEWEST_PADDED": 0 if seed % 4 else 2**14}
    if seed % 5 == 0:  # Some layers stay stock's, as on another device.
        choices["_why_no_kernel"] = lambda conv: (
            "none" * (sum(conv.kernel) % 2 and not conv.transposed)
        )
    with mock.patch.multiple(backend.choice, **choices), bands(seed % 3):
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
