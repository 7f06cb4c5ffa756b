"""A later torch may lose any private name, and may pass the backend more keywords."""

import ast
import json
import os
import runpy
import subprocess
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_pad_ext as tpe
from torch_pad_ext._ops import lookup, torch_private
from torch_pad_ext._rewrite.compile.backend import backend

SCRIPT = Path(__file__).parents[1] / "support/future_torch.py"
NODES = [
    node
    for path in Path(tpe.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]


def looked_up_at_import():
    paths = []

    def find(path, _=None):
        paths.append(path)
        return real_find(path)

    def has(sample, *names):
        if isinstance(sample, types.ModuleType):
            owner = f"{sample.__name__}:"
        else:
            kind = sample if isinstance(sample, type) else type(sample)
            kind = torch.nn.Module if issubclass(kind, torch.nn.Module) else kind
            owner = f"{kind.__module__}:{kind.__name__}."
        paths.extend(owner + name for name in names)
        return True

    real_find = lookup.find
    with mock.patch.multiple(lookup, find=find, has=has), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the module has been imported already.
        runpy.run_module(torch_private.__name__)
    return list(dict.fromkeys(paths))


AT_IMPORT = looked_up_at_import()
FOUND = [
    node.args[0].value
    for node in ast.walk(ast.parse(Path(torch_private.__file__).read_text(encoding="utf-8")))
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "find"
]
FOR_INDUCTOR = [path for path in FOUND if path not in AT_IMPORT]
PRUNED = "torch.nn.utils.prune:BasePruningMethod._tensor_name"
FOR_SCRIPTS = [
    "torch._C:_jit_pass_inline",
    "torch._C:ScriptModule._method_names",
    "torch.jit:RecursiveScriptModule._c",
]
MODULES = ["torch._functorch.utils", "torch.utils._python_dispatch"]

# Each name is lost alone. The longer checks are made once, with many lost together.
JOBS = {path: ["calls"] for path in AT_IMPORT + MODULES}
JOBS |= {path: ["calls", "models", "saved"] for path in AT_IMPORT if ":Module." in path}
JOBS[PRUNED] = ["models"]
JOBS |= {path: ["scripted"] for path in FOR_SCRIPTS}
MANY = " ".join(path for path in AT_IMPORT if path in FOUND or "_is_exporting" in path)
# These come last, since they need Inductor to be imported.
JOBS[MANY] = ["calls", "models", "saved", "tools", "compiling"]
# The backend looks for `lookup_backend` only where another name is lost.
JOBS |= {path: ["compiling"] for path in FOR_INDUCTOR if "lookup_backend" not in path}


@pytest.fixture(scope="module")
def errors():
    if not hasattr(os, "fork") or sys.platform == "darwin":
        pytest.skip("needs a fork that is safe after importing torch")
    jobs = json.dumps(list(JOBS.items()))
    return json.loads(subprocess.check_output([sys.executable, SCRIPT], input=jobs, text=True))


@pytest.mark.parametrize("path", JOBS, ids=lambda path: "many" if path == MANY else path)
def test_a_lost_name_costs_one_warning_and_no_result(errors, path):
    assert not errors[path], errors[path]


def test_this_torch_has_every_name():
    for path in FOR_INDUCTOR:
        lookup.find(path)
    assert torch_private.COMPLETE and lookup.missing == []


def test_every_private_name_in_the_package_is_its_own_or_looked_up():
    own = {"_replace", "_fields", "_asdict", "_torch_pad_ext"}
    for node in NODES:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Dict):  # The namespace of a class that is made by `type`.
            own.update(key.value for key in node.keys if isinstance(key, ast.Constant))
    known = {path.replace(":", ".").rpartition(".")[2] for path in JOBS}
    private = [
        node
        for node in NODES
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-2:] != "__"
    ]
    of_torch = {node.attr for node in private if ast.unparse(node).startswith("torch.")}
    assert {node.attr for node in private} - own | of_torch - {"_torch_pad_ext"} <= known


def test_no_private_module_of_torch_is_imported():
    only_typed = {
        id(child)
        for node in NODES
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.body
    }
    imported = [
        ".".join(filter(None, [getattr(node, "module", None), alias.name]))
        for node in NODES
        if isinstance(node, ast.Import | ast.ImportFrom) and id(node) not in only_typed
        for alias in node.names
    ]
    assert "torch.fx.Proxy" in imported
    assert [name for name in imported if name.startswith("torch.") and "._" in name] == []


@pytest.mark.parametrize("keywords", [{"name": "decoder"}, {"dynamic": True, "mode": "default"}])
def test_the_backend_takes_other_keywords(monkeypatch, keywords):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: tpe.pad(x, (1, 0), "symmetric"),
        backend=lambda module, inputs: backend(module, inputs, **keywords),
    )
    assert compiled(torch.tensor([1.0, 2.0])).tolist() == [1, 1, 2]
