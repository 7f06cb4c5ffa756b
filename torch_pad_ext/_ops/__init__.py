"""Loads the operators and registers everything that torch needs to know about them."""

import torch

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(
        f"torch_pad_ext needs torch 2.11 or newer, found {torch.__version__}. "
        'Upgrade it with: pip install "torch>=2.11"'
    )

from .rules import autocast, autograd, checkpointing, fakes, flops, vmap  # noqa: F401
