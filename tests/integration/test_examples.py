"""The examples that need no download run, and the docs' Python samples do too."""

import logging
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torch_pad_ext as tpe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "script, signature",
    [
        ("examples/wavelet_denoise.py", b"\x89PNG"),
        ("examples/seamless_texture.py", b"\x89PNG"),
        ("examples/streaming_decoder.py", b"RIFF"),
    ],
)
def test_an_example_passes_its_own_check_and_saves(script, signature, tmp_path, monkeypatch):
    output = tmp_path / "new" / ("sound.wav" if signature == b"RIFF" else "picture.png")
    monkeypatch.setattr(sys, "argv", [script, "--output", str(output)])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    assert output.read_bytes().startswith(signature)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_of_a_page_run_from_top_to_bottom(page, tmp_path, monkeypatch, caplog):
    """A sample fails by raising, as its own assertions do."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.WARNING, "torch_pad_ext.compile")  # Undoes a sample's own setting.
    torch.compiler.reset()
    text, names = page.read_text(), {"__name__": "__main__"}
    for sample in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        blank_lines = "\n" * text.count("\n", 0, sample.start(1))
        exec(compile(blank_lines + sample[1], page, "exec"), names)


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text()
    missing = [name for name in tpe.__all__ if re.sub(r"[123]d$", "{1,2,3}d", name) not in text]
    assert not missing
