"""What commit 781c426 saved opens whole. The saved files are never rewritten."""

import collections
import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from released_models import MODELS

import torch_pad_ext as tpe

RELEASED = Path(__file__).parents[1] / "released"
MORE = torch.load(RELEASED / "0.1.0-more.pt", weights_only=False)


def test_the_operators_that_saved_modules_name_keep_their_schemas():
    schemas = map(str, torch._C._jit_get_all_schemas())
    ours = {schema for schema in schemas if schema.startswith("torch_pad_ext::")}
    assert ours == set((RELEASED / "operators.txt").read_text().splitlines())


@pytest.mark.parametrize("kind", ["pickled", "frozen", "state_dict", "scripted"])
def test_a_saved_model_loads_and_gives_its_answer(kind):
    saved = torch.load(RELEASED / "0.1.0.pt", weights_only=False)
    model = saved["frozen" if kind == "frozen" else "pickled"]
    if kind == "state_dict":
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        model.load_state_dict(saved["state_dict"])
    elif kind == "scripted":
        model = torch.jit.load(RELEASED / "0.1.0-scripted.pt")
    torch.testing.assert_close(model(saved["input"]), saved["output"])


@pytest.mark.parametrize("kind", MORE["pickles"])
def test_pickles_that_name_private_modules_load(kind):
    data, output = MORE["pickles"][kind]
    model = torch.load(io.BytesIO(data), weights_only=False)
    torch.testing.assert_close(model(MORE["input"]), output)
    model.load_state_dict(model.state_dict())


def test_a_scripted_frozen_model_an_explanation_and_a_frozen_class_load():
    data, output = MORE["scripted"]
    torch.testing.assert_close(torch.jit.load(io.BytesIO(data))(MORE["input"]), output)
    data, fields = MORE["explanation"]
    assert pickle.loads(data) == fields and pickle.loads(data).algorithm == fields[0]
    assert pickle.loads(MORE["frozen class"]) is type(tpe.freeze(tpe.ConvTranspose2d(1, 1, 1)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_state_dict_with_folded_norms_loads(kind, assign):
    (state, output), x = MORE["state_dicts"][kind], MORE["input"]
    model = tpe.freeze(MODELS[kind]())
    keys, given = list(model.state_dict()), copy.deepcopy(state)
    model.load_state_dict(given, assign=assign)
    torch.testing.assert_close(model(x), output)
    assert list(given) == list(state) and list(model.state_dict()) == keys
    # It then takes today's checkpoints as before.
    other = MODELS[kind]().eval()
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(x), other(x))


def test_a_folded_state_dict_without_its_metadata_names_the_upgrade_step():
    (state, output), model = MORE["state_dicts"]["plain"], tpe.freeze(MODELS["plain"]())
    with pytest.raises(RuntimeError, match=r'_metadata\["1"\] = {"version": 1}'):
        model.load_state_dict(dict(state))
    upgraded = collections.OrderedDict(state)
    upgraded._metadata = {"1": {"version": 1}}
    model.load_state_dict(upgraded)
    torch.testing.assert_close(model(MORE["input"]), output)


def test_a_partial_state_dict_leaves_a_norm_alone():
    model, x = tpe.freeze(MODELS["plain"]()), MORE["input"]
    expected, whole = model(x), model.state_dict()
    for key in [key for key in whole if key.startswith("1.")]:
        del whole[key]
    for state in whole, dict(whole), model[:1].state_dict():
        assert "1.running_var" in model.load_state_dict(state, strict=False).missing_keys
        assert torch.equal(model(x), expected)


def test_other_missing_keys_are_still_reported():
    model = tpe.freeze(MODELS["plain"]())
    for kept in ["0.weight"], ["0.weight", "0.bias", "1.weight"]:
        with pytest.raises(RuntimeError, match=r"Missing key.*1\.running_mean"):
            model.load_state_dict({key: model.state_dict()[key] for key in kept})


def test_importing_pulls_in_neither_dynamo_nor_onnx():
    code = "import sys, torch_pad_ext; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch_pad_ext" in modules
    assert not {"torch._dynamo", "torch.onnx", "onnx"} & set(modules)
