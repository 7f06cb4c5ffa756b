"""Compiles the kernels against the installed torch. The metadata is in pyproject.toml.

On Linux the CUDA library is built whenever nvcc is found, unless TORCH_PAD_EXT_CUDA is 0.
wheels.mk cross-compiles through this file: it names the platform, and gives that platform's torch
in TORCH_PAD_EXT_TORCH.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


def installed_torch() -> str:
    import torch

    # pip does not check the build's requirements under --no-build-isolation.
    if torch.__version__ < "2.11.0.dev0":
        raise SystemExit(
            f"error: torch_pad_ext needs torch 2.11 or newer, found {torch.__version__}. "
            'Upgrade it with: pip install "torch>=2.11"'
        )
    return torch.__path__[0]


TORCH = Path(os.environ.get("TORCH_PAD_EXT_TORCH") or installed_torch())
# The libraries are made for the system that this torch is made for.
FOR_WINDOWS = (TORCH / "lib/torch_cpu.dll").exists()
FOR_MACOS = (TORCH / "lib/libtorch_cpu.dylib").exists()
FOR_LINUX = not (FOR_WINDOWS or FOR_MACOS)

CSRC = Path("csrc")
PLATFORM_SOURCE = "csrc/cpu/runtime/platform.cpp"
# LibTorch's stable ABI as of 2.10: one binary then loads on every later torch.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
HEADERS = [STABLE_ABI, f"-I{CSRC}", "-isystem", str(TORCH / "include")]
LIBRARIES = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
OPTIMIZED = ["-O3", "-g0", "-fwrapv"]
# For `make sanitize`, which preloads the runtimes. Instrumenting -O3 code takes many minutes.
SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

Command = list[str]


def files(*patterns: str) -> list[str]:
    return [path.as_posix() for pattern in patterns for path in sorted(CSRC.glob(pattern))]


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""), posix=os.name == "posix")


def find_compiler() -> Command:
    # MSVC lacks the kernels' vector extensions. Zig's clang needs nothing else installed.
    zig = [sys.executable, "-m", "ziglang", "c++", "--target=x86_64-windows-gnu", "-Xclang", "-O3"]
    compiler = words("CXX") or (zig if FOR_WINDOWS else ["c++"])
    if not shutil.which(compiler[0]):
        raise SystemExit(
            f"error: torch_pad_ext needs a C++ compiler, and {compiler[0]!r} was not found. "
            "Install g++ or clang (on Debian and Ubuntu: apt install g++), or set CXX to one."
        )
    return compiler


def find_nvcc() -> str | None:
    if os.environ.get("TORCH_PAD_EXT_CUDA") == "0" or not FOR_LINUX:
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
        # Only Arm processors have a GPU of version 11.
        chosen = [n for n in chosen if n != 110 or platform.machine() == "aarch64"]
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


def cpu_commands(sources: list[str]) -> tuple[list[Command], Command]:
    """A command to compile each source, which it ends with, and one to link."""
    compiler = find_compiler()
    flags = SANITIZED if os.environ.get("TORCH_PAD_EXT_SANITIZE") == "1" else OPTIMIZED
    flags = [*flags, "-std=c++20", "-DNDEBUG", "-fPIC", "-ffp-contract=fast", "-fvisibility=hidden"]
    if FOR_LINUX:
        # Newer g++ leaves some register tiles unfused, and the tile depends on the threads.
        flags += ["--param=avoid-fma-max-bits=0"]
    commands = [[*compiler, *flags, *HEADERS, *words("CXXFLAGS"), "-c", name] for name in sources]
    if FOR_WINDOWS:
        commands += [[*compiler, "--target=x86_64-windows-msvc", *OPTIMIZED, "-c", PLATFORM_SOURCE]]
        system = ["-s"]
    elif FOR_MACOS:
        system = ["-Wl,-install_name,@rpath/_C.abi3.so", "-Wl,-rpath,@loader_path/../torch/lib"]
    else:
        system = ["-pthread", "-ldl"]
    return commands, [*compiler, "-shared", *words("LDFLAGS"), *LIBRARIES, *system]


def cuda_commands(sources: list[str], nvcc: str) -> tuple[list[Command], Command]:
    flags = [*HEADERS, "-DUSE_CUDA", "-O3", *architecture_flags(nvcc)]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
    # Torch's headers need C++20. The kernels compile faster without it.
    commands = [
        [nvcc, "-std=c++17" if name.endswith(".cu") else "-std=c++20", *flags, "-c", name]
        for name in sources
    ]
    # The runtime is linked in and hidden, so it does not have to match torch's.
    link = [nvcc, "-shared", "--cudart=static", "-Xlinker=--exclude-libs=ALL"]
    return commands, [*link, "--forward-unknown-to-host-compiler", *words("LDFLAGS"), *LIBRARIES]


def with_includes(path: Path, texts: dict[Path, str]) -> dict[Path, str]:
    """Adds the texts of a file and of all that it includes from csrc."""
    if path not in texts:
        texts[path] = path.read_text(encoding="utf-8")
        for name in re.findall(r'^#include "(.+)"', texts[path], re.MULTILINE):
            with_includes(CSRC / name, texts)
    return texts


class Build(build_ext):
    """Runs the compilers itself, since torch's rules need MSVC on Windows and a CUDA torch."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + (".pyd" if FOR_WINDOWS else ".abi3.so")

    def build_extension(self, extension: Extension) -> None:
        if NVCC and extension is CUDA:
            commands, link = cuda_commands(extension.sources, NVCC)
        else:
            commands, link = cpu_commands(extension.sources)
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            objects = list(pool.map(self.compile_once, commands))
        # A linker may write more files beside its result, which must stay out of the package.
        library = Path(self.get_ext_fullpath(extension.name))
        linked = Path(self.build_temp, library.name)
        options = link.index("-shared")
        self.spawn([*link[:options], *objects, *link[options:], "-o", str(linked)])
        library.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(linked), str(library))

    def compile_once(self, command: Command) -> str:
        """An object file, which is named after all that went into it and so can be reused."""
        source = Path(command[-1])
        inputs = [command, *with_includes(source, {}).values(), (TORCH / "version.py").read_text()]
        inputs += [words("NVCC_APPEND_FLAGS")] if command[0] == NVCC else []
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        target = Path(self.build_temp, f"{source.stem}-{digest}.o")
        if self.force or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            unfinished = target.with_suffix(".part.o")
            self.spawn([*command, "-o", str(unfinished)])
            unfinished.replace(target)
        return str(target)


class Wheel(bdist_wheel):
    """Torch loads the libraries, which link no Python. So a wheel suits free-threaded ones too."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


NVCC = find_nvcc()
BINDINGS = [file for file in files("bindings/**/*.cpp") if "cuda" not in file]
CPU = Extension(
    "torch_pad_ext._C",
    files("cpu/**/*.cpp", "plan/*.cpp", "select/*.cpp") + BINDINGS,
    py_limited_api=True,
)
CUDA = Extension(
    "torch_pad_ext._cuda",
    sorted(files("cuda/**/*.cu"), key=os.path.getsize, reverse=True)
    + files("bindings/cuda/*.cpp", "bindings/enable/call.cpp", "bindings/stock/hand_off.cpp")
    + files("bindings/stock/stock.cpp", "cuda/**/*.cpp", "plan/*.cpp", "select/*.cpp")
    + [PLATFORM_SOURCE],
    py_limited_api=True,
)

setup(
    ext_modules=[CPU, CUDA] if NVCC else [CPU],
    cmdclass={"build_ext": Build, "bdist_wheel": Wheel},
)
