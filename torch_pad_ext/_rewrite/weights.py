"""Turns computed weights into plain ones: weight norms, spectral norms, pruning and the like.

The layer keeps a `Recipe`, so that its state dict has the original's keys.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm

from .._ops import torch_private
from .sources import Buffers, Path, lend

State = dict[str, Any]


def _spellings(name: str) -> list[list[str]]:
    """The keys of a weight norm's magnitude and direction, as a hook and as a parametrization."""
    stems = (f"{name}_", "gv"), (f"parametrizations.{name}.original", "01")
    return [[stem + end for end in ends] for stem, ends in stems]


class Recipe:
    """What a layer's plain tensors were computed from, and its hooks for saving and loading.

    Pickles name this class and hold its attributes, so they stay for good.
    """

    def __init__(self, sources: nn.Module, hooks: list[Any], names: list[str]) -> None:
        self.sources, self.hooks, self.names = sources, hooks, names

    @torch.no_grad()
    def compute(self) -> dict[str, Tensor]:
        return self.differentiable()

    def differentiable(self) -> dict[str, Tensor]:
        sources = self.sources
        scope: Any = SimpleNamespace(training=False)
        vars(scope).update(sources.named_parameters(recurse=False, remove_duplicate=False))
        vars(scope).update(sources.named_buffers(recurse=False, remove_duplicate=False))
        for name, steps in getattr(sources, "parametrizations", {}).items():
            setattr(scope, name, steps())
        for hook in self.hooks:
            hook(scope, ())
        return {name: getattr(scope, name) for name in self.names}

    def stand_in(self, parameters: State, key: str, value: Tensor | None) -> bool:
        """Computes a layer's `parameters` with `value` for the source `key`, until that is None.

        Returns whether `key` is a source.
        """
        sources = self.sources.state_dict()
        if key not in sources or not all(name in parameters for name in self.names):
            return False
        own = {name: parameters[name] for name in self.names}
        given, plain = vars(self).get("standing", ({}, own))
        given = {k: v for k, v in (given | {key: value}).items() if v is not None}
        if not given:
            vars(self).pop("standing", None)
            parameters.update(plain)
            return True
        # The sources arrive one by one, so those that are still ours take the others' type.
        like = next((v for v in given.values() if v.is_floating_point()), plain[self.names[0]])
        tensors = {k: _cast(v, like) for k, v in sources.items() if isinstance(v, Tensor)} | given
        tensors = {f"sources.{k}": v for k, v in tensors.items()}
        parameters.update(torch.func.functional_call(_Computing(self), tensors, tie_weights=False))
        vars(self)["standing"] = given, plain
        return True

    def _follow(self, layer: Callable[[], nn.Module | None], saved: State) -> None:
        """Takes the sources from a state dict that has been written to."""
        if (module := layer()) is None:
            return
        own = torch_private.parameters_of(module)
        with torch.inference_mode(False):
            self.sources.load_state_dict(saved, strict=False, assign=True)
        for name, value in self.compute().items():
            if name in own:
                with torch.inference_mode(own[name].is_inference()), torch.no_grad():
                    own[name].copy_(value)

    def _weight_norms(self) -> dict[str, int]:
        """The axis of each tensor that is a weight norm."""
        lists = getattr(self.sources, "parametrizations", {}).items()
        axes = {name: torch_private.weight_norm_axis(steps) for name, steps in lists}
        axes |= {hook.name: hook.dim for hook in self.hooks if isinstance(hook, WeightNorm)}
        return {name: dim for name, dim in axes.items() if dim is not None and name in self.names}

    def save(self, layer: nn.Module, state: State, prefix: str, _: Any) -> None:
        """Puts the sources in the place of the plain tensors, which may have been written since."""
        if not all(prefix + name in state for name in self.names):
            return
        saved, norms = self.sources.state_dict(), self._weight_norms()
        for name, computed in self.compute().items():
            value = state[prefix + name]
            if _is_close(value, computed):
                continue
            keys = [keys for keys in _spellings(name) if name in norms and {*keys} <= saved.keys()]
            if not keys:
                warnings.warn(
                    f"{prefix + name} has been changed since freeze computed it, so it is saved "
                    "under that key, which only a frozen model loads",
                    stacklevel=2,
                )
                return
            magnitude = torch.norm_except_dim(value.detach(), 2, norms[name])
            direction = torch.where(magnitude == 0, 1, value.detach())
            saved.update(zip(keys[0], (magnitude, direction), strict=True))
        like = [state.pop(prefix + name) for name in self.names][-1]
        written = functools.partial(self._follow, weakref.ref(layer), saved)
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            for key, value in saved.items():
                if isinstance(value, Tensor) and not value.is_meta:
                    value = saved[key] = _cast(
                        value.clone() if value.is_inference() else value, like
                    )
                is_lent = type(value) is Tensor and torch_private.is_plain_eager((value,))
                state[prefix + key] = lend(value, written) if is_lent else value

    def __call__(self, layer: nn.Module, state: State, prefix: str, *rest: Any) -> None:
        """Before loading, computes the plain tensors from the sources in `state`."""
        own, (missing, _, errors) = torch_private.parameters_of(layer), rest[-3:]
        if not all(name in own for name in self.names):
            return
        keys = list(self.sources.state_dict())
        for name in self._weight_norms():
            for pair in zip(*_spellings(name), strict=True):
                for ours, other in pair, pair[::-1]:
                    if ours in keys and prefix + other in state:
                        state[prefix + ours] = state.pop(prefix + other)
        given = {key: state.pop(prefix + key) for key in keys if prefix + key in state}
        if not given and all(prefix + name in state for name in self.names):
            return
        missing += [prefix + key for key in keys if key not in given]
        if given:
            # The caller's tensors stay the caller's, and so does a source that another layer has.
            copies = {
                k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in given.items()
            }
            try:
                self.sources.load_state_dict(copies, strict=False, assign=True)
            except RuntimeError as error:
                errors.append(f"in {prefix}{self.names[0]}: {error}")
        values = self.compute() if given else own
        for name in self.names:
            state.setdefault(prefix + name, values[name])


class _Computing(nn.Module):
    """A recipe as a module, which `functional_call` can give other sources."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.sources, self.forward = recipe.sources, recipe.differentiable


def _cast(source: Tensor, like: Tensor) -> Tensor:
    return source.to(like.device, like.dtype) if source.is_floating_point() else source


def _is_close(value: Tensor, computed: Tensor) -> bool:
    """Whether they differ by no more than computing it again, or casting it, could explain."""
    if value.is_meta or computed.is_meta or value.shape != computed.shape:
        return value.is_meta
    inexact = [each.dtype for each in (value, computed) if each.is_floating_point()]
    rounding = 4 * max([torch.finfo(dtype).eps for dtype in inexact], default=0)
    return torch.allclose(value, computed.to(value), rounding, 0, equal_nan=True)


class Loader:
    """What the layers in format 1 and 2 pickles have in a `Recipe`'s place. They kept no sources.

    `dim` is the axis of a weight norm, and None for anything else.
    """

    name: str
    sources: list[str]
    dim: int | None

    def __call__(self, _: nn.Module, state: State, prefix: str, *rest: Any) -> None:
        name, errors = self.name, rest[-1]
        for g, v in [] if self.dim is None else _spellings(name):
            if prefix + g in state and prefix + v in state:
                parts = state.pop(prefix + v), state.pop(prefix + g)
                state[prefix + name] = torch_private.weight_norm(*parts, self.dim)
        found = [prefix + source for source in self.sources if prefix + source in state]
        if found:
            errors.append(
                f"freeze has made {prefix + name} a plain weight, which cannot take {found}: "
                "load, then freeze"
            )


def make_plain(layer: Any) -> None:
    """Stores each computed tensor of `layer`, in place of what it is computed from.

    A tensor may be computed from another such, so the innermost go first: call this for children
    before their parent. One that is still in training mode may change at each call, and stays.
    """
    before_forward = torch_private.weight_hooks(layer)[0]
    kinds = WeightNorm, SpectralNorm, prune.BasePruningMethod
    hooks = {key: hook for key, hook in reversed(before_forward.items()) if isinstance(hook, kinds)}
    is_parametrized = parametrize.is_parametrized(layer)
    if is_parametrized and any(part.training for part in layer.parametrizations.modules()):
        return
    made_of = dict(map(_sources_of, hooks.values()))
    if None in made_of or (layer.training and SpectralNorm in map(type, hooks.values())):
        return
    _drop_hooks(layer, _serves_a_norm)
    if not (hooks or is_parametrized):
        return

    sources, names = nn.Module(), [*made_of]
    if is_parametrized:
        # `remove_parametrizations` would edit the generated class, which the original shares.
        sources.parametrizations = layer.parametrizations
        names += layer.parametrizations
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
    used = [source for each in made_of.values() for source in each]
    for name, tensor in [*torch_private.parameters_of(layer).items()]:
        if name in used:
            sources.register_parameter(name, tensor.requires_grad_(False))
    for name, tensor in layer.named_buffers(recurse=False, remove_duplicate=False):
        if name in used:
            sources.register_buffer(name, tensor)
    for name in {*names, *used}:
        if hasattr(layer, name):
            delattr(layer, name)
    for key in hooks:
        del before_forward[key]

    names = [name for name in names if name not in used]
    recipe = Recipe(sources.requires_grad_(False), [*hooks.values()], names)
    for name, value in recipe.compute().items():
        setattr(layer, name, nn.Parameter(value, requires_grad=False))
    if is_parametrized:
        parameters = torch_private.parameters_of(layer)
        vars(layer)["parametrizations"] = Path(recipe, parameters, "parametrizations")
    layer.register_load_state_dict_pre_hook(recipe)
    layer.register_state_dict_post_hook(functools.partial(Recipe.save, recipe))


def refuse_sources(layer: nn.Module) -> None:
    """For a layer that keeps its class, and so cannot follow the sources that its hooks read."""
    hooks = map(torch_private.bare_hook, torch_private.weight_hooks(layer)[2].values())
    keys = [key for each in hooks if isinstance(each, Recipe) for key in each.sources.state_dict()]
    if refused := frozenset(key for key in keys if "." not in key):
        buffers = Buffers(torch_private.buffers_of(layer))
        buffers.refused = refused
        torch_private.set_buffers(layer, buffers)


def forget_sources(layer: nn.Module) -> None:
    """Removes our hooks, so that a pickle of `layer` no longer needs this library."""
    if isinstance(vars(layer).get("parametrizations"), Path):
        del vars(layer)["parametrizations"]
    if isinstance(buffers := torch_private.buffers_of(layer), Buffers):
        torch_private.set_buffers(layer, dict(buffers))
    _drop_hooks(
        layer,
        lambda hook: isinstance(hook, Loader | Recipe) or getattr(hook, "func", 0) is Recipe.save,
    )


def _sources_of(hook: Any) -> tuple[Any, list[str]]:
    """The name of the tensor that `hook` computes, and those that it reads."""
    if isinstance(hook, WeightNorm):
        name, ends = hook.name, ["g", "v"]
    elif isinstance(hook, SpectralNorm):
        name, ends = hook.name, ["orig", "u", "v"]
    else:
        name, ends = torch_private.pruned_name(hook), ["orig", "mask"]  # type: ignore[assignment]
    return name, [f"{name}_{end}" for end in ends]


def _serves_a_norm(hook: Any) -> bool:
    spectral = isinstance(hook, SpectralNormLoadStateDictPreHook | SpectralNormStateDictHook)
    return spectral or torch_private.is_weight_norm_loader(hook)


def _drop_hooks(layer: nn.Module, unwanted: Any) -> None:
    for hooks in torch_private.weight_hooks(layer)[1:]:
        for key, hook in list(hooks.items()):
            if unwanted(torch_private.bare_hook(hook)):
                del hooks[key]
