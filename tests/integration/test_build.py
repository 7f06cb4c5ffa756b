"""A build that cannot succeed says what to do, and the sdist holds all that a build reads."""

import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run_setup(folder: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs setup.py on the checkout, with all that it writes in `folder`."""
    for name in os.listdir(ROOT):
        if not name.startswith(".") and not name.endswith(("build", "dist", ".egg-info")):
            (folder / name).symlink_to(ROOT / name)
    environment = os.environ | {"TORCH_PAD_EXT_CUDA": "0"} | variables
    command = [sys.executable, "setup.py", "--quiet", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_missing_compiler_is_named(tmp_path: Path) -> None:
    done = run_setup(tmp_path, "build_ext", CXX="no-such-compiler")
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert "'no-such-compiler' was not found. Install g++ or clang" in done.stderr


def test_an_old_torch_stops_the_build(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(SystemExit, match=r"found 2\.9\.1.*pip install"):
        runpy.run_path(str(ROOT / "setup.py"))


def test_the_sdist_holds_every_source_and_no_binary(tmp_path: Path) -> None:
    done = run_setup(tmp_path, "sdist")
    assert done.returncode == 0, done.stderr
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    patterns = "csrc/**/*.*", "torch_pad_ext/**/*.py", "torch_pad_ext/py.typed", "LICENSE"
    needed = {str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)}
    assert not needed - names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]
