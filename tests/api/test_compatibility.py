"""What users wrote and saved against a release keeps working.

Lines are only ever added to `released/interface.txt`, and the saved models are never rewritten.
"""

import ast
import copy
import inspect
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
LISTED = (RELEASED / "interface.txt").read_text().splitlines()
MORE = torch.load(RELEASED / "0.1.0-more.pt", weights_only=False)


def interface():
    """One line for each public name, with its arguments, and for each operator."""
    for name in tpe.__all__:
        parameters = inspect.signature(getattr(tpe, name)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        yield f"{name}{inspect.Signature(bare)}"
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("torch_pad_ext::"):
            yield str(schema)


def name_of(line):
    return line.partition("(")[0]


def arguments_of(line):
    """The positional and keyword-only arguments as (name, default), and the other kinds."""
    found = ast.parse(f"def {line}: pass").body[0].args

    def paired(names, defaults):
        defaults = [None] * (len(names) - len(defaults)) + defaults
        return [(a.arg, b and ast.unparse(b)) for a, b in zip(names, defaults, strict=True)]

    positional = paired(found.posonlyargs + found.args, found.defaults)
    others = len(found.posonlyargs), bool(found.vararg), bool(found.kwarg)
    return positional, paired(found.kwonlyargs, found.kw_defaults), others


def still_holds(old, new):
    """Whether every call of `old` means the same to `new`. An operator's schema cannot change."""
    if "::" in old:
        return old == new
    (positional, keywords, others), (now, now_keywords, now_others) = map(arguments_of, (old, new))
    rest = now[len(positional) :] + now_keywords
    return (
        now[: len(positional)] == positional
        and others == now_others
        and all(keyword in rest for keyword in keywords)
        and all(argument in keywords or argument[1] is not None for argument in rest)
    )


def test_every_listed_line_still_holds():
    today = {name_of(line): line for line in interface()}
    for line in LISTED:
        assert name_of(line) in today
        assert still_holds(line, today[name_of(line)]), (line, today[name_of(line)])


def test_every_name_argument_and_operator_is_listed():
    assert [line for line in interface() if line not in LISTED] == []


@pytest.mark.parametrize(
    "new, holds",
    [
        ("f(a, b=1, *, c='x')", True),
        ("f(a, b=1, d=None, *, c='x', e=False)", True),
        ("f(a, b=2, *, c='x')", False),
        ("f(a, d=0, b=1, *, c='x')", False),
        ("f(x, b=1, *, c='x')", False),
        ("f(a, *, b=1, c='x')", False),
        ("f(a, /, b=1, *, c='x')", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c='x', d)", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, holds):
    assert still_holds("f(a, b=1, *, c='x')", new) == holds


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
@pytest.mark.parametrize("container", [copy.deepcopy, dict])
@pytest.mark.parametrize("kind", MODELS)
def test_a_state_dict_with_folded_norms_loads(kind, container, assign):
    (state, output), x = MORE["state_dicts"][kind], MORE["input"]
    model = tpe.freeze(MODELS[kind]())
    keys, given = list(model.state_dict()), container(copy.deepcopy(state))
    model.load_state_dict(given, assign=assign)
    torch.testing.assert_close(model(x), output)
    assert list(given) == list(state) and list(model.state_dict()) == keys
    # It then takes today's checkpoints as before.
    other = MODELS[kind]().eval()
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(x), other(x))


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
