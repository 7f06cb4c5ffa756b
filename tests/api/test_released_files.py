"""What commit 2c46cc8 saved opens whole, and gives the values of stock's layers in float64."""

import copy
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from released_models import LATER_MODELS, MODELS
from torch.testing import assert_close

import torch_pad_ext as tpe

PACKED = (Path(__file__).parents[1] / "released/format-2.pt.xz").read_bytes()
SAVED = torch.load(io.BytesIO(lzma.decompress(PACKED)))
MAKERS, X = MODELS | LATER_MODELS, SAVED["input"]
ROUTES = {"converted": lambda model: tpe.convert(model, convolutions=True), "frozen": tpe.freeze}

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def pickled_again(model):
    file = io.BytesIO()
    torch.save(model, file)
    return unpickled(file.getvalue())


@pytest.mark.parametrize("name, route", SAVED["pickles"])
def test_a_pickle_loads_and_can_be_saved_again(name, route):
    data, output = SAVED["pickles"][name, route]
    model = unpickled(data)
    again = pickled_again(model)
    again.load_state_dict(model.state_dict())
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert_close(model(X), output)
        assert_close(again(X), output)


@pytest.mark.parametrize("name, route", SAVED["scripted"])
def test_a_scripted_module_loads(name, route):
    data, output = SAVED["scripted"][name, route]
    assert_close(torch.jit.load(io.BytesIO(data))(X), output)


@pytest.mark.parametrize("container", [copy.deepcopy, dict])
@pytest.mark.parametrize("name, route", SAVED["state_dicts"])
def test_a_state_dict_loads_into_a_new_model(name, route, container):
    """A plain dict has no `_metadata`, as after a trip through safetensors."""
    state, output = SAVED["state_dicts"][name, route]
    model = ROUTES[route](MAKERS[name]().eval())
    with torch.no_grad():
        assert not torch.allclose(model(X), output)
        model.load_state_dict(container(copy.deepcopy(state)))
        assert_close(model(X), output)
        # What it then saves is whole too.
        other = ROUTES[route](MAKERS[name]().eval())
        other.load_state_dict(model.state_dict())
        assert_close(other(X), output)


def test_an_explanation_and_a_report_load():
    data, fields = SAVED["explanation"]
    assert pickle.loads(data)[:3] == fields and pickle.loads(data).algorithm == fields[0]
    data, rows, seconds = SAVED["report"]
    report = pickle.loads(data)
    assert [row[:7] for row in report.rows] == rows and report.seconds == seconds
    assert rows[0][1] in repr(report)
