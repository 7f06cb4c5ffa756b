"""How the scripts beside it turn a model into bytes."""

import io
import zipfile

import torch


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def scripted(model):
    """The saved module, without the debugging records, which hold local paths."""
    whole, kept = io.BytesIO(), io.BytesIO()
    torch.jit.save(torch.jit.script(model), whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(kept, "w") as copy:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, source.read(name))
    return kept.getvalue()
