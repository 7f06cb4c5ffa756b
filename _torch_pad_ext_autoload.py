"""Torch calls this as it is imported, in every program. So it is no part of the package."""

import os


def load() -> None:
    if os.environ.get("TORCH_PAD_EXT", "") not in ("", "0"):
        # The package reads the variable as its import ends, also if it is what imports torch.
        import torch_pad_ext  # noqa: F401
