"""How `0.1.0-more.pt` was written, with release 0.1.0 installed and tests/support on the path."""

import functools
import pickle
import sys

import torch
from released_models import MODELS, Parent, Sized, image
from saving import saved, scripted

import torch_pad_ext as tpe


def pickles():
    """Models whose pickles name more than the public classes."""
    layer = tpe.ConvTranspose2d(2, 3, 3, 2)
    yield "fx", torch.fx.symbolic_trace(tpe.convert(Sized()))
    yield "frozen fx", torch.fx.symbolic_trace(tpe.freeze(MODELS["plain"]()))
    yield "compiled", torch.compile(torch.nn.ConvTranspose2d(2, 3, 3, 2), backend="torch_pad_ext")
    yield "hooked", tpe.freeze(Parent())
    yield "spectral norm", tpe.freeze(torch.nn.utils.spectral_norm(tpe.ConvTranspose2d(2, 3, 3, 2)))
    pads = (
        getattr(tpe, f"{kind}Pad2d")(1)
        for kind in ("Zero", "Reflection", "Replication", "Circular", "Symmetric")
    )
    conv = tpe.Conv2d(3, 2, 3, padding=1, padding_mode="reflect")
    wrapped = torch.nn.Sequential(*pads, layer, conv)
    for each in wrapped:
        each.forward = functools.partial(type(each).forward, each)
    yield "wrapped", wrapped


torch.manual_seed(0)
x, contents = image(), {"pickles": {}, "state_dicts": {}}
for name, model in pickles():
    data = saved(model)
    contents["pickles"][name] = data, getattr(model, "_orig_mod", model)(x).detach()
for name, make in MODELS.items():
    frozen = tpe.freeze(make())
    contents["state_dicts"][name] = frozen.state_dict(), frozen(x)
frozen = tpe.freeze(MODELS["plain"]())
contents["scripted"] = scripted(frozen), frozen(x)
contents["explanation"] = pickle.dumps(tpe.explain(frozen[0], x)), tuple(tpe.explain(frozen[0], x))
contents["frozen class"] = pickle.dumps(type(frozen[0]))
torch.save({"input": x, **contents}, sys.argv[1])
