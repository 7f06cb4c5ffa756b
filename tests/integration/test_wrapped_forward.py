"""`convert`, `revert` and `freeze` under the hooks of diffusers and accelerate.

Both replace `forward` on the instance, with a wrapper that holds the old method.
"""

import copy
import pickle

import accelerate
import pytest
import torch
from accelerate import hooks
from diffusers.hooks import (
    HookRegistry,
    ModelHook,
    apply_group_offloading,
    apply_layerwise_casting,
)
from released_models import image, norm, up
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import torch_pad_ext as tpe

CPU = torch.device("cpu")


class DiffusersSine(ModelHook):
    def post_forward(self, module, output):
        return output.sin()


class AccelerateSine(hooks.ModelHook):
    def post_forward(self, module, output):
        return output.sin()


def diffusers_hooks(model):
    for module in model.modules():
        for name in "first", "second":
            registry = HookRegistry.check_if_exists_or_initialize(module)
            registry.register_hook(DiffusersSine(), name)


def accelerate_hooks(model):
    for module in model.modules():
        hooks.add_hook_to_module(module, AccelerateSine())


def accelerate_hooks_removed(model):
    accelerate_hooks(model)
    hooks.remove_hook_from_module(model, recurse=True)


WRAPPERS = [
    diffusers_hooks,
    accelerate_hooks,
    accelerate_hooks_removed,
    lambda model: accelerate.cpu_offload(model, CPU),
    lambda model: apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32),
    lambda model: apply_group_offloading(model, CPU, CPU, offload_type="leaf_level"),
]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.ReflectionPad2d(1), up(), norm(2), up())


def run(model, x):
    """The output, and the names of our operators that made it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = model(x)
    return output, [event.name for event in profile.events() if "torch_pad_ext::" in event.name]


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS)
@torch.no_grad()
def test_convert_and_revert_reach_inside_a_wrapper(wrap, convert_first):
    stock, model, x = build().eval(), build().eval(), image()
    wrap(stock)
    wrap(tpe.convert(model) if convert_first else model)
    output, ours = run(tpe.convert(model), x)
    assert_close(output, stock(x))
    assert "torch_pad_ext::pad" in ours and "torch_pad_ext::conv_transpose" in ours
    output, ours = run(tpe.revert(model), x)
    assert torch.equal(output, stock(x)) and ours == []


@pytest.mark.parametrize("wrap", WRAPPERS)
@torch.no_grad()
def test_a_frozen_copy_runs_its_own_layers(wrap):
    stock, model, x = build().eval(), build(), image()
    wrap(stock)
    wrap(model)
    frozen = tpe.freeze(model)
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    for _ in range(2):
        assert_close(frozen(x), stock(x))
    assert_close(tpe.revert(frozen)(x), stock(x))


@pytest.mark.parametrize("wrap", WRAPPERS[:-1])  # Torch cannot copy the last one's hooks.
@torch.no_grad()
def test_a_copy_of_a_frozen_model_runs_its_own_layers(wrap):
    stock, model, x = build().eval(), build(), image()
    wrap(stock)
    wrap(model)
    frozen = tpe.freeze(model)
    copied = copy.deepcopy(frozen)
    for parameter in frozen.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert_close(copied(x), stock(x))


def test_hooks_can_be_removed_from_a_frozen_copy():
    model, x = build(), image()
    diffusers_hooks(model)
    frozen = tpe.freeze(model)
    for name in "first", "second":
        frozen._diffusers_hook.remove_hook(name)
    assert_close(frozen(x), build().eval()(x))


def test_an_offloaded_weight_norm_stays():
    model, x = nn.Sequential(parametrizations.weight_norm(up())), image()
    expected = model(x)
    accelerate.cpu_offload(model, CPU, preload_module_classes=["ParametrizedConvTranspose2d"])
    assert_close(tpe.freeze(model)(x), expected)


def test_a_method_kept_from_before_revert_still_works():
    layer, x = tpe.convert(up()), image()
    forward, expected = layer.forward, layer(x)
    assert_close(pickle.loads(pickle.dumps(tpe.revert(layer)))(x), expected)
    assert_close(forward(x), expected)
