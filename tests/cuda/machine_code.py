"""Checks that the implicit GEMM's main loops, as nvcc built them, hold what they were written for.

python tests/cuda/machine_code.py FOLDER_OF_CUOBJDUMP_AND_NVDISASM LIBRARY
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = 6  # Three dtypes, and two heights of a warp's tile.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\w+)([^;]*);")


def loops(code):
    """The names of the instructions in each loop, which is the span of a backward branch."""
    listed = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(code)]
    for end, name, rest in listed:
        if name == "BRA" and (start := int(re.findall("0x[0-9a-f]+", rest)[-1], 16)) < end:
            yield [name for at, name, _ in listed if start <= at <= end]


def check(kernel, code):
    spans = sorted((span for span in loops(code) if "HMMA" in span), key=len)
    assert spans, f"{kernel} has no loop of tensor-core products"
    slices, steps = spans[0], spans[-1]
    assert "LDSM" in slices, f"{kernel} does not feed its products with ldmatrix"
    assert not {"LDG", "BAR"} & {*slices}, f"{kernel} waits for memory between its products"
    assert {"LDGSTS", "BAR"} <= {*steps}, f"{kernel} has no asynchronous copy in its steps"
    return f"{slices.count('HMMA')}/{len(slices)}"


def main(tools, library):
    def dump(*arguments, **options):
        command = [tools / "cuobjdump", *arguments]
        return subprocess.check_output(command, env={"PATH": str(tools)}, text=True, **options)

    checked = 0
    with tempfile.TemporaryDirectory() as folder:
        dump("--extract-elf", "all", library, cwd=folder)
        for cubin in sorted(Path(folder).iterdir()):
            architecture = int(re.findall(r"sm_(\d+)", cubin.name)[-1])
            if architecture < 80 or b"implicit_gemm_kernel" not in cubin.read_bytes():
                continue
            parts = re.split(r"Function : (\S+)", dump("--dump-sass", cubin))
            shares = [
                check(f"{name} for sm_{architecture}", code)
                for name, code in zip(parts[1::2], parts[2::2], strict=True)
                if "implicit_gemm_kernel" in name
            ]
            assert len(shares) == KERNELS, f"sm_{architecture} has {len(shares)} GEMM kernels"
            print(f"sm_{architecture}: products / instructions in the inner loops:", *shares)
            checked += 1
    assert checked, f"{library} has no code for tensor cores"


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
