"""Seeded trees of modules, whose outputs `convert`, `revert`, `freeze` and copies must keep.

`python tests/support/module_trees.py MINUTES [FIRST_SEED]` tries seeds for that long.

The answer comes from a second tree built from the same seed, which this library never touches.
Every block keeps the shape of its input, so that any can follow any.
"""

import copy
import functools
import pickle
import random
import sys
import time
import types
import warnings

import subclassed
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torch_pad_ext as tpe

SIZE = 4
ACTIVATIONS = nn.ReLU6, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.GELU, nn.Sigmoid
ACTIVATIONS += nn.Tanh, nn.ELU


def crop(x):
    return x[(..., *[slice(SIZE)] * (x.dim() - 2))]


class Crop(nn.Module):
    def forward(self, x):
        return crop(x).tanh()


class Flat(nn.Module):
    """Views its layer's result, if stock's layout allows that."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x)
        return crop(y.view(-1).view(y.shape))


class Named(nn.Sequential):
    pass


class Residual(nn.Sequential):
    def forward(self, x):
        return crop(x) + crop(super().forward(x))


class Stubborn(nn.Sequential):
    """Keeps its norms in training mode."""

    def train(self, mode=True):
        super().train(mode)
        for layer in self:
            if hasattr(layer, "running_mean"):
                layer.train()
        return self


class Parent(nn.Module):
    """Uses a sequence in one of many ways."""

    USES = "whole", "first", "last", "slices", "each", "reversed", "weight", "kept"

    def __init__(self, body, use, cut):
        super().__init__()
        self.body, self.use, self.cut, self.kept = body, use, cut, []

    def keep(self, layer, inputs, output):
        self.kept.append(crop(output).clone())

    def forward(self, x):
        body, self.kept[:] = self.body, []
        if self.use in ("first", "last"):
            return crop(body[0 if self.use == "first" else -1](x)) + crop(body(x))
        if self.use == "slices":
            middle = body[: self.cut](x)
            return crop(middle) * 0.5 + crop(body[self.cut :](middle))
        if self.use in ("each", "reversed"):
            total = 0
            for layer in body if self.use == "each" else reversed(body):
                x = crop(layer(x))
                total = total + x
            return total.tanh()
        y = crop(body(x))
        if self.use == "weight":
            return y + sum(each.weight.sum().sin() for each in body if hasattr(each, "groups"))
        return y + sum(self.kept)


class Silent(Parent):
    def train(self, mode=True):
        super().train(mode)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def shift_output(layer, inputs, output):
    return output + 0.25


def scale_input(layer, inputs):
    return inputs[0] * 0.75


def around(layer, *arguments):
    return layer.inner_forward(*arguments).sin()


class Builder:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.rank = self.random.choice([1, 1, 2, 2, 3])
        self.channels = self.random.choice([2, 4, 16, 24])
        self.dtype = self.random.choice([torch.float32, torch.float64])
        self.layers, self.norms, self.blocks = [], [], []
        # Closures and scripted parts cannot be pickled.
        self.closures, self.scripts = self.chance(0.25), self.chance(0.05)
        self.computed = False
        self.model = self.block(3)
        self.input = torch.randn(2, self.channels, *[SIZE] * self.rank, dtype=self.dtype)
        if self.chance(0.3):
            self.input = self.input.movedim(1, -1).contiguous().movedim(-1, 1)

    def chance(self, probability):
        return self.random.random() < probability

    def make(self, name, *arguments, **options):
        return getattr(nn, f"{name}{self.rank}d")(*arguments, **options).to(self.dtype)

    def layer(self):
        if self.layers and self.chance(0.2):
            return self.random.choice(self.layers)
        pick, width = self.random.choice, self.channels
        options = {"groups": pick([1, 1, 2, width]), "bias": self.chance(0.6)}
        if self.chance(0.4):
            name, mixins, steps = (
                "ConvTranspose",
                subclassed.TRANSPOSED,
                (pick([3, 4]), pick([1, 2])),
            )
        else:
            name, mixins, steps = "Conv", subclassed.PLAIN, (3, 1)
            options["padding_mode"] = pick(["zeros"] * 3 + ["reflect", "replicate", "circular"])
        kind = getattr(nn, f"{name}{self.rank}d")
        if self.chance(0.3):
            kind = subclassed.subclass(pick(mixins), kind)
        layer = kind(width, width, *steps, padding=1, dtype=self.dtype, **options)
        if isinstance(layer, subclassed.Masked):
            # Its writes would reach a tied or a computed weight's sources, which `freeze` unties.
            return self.decorated(layer)
        for other in self.layers:
            weight = dict(other.named_parameters())
            weight = weight.get("weight", weight.get("weight_orig"))
            if weight is not None and weight.shape == layer.weight.shape and self.chance(0.3):
                layer.weight = weight
        # A parametrization subclasses the layer, which stock's `OwnType` does not survive either.
        if self.chance(0.3) and "OwnType" not in kind.__name__:
            self.compute_weight(layer)
        self.layers.append(layer)
        return self.decorated(layer)

    def compute_weight(self, layer):
        self.computed = True
        kind = self.random.randrange(8)
        if kind < 4:
            norms = nn.utils if kind < 2 else parametrizations
            (norms.weight_norm if kind % 2 else norms.spectral_norm)(layer)
        elif kind == 4:
            parametrize.register_parametrization(layer, "weight", Doubled())
        elif kind == 5:
            parametrizations.weight_norm(layer, dim=self.random.choice([None, 1]))
            prune.random_unstructured(layer.parametrizations.weight, "original1", 0.1)
        else:
            prune.random_unstructured(layer, "weight", 0.4)
        # The old kinds refresh `weight` only when the layer is called.
        for hook in layer.eval()._forward_pre_hooks.values():
            hook(layer, ())
        layer.train()

    def norm(self):
        if self.norms and self.chance(0.15):
            return self.random.choice(self.norms)
        options = {"affine": self.chance(0.7), "track_running_stats": self.chance(0.9)}
        norm = self.make("BatchNorm", self.channels, self.random.choice([1e-5, 0.1]), **options)
        for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
            if tensor is not None:
                nn.init.uniform_(tensor, 0.5, 2)
        self.norms.append(norm)
        return self.decorated(norm)

    def followers(self):
        """Norms and activations, some in a sequence of their own or beside idle modules."""
        modules = [self.norm() for _ in range(self.random.randrange(3))]
        if self.chance(0.6):
            inplace, slope = self.chance(0.5), self.random.choice([None, None, 0, 0.2, -1.5])
            activation = nn.ReLU(inplace) if slope is None else nn.LeakyReLU(slope, inplace)
            if self.chance(0.5):
                activation = self.random.choice(ACTIVATIONS)()
            modules.insert(len(modules) * self.chance(0.9), self.decorated(activation))
        if self.chance(0.2):
            idle = self.random.choice([nn.Identity, nn.Dropout])()
            modules.insert(self.random.randint(0, len(modules)), self.decorated(idle))
        if self.chance(0.3):
            start, kind = self.random.randint(0, 1), self.random.choice([nn.Sequential, Named])
            modules[start:] = [self.decorated(kind(*modules[start:]))]
        return modules

    def decorated(self, module):
        kind = self.random.randrange(24)
        if kind == 0:
            module.register_forward_hook(shift_output)
        elif kind == 1:
            module.register_forward_pre_hook(scale_input)
        elif kind == 2:
            module.inner_forward = module.forward
            module.forward = functools.partial(around, module)
        elif kind in (3, 4) and self.closures:
            inner = module.forward
            module.forward = lambda x: inner(x).sin()
        elif kind == 5 and self.closures:
            module.forward = types.MethodType(lambda _, x, f=module.forward: f(x).cos(), module)
        return module

    def pad(self):
        name = self.random.choice(["Zero", "Reflection", "Replication", "Circular"])
        layer = self.make(f"{name}Pad", self.random.choice([0, 1, 2]))
        return Flat(layer) if name == "Circular" else self.decorated(layer)

    def sequence(self, depth):
        children = []
        for _ in range(self.random.randint(1, 3)):
            kind = self.random.random()
            if kind < 0.55:
                children += [self.layer(), *self.followers()]
                children += [Crop()] * (children[-1] not in self.norms or len(children) > 2)
            elif kind < 0.7:
                children += [self.pad(), Crop()]
            elif depth > 0:
                children += [Crop(), self.block(depth - 1)]
        if self.scripts:
            scripted = nn.Sequential(self.make("ConvTranspose", self.channels, self.channels, 1))
            children.append(torch.jit.script(scripted))
        kind = self.random.choice([nn.Sequential] * 4 + [Named, Residual, Stubborn])
        return self.decorated(kind(*children or [self.layer(), self.norm()]))

    def block(self, depth):
        if self.blocks and self.chance(0.1):
            return self.random.choice(self.blocks)
        block = body = self.sequence(depth)
        if self.chance(0.6):
            kind, cut = self.random.choice([Parent, Silent]), self.random.randint(0, len(body))
            block = kind(body, self.random.choice(Parent.USES), cut)
            child = self.random.choice(body)
            if block.use == "kept" and not isinstance(child, torch.jit.ScriptModule):
                keep = (lambda *seen: block.keep(*seen)) if self.closures else block.keep
                child.register_forward_hook(keep)
        self.blocks.append(block)
        return block


def change_later(model, seed, writes_weights):
    """Does to a finished model what users do. Returns hooks' handles, to be removed."""
    pick = random.Random(seed)
    modules = dict(model.named_modules())
    names = sorted(
        name
        for name, module in modules.items()
        if "parametrizations" not in name and not isinstance(module, torch.jit.ScriptModule)
    )
    handles = []
    for name in pick.sample(names, min(len(names), 4)):
        module, kind = modules[name], pick.randrange(3)
        if isinstance(module, nn.Sequential):
            if kind == 0:
                module.insert(min(len(module), 1), nn.Softsign())
            elif kind == 1 and len(module) > 1:
                module[1] = nn.Softsign()
        elif kind == 0:
            handles.append(module.register_forward_hook(shift_output))
        elif getattr(module, "running_var", None) is not None:
            module.train() if kind == 1 else module.running_var.mul_(2)
        elif kind == 1 and writes_weights and hasattr(module, "groups"):
            module.weight.data[1, 0] += 0.5
        elif isinstance(module, nn.LeakyReLU):
            module.negative_slope = 0.5
        elif getattr(module, "bias", None) is not None:
            module.bias.add_(0.5)
    if pick.random() < 0.2:
        norms = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
        handles.append(
            nn.modules.module.register_module_forward_pre_hook(
                lambda module, inputs: inputs[0] + 1 if isinstance(module, norms) else None
            )
        )
    return handles


def outputs(model, tree, seed):
    """The result of every submodule, and then the model's after some changes."""
    results, x = {}, tree.input
    with torch.no_grad():
        for name, module in model.named_modules():
            if "parametrizations" not in name:
                results[name or "the model"] = module(x.clone())
        handles = change_later(model, seed, writes_weights=not tree.computed)
        try:
            results["the changed model"] = model(x.clone())
        finally:
            for handle in handles:
                handle.remove()
    return results


def spoil(model):
    """Ruins `model`, so that whatever still refers to it shows."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.detach().fill_(torch.nan)


def frozen(model):
    before = copy.deepcopy(model.state_dict())
    result = tpe.freeze(model)
    assert model.training, "the original was put in eval mode"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert result.state_dict().keys() == before.keys(), "a key was renamed"
    spoil(model)
    return result


def evaluated(model):
    model.eval()
    return model


def copied(model, duplicate):
    result = duplicate(model)
    spoil(model)
    return result


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def reloaded(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    return model


def rewrites(tree):
    yield "convert", lambda model: evaluated(tpe.convert(model))
    yield "revert", lambda model: evaluated(tpe.revert(tpe.convert(model)))
    yield "freeze", frozen
    yield "freeze twice", lambda model: copied(frozen(model), tpe.freeze)
    yield "freeze and revert", lambda model: tpe.revert(frozen(model))
    yield "freeze and reload", lambda model: reloaded(frozen(model))
    yield "freeze and copy", lambda model: copied(frozen(model), copy.deepcopy)
    if not (tree.closures or tree.scripts):
        yield "freeze and pickle", lambda model: pickled(frozen(model))
    if not (tree.closures or tree.scripts or tree.computed):
        yield "convert and pickle", lambda model: evaluated(pickled(tpe.convert(model)))


def faults(seed):
    """A line for each rewrite that changes the tree of this seed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = Builder(seed)
        expected = outputs(evaluated(tree.model), tree, seed)
        tolerance = 1e-3 if tree.dtype is torch.float32 else 1e-9
        for name, rewrite in rewrites(tree):
            try:
                actual = outputs(rewrite(Builder(seed).model), tree, seed)
                torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
            except Exception as error:
                yield f"seed {seed}, {name}: {type(error).__name__}: {' '.join(str(error).split())}"


if __name__ == "__main__":
    end = time.monotonic() + 60 * float(sys.argv[1])
    first = seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    failed = 0
    while time.monotonic() < end:
        lines = list(faults(seed))
        failed, seed = failed + bool(lines), seed + 1
        for line in lines:
            print(line[:300], flush=True)
    print(f"{failed} of {seed - first} seeds failed, from {first} to {seed - 1}")
    sys.exit(failed > 0)
