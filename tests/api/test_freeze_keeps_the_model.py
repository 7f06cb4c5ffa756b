"""`freeze` changes what no submodule returns, whatever the model does with its layers."""

import copy
import io
import pickle

import module_trees
import pytest
import torch
from calls import Calls
from released_models import Parent, image, norm, up
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import torch_pad_ext as tpe

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def pair(kind=nn.Sequential):
    return kind(up(), norm(2))


def operators(model, x):
    with Calls() as calls:
        model(x)
    return " ".join(calls.names)


def saved_and_loaded(model, **options):
    file = io.BytesIO()
    torch.save(model, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [lambda model: model, copy.deepcopy, saved_and_loaded, tpe.freeze]


@pytest.mark.parametrize("seed", range(20))
def test_a_random_tree_of_modules_keeps_its_outputs(seed):
    assert list(module_trees.faults(seed)) == []


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("kind", [nn.Sequential, module_trees.Named])
def test_a_sequence_fuses_and_leaves_its_children_whole(kind, duplicate):
    model, x = pair(kind).eval(), image()
    frozen = duplicate(tpe.freeze(model))
    assert isinstance(frozen, kind) and type(frozen).__name__ == kind.__name__
    assert "batch_norm" not in operators(frozen, x) + operators(frozen[:2], x)
    for index in 0, 1, slice(1), slice(1, None), slice(None):
        assert_close(frozen[index](x), model[index](x))
    assert_close(frozen.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert type(tpe.revert(frozen)) is kind and b"torch_pad_ext" not in pickle.dumps(frozen)


CHANGES = {
    "hook on the layer": lambda m: m[0].register_forward_hook(module_trees.shift_output),
    "hook before the norm": lambda m: m[1].register_forward_pre_hook(module_trees.scale_input),
    "wrapped norm": lambda m: setattr(m[1], "forward", torch.sin),
    "train": lambda m: m.train(),
    "new statistics": lambda m: (m.train()(torch.ones(2, 2, 3, 3)), m.eval()),
    "no statistics": lambda m: vars(m[1]).update(running_mean=None, running_var=None),
    "eps": lambda m: setattr(m[1], "eps", 0.5),
    "insert": lambda m: m.insert(1, nn.Tanh()),
    "delete": lambda m: m.pop(1),
    "pruned norm": lambda m: prune.l1_unstructured(m[1], "weight", 1),
    "weight norm": lambda m: parametrizations.weight_norm(m[0]),
    "channels-last": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_sequence_follows_later_changes(change):
    model, x = pair().eval(), image()
    frozen = tpe.freeze(model)
    frozen(x)
    for each in model, frozen:
        CHANGES[change](each)
    assert_close(frozen(x), model(x))


def test_a_global_hook_sees_every_child():
    frozen, seen = tpe.freeze(pair()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        frozen(image())
    assert seen == [*frozen, frozen]


def test_a_norm_keeps_its_own_reading_of_the_axes():
    after = nn.BatchNorm1d(3)
    nn.init.uniform_(after.running_mean)
    model, x = nn.Sequential(nn.ConvTranspose1d(2, 3, 2), after).eval(), torch.randn(2, 2)
    assert_close(tpe.freeze(model)(x), model(x))  # Without a batch, its features are positions.
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        tpe.freeze(nn.Sequential(up(), nn.BatchNorm1d(2)))(image())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_sequence_fuses_in_every_dtype(dtype):
    model, x = pair().eval().to(dtype), image().to(dtype)
    frozen, error = tpe.freeze(model), 8 * torch.finfo(dtype).eps
    assert "batch_norm" not in operators(frozen, x) and frozen(x).dtype == dtype
    assert_close(frozen(x).double(), model.double()(x.double()), rtol=error, atol=error)


def test_a_sequence_still_differentiates_and_is_captured():
    torch.compiler.reset()
    model, x = pair().eval(), image()
    frozen, expected = tpe.freeze(model), model(x)
    assert_close(*(torch.func.grad(lambda x, m=m: m(x).square().sum())(x) for m in (frozen, model)))
    frozen[1].requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), m[1].weight) for m in (frozen, model)))
    frozen.requires_grad_(False)
    for captured in (
        torch.compile(frozen, backend="aot_eager", fullgraph=True),
        torch.export.export(frozen, (x,)).module(),
        torch.fx.symbolic_trace(frozen),
        torch.jit.script(frozen),
        torch.jit.trace(frozen, x),
    ):
        assert_close(captured(x), expected)


def test_unusual_train_methods():
    x = image()
    for model in pair(module_trees.Stubborn), module_trees.Silent(pair(), "first", 0):
        frozen = tpe.freeze(model)
        model.eval()
        assert_close(frozen(x), model(x))
        assert_close(frozen.state_dict(), model.state_dict())


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_parents_hook_writes_to_that_parent(duplicate):
    model, x = Parent(), image()
    expected = model(x)  # It leaves a tensor that `deepcopy` refuses.
    assert_close(duplicate(tpe.freeze(model))(x), expected)


def test_closures_follow_the_copy_and_keep_what_is_outside_it():
    model, x, seen = pair(), image(), []
    model.kept = []
    keep = model.kept.append
    model[0].register_forward_hook(lambda layer, _, y: keep(y) or seen.append(model))
    frozen = tpe.freeze(model)
    frozen(x)
    assert (len(frozen.kept), len(model.kept), seen) == (1, 0, [frozen])
    model(x)
    assert (len(frozen.kept), len(model.kept), seen) == (1, 1, [frozen, model])


@pytest.mark.parametrize("duplicate", COPIES)
def test_tied_weights_stay_tied(duplicate):
    model, x = nn.Sequential(up(), norm(2), up(), up()).eval(), image()
    model[2].weight = model[3].weight = model[0].weight
    prune.l1_unstructured(model[3], "weight", 0.5)
    frozen = duplicate(tpe.freeze(model))
    assert frozen[0].weight is frozen[2].weight
    assert_close(frozen(x), model(x))


WEIGHT_NORMS = [nn.utils.weight_norm, parametrizations.weight_norm]
OTHERS = [
    nn.utils.spectral_norm,
    parametrizations.spectral_norm,
    lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.1),
    lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    lambda layer: parametrizations.spectral_norm(parametrizations.weight_norm(layer)),
]


def computed(wrap):
    model = nn.Sequential(wrap(up()), norm(2), wrap(nn.Conv2d(2, 3, 2))).eval()
    model(image())  # Stacked hooks give their weight from the second call on.
    return model


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("wrap", WEIGHT_NORMS + OTHERS)
def test_computed_weights_are_saved_and_loaded_plain(wrap, duplicate):
    model, x = computed(wrap), image()
    frozen, other = duplicate(tpe.freeze(model)), duplicate(tpe.freeze(computed(wrap)))
    other.load_state_dict(frozen.state_dict())
    assert_close(other(x), model(x))
    assert b"torch_pad_ext" not in pickle.dumps(tpe.revert(frozen))


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("saved_with", WEIGHT_NORMS)
@pytest.mark.parametrize("frozen_with", WEIGHT_NORMS)
def test_a_weight_norms_checkpoint_loads(frozen_with, saved_with, dim):
    model, x = computed(lambda layer: saved_with(layer, dim=dim)), image()
    for parameter in model.parameters():
        nn.init.uniform_(parameter)
    frozen = saved_and_loaded(tpe.freeze(computed(lambda layer: frozen_with(layer, dim=dim))))
    frozen.load_state_dict(model.state_dict())
    assert_close(frozen(x), model(x))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("wrap", OTHERS)
def test_other_checkpoints_must_be_loaded_first(wrap, strict):
    model = computed(wrap)
    with pytest.raises(RuntimeError, match=r"0\.weight a plain weight.*load, then freeze"):
        tpe.freeze(model).load_state_dict(model.state_dict(), strict)


@pytest.mark.parametrize("capture", [torch.jit.script, lambda m: torch.jit.trace(m, image())])
def test_scripted_parts_are_kept_and_a_scripted_model_is_refused(capture):
    part, x = capture(pair().eval()), image()
    model = nn.Sequential(part, *pair()).eval()
    for frozen in tpe.freeze(model), copy.deepcopy(tpe.freeze(model)):
        assert_close(frozen(x), model(x))
    with pytest.raises(RuntimeError, match="freeze, then script"):
        tpe.freeze(part)


def step(kind, one_element):
    def write(layer, new):
        layer.weight.grad = torch.zeros_like(new) if one_element else new
        layer.weight.grad[0, 0, 1] = 1
        optimizer = kind([layer.weight], lr=0.5, fused=True)
        optimizer.step()
        optimizer.zero_grad()

    return write


def in_inference_mode(layer, new):
    with torch.inference_mode():
        layer.load_state_dict({"weight": new * 2}, strict=False, assign=True)
        layer(torch.ones(1, 48, 300))
        layer.weight[0, 0, 1] = 1


WRITES = {
    "one element": lambda layer, new: layer.weight[0, 0, 1].fill_(1),
    "swap_tensors": lambda layer, new: torch.utils.swap_tensors(
        layer.weight, nn.Parameter(new, requires_grad=False)
    ),
    "set_": lambda layer, new: layer.weight.set_(new),
    "new data": lambda layer, new: nn.utils.vector_to_parameters(new.flatten(), [layer.weight]),
    "new parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new, False)),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, False, assign=True),
    "inference tensor": in_inference_mode,
    "foreach": lambda layer, new: torch._foreach_add_([layer.weight], [new]),
    "numpy": lambda layer, new: layer.weight.numpy().__imul__(2),
    "storage": lambda layer, new: layer.weight.untyped_storage().copy_(new.untyped_storage()),
    "fused Adam": step(torch.optim.Adam, False),
    "fused Adagrad": step(torch.optim.Adagrad, False),
    "fused SGD, one element": step(torch.optim.SGD, True),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_packed_weight_is_never_stale(write):
    layer, x = tpe.freeze(nn.ConvTranspose1d(48, 40, 8, 4)), torch.randn(1, 48, 300)
    before = layer(x)
    WRITES[write](layer, torch.randn_like(layer.weight) / 20)
    expected = torch.conv_transpose1d(x.double(), layer.weight.double(), layer.bias.double(), 4)
    assert not torch.allclose(before, expected.float(), atol=0.01)
    assert_close(layer(x), expected.float(), rtol=1e-4, atol=1e-4)


def test_a_weight_that_torch_load_fills_late_is_packed_late():
    model, x = nn.ConvTranspose1d(48, 40, 8, 4), torch.randn(1, 48, 300)
    nn.init.zeros_(model.weight).data[0, 0, 1] = 1
    loaded = saved_and_loaded(tpe.freeze(model), _use_new_zipfile_serialization=False)
    assert_close(torch.compile(loaded, backend="eager")(x), model(x))
    assert_close(loaded(x), model(x))
    assert loaded._packing.data is not None
