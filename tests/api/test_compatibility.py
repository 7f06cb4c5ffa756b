"""What users wrote and saved against a release keeps working.

Lines are only ever added to `released/interface.txt`, and the saved models are never rewritten.
"""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_pad_ext as tpe

RELEASED = Path(__file__).parents[1] / "released"
OPERATORS = "pad", "pad_adjoint", "conv_transpose", "conv", "conv_weight"


def interface():
    """One line for each public name, with its arguments, and for each operator."""
    for name in tpe.__all__:
        parameters = inspect.signature(getattr(tpe, name)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        yield f"{name}{inspect.Signature(bare)}"
    for name in OPERATORS:
        yield str(getattr(torch.ops.torch_pad_ext, name).default._schema)


def test_public_names_signatures_and_schemas_stay():
    assert list(interface()) == (RELEASED / "interface.txt").read_text().splitlines()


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


def test_importing_pulls_in_neither_dynamo_nor_onnx():
    code = "import sys, torch_pad_ext; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch_pad_ext" in modules
    assert not {"torch._dynamo", "torch.onnx", "onnx"} & set(modules)
