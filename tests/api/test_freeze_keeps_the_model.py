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
def test_computed_weights_are_saved_and_loaded(wrap, duplicate):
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


@pytest.mark.parametrize("wrap", WEIGHT_NORMS + OTHERS)
def test_freeze_renames_nothing(wrap):
    model, other, x = computed(wrap), computed(wrap), image()
    frozen = tpe.freeze(model)
    assert_close(dict(frozen.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
    other.load_state_dict(frozen.state_dict())
    other(x)  # Stacked hooks give their weight from the second call on.
    assert_close(other(x), model(x))
    assert_close(frozen.double().state_dict(), model.double().state_dict())


@pytest.mark.parametrize("wrap", WEIGHT_NORMS + OTHERS)
def test_a_frozen_model_loads_the_originals_checkpoint_and_names_what_it_lacks(wrap):
    model, frozen, x = computed(wrap), tpe.freeze(computed(wrap)), image()
    frozen.load_state_dict(model.state_dict())
    assert_close(frozen(x), model(x))
    missing = frozen.load_state_dict({}, strict=False).missing_keys
    assert {*missing} == {key for key in model.state_dict() if "num_batches" not in key}
    assert_close(frozen(x), model(x))


@pytest.mark.parametrize("wrap", WEIGHT_NORMS + OTHERS)
def test_a_computed_weight_follows_writes_to_the_state_dict(wrap):
    model, x = computed(wrap), image()
    frozen = tpe.freeze(model)
    writes = [
        lambda value: value.mul_(2),
        lambda value: value.data.view(-1)[:1].add_(0.25),
        lambda value: torch._foreach_mul_([value], 0.75),
        torch.inference_mode()(lambda value: torch.mul(value, 1.5, out=value)),
    ]
    # Stock's stacked hooks cannot change their dtype.
    for dtype in [torch.float32] if wrap is OTHERS[3] else [torch.float32, torch.float64]:
        states, x = [each.to(dtype).state_dict() for each in (model, frozen)], x.to(dtype)
        for write in writes:
            for value in (*states[0].values(), *states[1].values()):
                if value.is_floating_point():
                    write(value)
            model(x)  # Stacked hooks give their weight from the second call on.
            assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-4)


def test_what_is_made_of_a_state_dict_is_plain():
    state = tpe.freeze(computed(parametrizations.weight_norm)).state_dict()
    assert b"torch_pad_ext" not in pickle.dumps(state)
    source = state["0.parametrizations.weight.original0"]
    assert {*map(type, [source.clone(), source * 2, copy.deepcopy(source)])} == {torch.Tensor}
    with pytest.raises(ValueError, match="read-only"):
        source.numpy()[0] = 1
    other = computed(parametrizations.weight_norm)
    other.load_state_dict(state, assign=True)
    assert {*map(type, other.parameters())} == {nn.Parameter}


def computed_in_other_layers(wrap):
    model = nn.Sequential(wrap(nn.Linear(image().shape[-1], 3)), norm(2)).eval()
    prune.l1_unstructured(model[1], "bias", 1)
    model(image())
    return model


@pytest.mark.parametrize("wrap", WEIGHT_NORMS + OTHERS)
def test_a_functional_call_takes_the_originals_keys(wrap):
    model, other, x = computed(wrap), computed(wrap), image()
    frozen = saved_and_loaded(tpe.freeze(model))
    given, weight = other.state_dict(keep_vars=True), frozen[0].weight
    found, expected = torch.func.functional_call(frozen, given, x), other(x)
    assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sum(), [*other.parameters()]) for y in (found, other(x))]
    largest = max(each.abs().max().item() for each in gradients[1])
    assert_close(*gradients, rtol=0, atol=1e-5 * largest)
    assert frozen[0].weight is weight
    assert_close(frozen(x), model(x))


@pytest.mark.parametrize("build", [computed, computed_in_other_layers])
@pytest.mark.parametrize("wrap", WEIGHT_NORMS)
def test_a_computed_weight_is_captured_plain(wrap, build):
    model, x = build(wrap), image()
    frozen = tpe.freeze(model)
    exported = torch.export.export(frozen, (x,)).module()
    compiled = torch.compile(frozen, backend="eager", fullgraph=True)
    for captured in exported, compiled, torch.jit.trace(frozen, x), torch.jit.script(frozen):
        assert_close(captured(x), model(x))


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("wrap", [WEIGHT_NORMS[0], *OTHERS[:3:2]])
def test_other_layers_keep_their_class_and_refuse_the_sources_of_hooks(wrap, duplicate):
    model, x = computed_in_other_layers(wrap), image()
    frozen = duplicate(tpe.freeze(model))
    assert [*map(type, frozen)] == [nn.Linear, nn.BatchNorm2d]
    for key, value in model.state_dict().items():
        if key.endswith(("_g", "_v", "_u", "_orig", "_mask")):
            assert not hasattr(frozen[int(key[0])], key[2:])
            with pytest.raises(AttributeError, match=f"plain tensor from {key[2:]}"):
                torch.func.functional_call(frozen, {key: 2 * value}, x)
    assert_close(torch.func.functional_call(frozen, {"0.weight": model[0].weight}, x), model(x))
    assert b"torch_pad_ext" not in pickle.dumps(tpe.revert(frozen))


@pytest.mark.parametrize("wrap", [WEIGHT_NORMS[0], *OTHERS[:3:2]])
def test_a_frozen_layer_can_be_wrapped_again(wrap):
    frozen, x = tpe.freeze(computed_in_other_layers(wrap)), image()
    plain = nn.Linear(frozen[0].in_features, 3)
    plain.load_state_dict({"weight": frozen[0].weight, "bias": frozen[0].bias})
    for layer in frozen[0], plain:
        torch.manual_seed(0)
        wrap(layer).eval()
    assert_close(frozen[0](x), plain(x))


@pytest.mark.parametrize("wrap", WEIGHT_NORMS)
def test_a_write_to_a_normed_weight_is_saved_under_the_originals_keys(wrap):
    frozen, other, x = tpe.freeze(computed(wrap)), computed(wrap), image()
    frozen[2].weight[0], frozen[2].weight[1, 0, 0, 0] = 0, 3
    other.load_state_dict(frozen.state_dict())
    assert_close(other(x), frozen(x))


def test_a_write_that_has_no_sources_is_saved_plain():
    frozen, other, x = *(tpe.freeze(computed(OTHERS[4])) for _ in range(2)), image()
    frozen[2].weight[1, 0, 0, 0] = 3
    with pytest.warns(UserWarning, match=r"2\.weight has been changed"):
        other.load_state_dict(frozen.state_dict())
    assert_close(other(x), frozen(x))


@pytest.mark.parametrize("capture", [torch.jit.script, lambda m: torch.jit.trace(m, image())])
def test_scripted_parts_keep_their_results(capture):
    part, x = capture(pair().eval()), image()
    model = nn.Sequential(part, *pair()).eval()
    for frozen in tpe.freeze(model), copy.deepcopy(tpe.freeze(model)):
        assert_close(frozen(x), model(x))


FEATURES = {}


class Recorder:
    def __init__(self, store):
        self.store = store

    def __call__(self, layer, inputs, output):
        self.store["y"] = output


def keep_in_global(layer, inputs, output):
    FEATURES["y"] = output


def reading(read, hook):
    class Model(nn.Sequential):
        def forward(self, x):
            self[0](x)
            return read(self)["y"]

    model = Model(up())
    model.features = FEATURES
    model[0].register_forward_hook(hook)
    return model


def closing_over(store):
    return lambda layer, inputs, output: store.update(y=output)


@pytest.mark.parametrize("hook", [keep_in_global, Recorder(FEATURES), closing_over(FEATURES)])
@pytest.mark.parametrize("read", [lambda m: FEATURES, lambda m: m.features])
def test_a_dict_outside_the_model_stays_one_dict(read, hook):
    model, x = reading(read, hook), image()
    expected = model(x)
    model(image())
    assert_close(tpe.freeze(model)(x), expected)


def keep_on_the_global_model(layer, inputs, output):
    GLOBAL_MODEL.kept = output


GLOBAL_MODEL = Parent()


def test_a_hook_that_a_copy_cannot_follow_is_refused():
    hook = GLOBAL_MODEL.up.register_forward_hook(keep_on_the_global_model)
    with hook, pytest.raises(RuntimeError, match=r"sets GLOBAL_MODEL\.kept"):
        tpe.freeze(GLOBAL_MODEL)


def shifted(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords) + 1


PATCHES = [(nn.Conv2d, "_conv_forward"), (nn.functional, "conv2d"), (nn.functional, "relu")]
PATCHES += [(kind, "forward") for kind in (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.ReLU)]
PATCHES += [(nn.ReflectionPad2d, "forward"), (nn.Sequential, "forward")]


@pytest.mark.parametrize("owner, name", PATCHES)
def test_a_patch_of_stocks_class_or_function_runs(owner, name, monkeypatch):
    layers = nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3), nn.ReLU(), up(), norm(2)
    model, x = nn.Sequential(*layers).eval(), image()
    frozen, before = tpe.freeze(model), model(x)
    compiled = torch.compile(frozen, backend="eager") if name == "_conv_forward" else frozen
    compiled(x)
    monkeypatch.setattr(owner, name, shifted(getattr(owner, name)))
    assert not torch.allclose(model(x), before)
    assert_close([frozen(x), compiled(x)], [model(x)] * 2)


@pytest.mark.parametrize("rewrite", [tpe.freeze, lambda m: tpe.convert(m, convolutions=True)])
def test_fx_quantization_finds_the_convolutions(rewrite):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval(), image()
    expected = model(x)
    prepared = quantize_fx.prepare_fx(rewrite(model), get_default_qconfig_mapping(), (x,))
    prepared(x)
    quantized = quantize_fx.convert_fx(prepared)
    assert quantized.code.count("torch.ops.quantized.conv2d") == 2
    assert_close(quantized(x), expected, rtol=0, atol=0.05)
