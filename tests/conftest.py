import os
from pathlib import Path

import pytest
import torch

from torch_pad_ext._ops.settings import OURS, force


def pytest_configure():
    # Some test files run themselves as scripts, and need the shared modules then too.
    paths = [str(Path(__file__).with_name("support")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Tests that take it are of our kernels, to which it sends every call that they can make."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU and a CUDA build of torch")
    with force(OURS):
        yield request.param


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeds torch, and keeps cuDNN at float32's precision, which the tolerances assume."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
