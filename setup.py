"""Compiles the kernels against the installed torch. The metadata is in pyproject.toml.

The CUDA library is built whenever nvcc is found, unless TORCH_PAD_EXT_CUDA is 0.
"""

import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.modified import newer_group
from torch.utils.cpp_extension import BuildExtension, CppExtension, get_cxx_compiler

# pip does not check the build's requirements under --no-build-isolation.
if torch.__version__ < "2.11.0.dev0":
    raise SystemExit(
        f"error: torch_pad_ext needs torch 2.11 or newer, found {torch.__version__}. "
        'Upgrade it with: pip install "torch>=2.11"'
    )

CSRC = Path("csrc")
# LibTorch's stable ABI as of 2.10: one binary then loads on every later torch.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
# For `make sanitize`, which preloads the runtimes. Instrumenting -O3 code takes many minutes.
# Python's own flags hold -fwrapv, which would hide signed overflow.
SANITIZED = [
    "-O1",
    "-g1",
    "-fno-wrapv",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]
CODE = SANITIZED if os.environ.get("TORCH_PAD_EXT_SANITIZE") == "1" else ["-O3", "-g0"]


def files(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(CSRC.glob(pattern))]


BINDINGS = [file for file in files("bindings/*.cpp") if file not in files("bindings/cuda*.cpp")]
cpu = CppExtension(
    "torch_pad_ext._C",
    files("cpu/**/*.cpp", "plan/*.cpp") + BINDINGS,
    depends=files("**/*.h"),
    include_dirs=[str(CSRC.resolve())],
    extra_compile_args=[STABLE_ABI, *CODE, "-ffp-contract=fast", "-fvisibility=hidden"],
    py_limited_api=True,
)


def find_nvcc() -> str | None:
    if os.environ.get("TORCH_PAD_EXT_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else []
    folders += [*os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def architecture_flags(nvcc: str) -> list[str]:
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not requested:
        # Machine code also runs on later GPUs of its major version, and PTX on all later ones.
        listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
        known = sorted({int(number) for number in re.findall(r"sm_(\d+)", listed)})
        chosen = [n for n in known if n == 75 or (n > 75 and n % 10 == 0)]
        requested = [f"{n // 10}.{n % 10}" for n in chosen]
        requested[-1] += "+PTX"
    flags = []
    for entry in requested:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST takes entries like 9.0+PTX, got {entry!r}")
        number = match[1] + match[2]
        code = f"[sm_{number},compute_{number}]" if match[3] else f"sm_{number}"
        flags.append(f"-gencode=arch=compute_{number},code={code}")
    return flags


class Build(BuildExtension):
    """Runs nvcc itself, since torch's own rules for it refuse a torch without CUDA."""

    def run(self) -> None:
        compiler = get_cxx_compiler().partition(" ")[0]
        if not shutil.which(compiler):
            raise SystemExit(
                f"error: torch_pad_ext needs a C++ compiler, and {compiler!r} was not found. "
                "Install g++ or clang (on Debian and Ubuntu: apt install g++), or set CXX to one."
            )
        super().run()

    def build_extension(self, extension: Extension) -> None:
        if extension is not cuda:
            return super().build_extension(extension)
        flags = [STABLE_ABI, "-DUSE_CUDA", "-O3", *architecture_flags(NVCC)]
        flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
        flags += [f"-I{folder}" for folder in extension.include_dirs]
        settings = repr([NVCC, flags, os.environ.get("NVCC_APPEND_FLAGS"), torch.__version__])
        folder = Path(self.build_temp, "cuda-" + hashlib.sha256(settings.encode()).hexdigest()[:8])

        def compile_one(source: str) -> str:
            target = folder / f"{source}.o"
            if self.force or newer_group([source, *extension.depends], target):
                target.parent.mkdir(parents=True, exist_ok=True)
                # Torch's headers need C++20. The kernels compile faster without it.
                standard = "-std=c++17" if source.endswith(".cu") else "-std=c++20"
                self.spawn([NVCC, standard, *flags, "-c", source, "-o", str(target)])
            return str(target)

        sources = sorted(files("cuda/*.cu"), key=os.path.getsize, reverse=True) + extension.sources
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_one, sources))
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # The runtime is linked in and hidden, so it does not have to match torch's.
        link = ["-shared", "--cudart=static", "-Xlinker=--exclude-libs=ALL", "-lc10", "-ltorch_cpu"]
        link += [f"-L{folder}" for folder in extension.library_dirs]
        self.spawn([NVCC, *objects, *link, "-o", str(library)])


NVCC = find_nvcc()
cuda = CppExtension(
    "torch_pad_ext._cuda",
    files("bindings/cuda*.cpp", "cuda/*.cpp", "plan/*.cpp"),
    depends=files("bindings/*.h", "cuda/*.h", "cuda/*.cuh", "plan/*.h"),
    include_dirs=[str(CSRC.resolve())],
    py_limited_api=True,
)

setup(
    ext_modules=[cpu, cuda] if NVCC else [cpu],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
