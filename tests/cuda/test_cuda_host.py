"""The CUDA kernels pass their tests on the host stand-in, and the stand-in catches real faults."""

import shutil

import cuda_stand_in
import pytest

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ and its sanitizers")

ALGORITHMS, OPERATORS = "tests/cuda/test_cuda_algorithms.py", "tests/kernels/test_operators.py"
PADS = "tests/cuda/test_cuda_pads.py"
OTHERS = [f"tests/cuda/test_cuda_{name}.py" for name in ("around_stock", "tuning", "faults")]
EMPTY = "batch", "in_channels", "out_channels"


def run(tmp_path, tests, replacements=()):
    library = cuda_stand_in.build(tmp_path / "stand_in.so", replacements)
    result = cuda_stand_in.run_tests(library, "-q", "-x", *tests, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_every_algorithm_passes(tmp_path):
    status, output = run(tmp_path, [ALGORITHMS, PADS, *OTHERS])
    assert status == 0 and "skipped" not in output, output


def test_the_cases_of_the_cpu_kernels_pass(tmp_path):
    tests = [
        f"{OPERATORS}::test_pad_and_its_adjoint_match_the_oracle[cpu-torch.float32-kernel]",
        f"{OPERATORS}::test_convolutions_match_the_oracle[cpu-torch.float32-kernel]",
        f"{OPERATORS}::test_an_infinite_value_reaches_only_its_own_terms[cpu-kernel]",
        f"{OPERATORS}::test_kernel_fake_and_reference_raise_the_same_errors[cpu]",
        *[f"{OPERATORS}::test_empty_operands[cpu-{{'{name}': 0}}-kernel]" for name in EMPTY],
    ]
    status, output = run(tmp_path, tests)
    assert status == 0 and "7 passed" in output, output


@pytest.mark.parametrize(
    ("name", "right", "wrong", "test", "report"),
    [
        pytest.param(
            "pad/general.cu",
            "if (index >= count) return;",
            "if (index > count) return;",
            f"{PADS}::test_pad[torch.float32-general]",
            "AddressSanitizer: heap-buffer-overflow",
            id="index",
        ),
        pytest.param(
            "conv/implicit_gemm/implicit_gemm.cu",
            "arch::wait_for_copies();\n    __syncthreads();",
            "__syncthreads();\n    arch::wait_for_copies();",
            f"{ALGORITHMS}::test_convolutions[torch.float32-gemm_128x128]",
            "ldmatrix read a row that is not written",
            id="copy",
        ),
        pytest.param(
            "conv/depthwise/depthwise.cu",
            "__syncthreads();  // The sums are written.",
            "",
            f"{ALGORITHMS}::test_convolutions[torch.float32-depthwise]",
            "Not equal to tolerance",
            id="barrier",
        ),
        pytest.param(
            "pad/adjoint_rows.cu",
            "last.before % kWidth == 0",
            "true",
            f"{PADS}::test_pad_adjoint[torch.float32-rows]",
            "misaligned address",
            id="alignment",
        ),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, name, right, wrong, test, report):
    path, planted = cuda_stand_in.CSRC / "cuda" / name, tmp_path / name.split("/")[-1]
    assert right in path.read_text()
    planted.write_text(path.read_text().replace(right, wrong))
    status, output = run(tmp_path, [test], {path: planted})
    assert status != 0 and report in output, output
