"""Runs tests with the CUDA kernels, built for the host, in the place of the CPU kernels.

    python tests/cuda/cuda_stand_in.py PYTEST_ARGUMENTS

The tests run in a new process under AddressSanitizer, with this module as a pytest plugin.
"""

import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parents[2]
CSRC, HOST, BUILD = ROOT / "csrc", ROOT / "tests/cuda/host", ROOT / "build/cuda_host"
TORCH = Path(torch.__file__).parent
LIBRARY = os.environ.get("TORCH_PAD_EXT_STAND_IN")  # Set in the new process only.

COMMON = ["-std=c++20", "-fPIC", "-fvisibility=hidden", f"-I{HOST}", f"-I{CSRC}"]
# AddressSanitizer cannot follow the coroutines' stacks, so the bounds check guards local arrays.
CHECKED = [
    *["-O1", "-g1", "-fno-strict-aliasing", "--param=asan-stack=0", "-fno-sanitize-recover=all"],
    "-fsanitize=address,alignment,bounds,signed-integer-overflow,integer-divide-by-zero",
]
SIMULATOR = "runtime.cpp", "instructions.cpp"
BINDINGS = [
    *["bindings/cuda/*.cpp", "bindings/enable/call.cpp", "bindings/stock/hand_off.cpp"],
    *["bindings/stock/stock.cpp", "cpu/runtime/platform.cpp"],
]
BINDING = ["-DTORCH_TARGET_VERSION=0x020a000000000000", "-DTPE_CUDA_KEY=CPU", f"-I{TORCH}/include"]


def with_includes(path, texts):
    """Adds the texts of a file and of all that it includes from the stand-in or from csrc."""
    if path not in texts:
        texts[path] = path.read_text()
        for name in re.findall(r'^#include ["<](.+)[">]', texts[path], re.MULTILINE):
            for found in [folder / name for folder in (HOST, CSRC) if (folder / name).is_file()][
                :1
            ]:
                with_includes(found, texts)
    return texts


def compiled(source, flags):
    """The path of an object file, which is built unless the same inputs have been seen before."""
    inputs = [*flags, *with_includes(source, {}).values(), flags is BINDING and torch.__version__]
    target = BUILD / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}.o"
    if not target.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}")
        subprocess.run(
            ["g++", *COMMON, *flags, "-xc++", "-c", source, "-o", unfinished], check=True
        )
        unfinished.rename(target)
    return target


def build(library, replacements=()):
    """Links the stand-in. `replacements` maps kernel files to those that take their places."""
    kernels = [*sorted(CSRC.glob("cuda/**/*.cu")), *sorted(CSRC.glob("cuda/**/*.cpp"))]
    bindings = {path for pattern in BINDINGS for path in CSRC.glob(pattern)}
    bindings ^= {CSRC / "bindings/cuda/current.cpp", HOST / "binding.cpp"}
    jobs = [(path, BINDING) for path in sorted(bindings)]
    jobs += [(dict(replacements).get(path, path), CHECKED) for path in kernels]
    jobs += [(path, []) for folder in ("plan", "select") for path in CSRC.glob(f"{folder}/*.cpp")]
    jobs += [(HOST / name, ["-O2", "-fcf-protection=none"]) for name in SIMULATOR]
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count())) as pool:
        objects = list(pool.map(lambda job: compiled(*job), jobs))
    link = ["-shared", "-fsanitize=address,undefined", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", *objects, *link, "-o", library], check=True)
    return library


def run_tests(library, *arguments, **options):
    # Python does not link libstdc++, without which the sanitizer cannot intercept a throw.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "TORCH_PAD_EXT_STAND_IN": str(library),
        "LD_PRELOAD": ":".join(preloaded),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/cuda"), *sys.path]),
        # New memory holds NaNs, so an output that no thread writes cannot pass for a right one.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:"
        "malloc_fill_byte=255:max_malloc_fill_size=16777216",
    }
    # With output captured, a sanitizer's report would die with the process.
    command = [sys.executable, "-m", "pytest", "-p", "cuda_stand_in", "--capture=sys", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, **options)


def load_in_place_of_the_real_library():
    """Both define the same operators, so the package must not load the real one beside it."""
    load = torch.ops.load_library

    def load_others(path):
        if not Path(path).name.startswith("_cuda."):
            load(path)

    with mock.patch.object(torch.ops, "load_library", load_others):
        from torch_pad_ext._ops import cuda
    load(LIBRARY)
    cuda.IS_LOADED = True


# Pytest imports a plugin before conftest.py, which imports the package.
if LIBRARY:
    load_in_place_of_the_real_library()

if __name__ == "__main__":
    sys.exit(run_tests(build(BUILD / "stand_in.so"), *sys.argv[1:]).returncode)
