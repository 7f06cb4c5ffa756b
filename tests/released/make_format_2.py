"""How `format-2.pt.xz` was written, with commit 2c46cc8 installed and tests/support on the path.

Each output comes from stock's layers in float64, but for the layers that stock lacks.
"""

import lzma
import pickle
import sys

import torch
from released_models import LATER_MODELS, MODELS, image
from saving import saved, scripted
from torch import nn
from torch.nn.utils import parametrize

import torch_pad_ext as tpe

ROUTES = {"converted": lambda model: tpe.convert(model, convolutions=True), "frozen": tpe.freeze}
SCRIPTED = [(name, route) for name in ("followed", "sized") for route in ROUTES]
SCRIPTED += [("sound", "frozen"), ("volume", "converted")]


def stock(make):
    """The same model at each call. Its norms differ from the weights that they start from."""
    torch.manual_seed(1)
    model = make().eval()
    for parameter in model.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    return model


def only_ours():
    descriptor = tpe.PadDescriptor([(0, 0), (0, 0), (1, 0), (0, 2)], 1.5)
    return nn.Sequential(
        tpe.SymmetricPad2d(1),
        tpe.PadNd(descriptor),
        tpe.PadToMultiple(4, (-2, -1), "wrap"),
        tpe.ConvNd(2, 2, (3, 2), 2, "same", padding_mode=("symmetric", "circular")),
        tpe.ConvTransposeNd(2, 2, (3, 2), 2, [(1, 0), (0, 1)], padding_mode="replicate"),
        tpe.Reshape((0, 0, -1)),
        tpe.Conv1d(2, 2, 3, padding="causal"),
        tpe.ConvTranspose1d(2, 1, 4, 2, "causal"),
    )


torch.manual_seed(0)
x, contents = image(), {"pickles": {}, "state_dicts": {}, "scripted": {}}
for name, make in (MODELS | LATER_MODELS).items():
    output = stock(make).double()(x.double()).detach().float()
    for route, apply in ROUTES.items():
        model = apply(stock(make))
        contents["state_dicts"][name, route] = model.state_dict(), output
        if not any(map(parametrize.is_parametrized, model.modules())):  # Torch refuses those.
            contents["pickles"][name, route] = saved(model), output
        if (name, route) in SCRIPTED:
            contents["scripted"][name, route] = scripted(model), output
        if name == "followed":
            compiled = torch.compile(model, backend="torch_pad_ext")
            contents["pickles"][name, f"{route} and compiled"] = saved(compiled), output
            graph = torch.fx.symbolic_trace(model)
            contents["pickles"][name, f"{route} and fx"] = saved(graph), output
output = stock(only_ours).double()(x.double()).detach().float()
for route, apply in ROUTES.items():
    contents["pickles"]["only ours", route] = saved(apply(stock(only_ours))), output
frozen = tpe.freeze(stock(LATER_MODELS["followed"]))
explanation, report = tpe.explain(frozen[0], x), tpe.report(frozen, x)
contents["explanation"] = pickle.dumps(explanation), tuple(explanation)
contents["report"] = pickle.dumps(report), [tuple(row) for row in report.rows], report.seconds
with lzma.open(sys.argv[1], "wb") as file:
    file.write(saved({"input": x, **contents}))
