"""A GPU that cannot run our code, or a broken one. Only the host stand-in can pretend to those."""

import cuda_cases
import oracle
import pytest
import torch
from cases import CONSTANT
from cuda_cases import GEMMS, assert_matches, calls_of, forced, layer, ops, pretending, private

import torch_pad_ext as tpe

pytestmark = cuda_cases.needs_stand_in

NO_MEMORY, OLD_DRIVER, NO_IMAGE, NEW_PTX, FAILED_ASSERTION = 2, 35, 209, 222, 710


@pytest.fixture
def gpu():
    with pretending() as pretence:
        yield pretence


@pytest.mark.parametrize("status", [OLD_DRIVER, NO_IMAGE, NEW_PTX])
def test_a_gpu_without_our_code_is_asked_once_and_gets_no_launch(gpu, status):
    gpu.status = status
    assert bytes(private.cuda_obstacle(-1)).decode() == f"status {status}"
    gpu.status = 0
    x = torch.randn(1, 8, 9)
    with tpe.enable(), tpe.tune():
        assert_matches(torch.nn.functional.pad(x, (1, 1), "reflect"), oracle.pad(x, [1, 1], [1]))
        for name, arguments in calls_of(layer((2, 8, 9, 5), 1, 3, 2, 1, 8)).items():
            assert_matches(getattr(ops, name)(*arguments), getattr(oracle, name)(*arguments), name)
    with pytest.raises(RuntimeError, match=f"cannot run on cuda.* .status {status}"):
        ops.pad(x, [1, 1], [CONSTANT])
    with pytest.raises(RuntimeError, match=f"cannot run on cuda.* .status {status}"):
        ops.conv(*calls_of(layer((1, 1, 2, 2, 2, 2), 1, 2, 1))["conv"])
    assert (gpu.probes, gpu.launches) == (1, 0)


def test_code_for_a_gpu_before_sm_80_never_reaches_the_tensor_cores(gpu):
    gpu.ptx_version = 75
    with forced(GEMMS[0]) as ran:
        ops.conv(*calls_of(layer((1, 8, 9), 8, 3, 1), torch.float16)["conv"])
    assert ran == {"general"}


@pytest.mark.parametrize(("width", "doing"), [(1, "launching"), (2**50, "allocating")])
def test_a_broken_device_is_neither_out_of_memory_nor_hidden(gpu, width, doing):
    ops.pad(torch.ones(2), [0, 1], [CONSTANT])
    gpu.status = FAILED_ASSERTION
    with pytest.raises(RuntimeError, match=f"CUDA error: status 710, .* {doing}") as caught:
        ops.pad(torch.ones(2), [0, width], [CONSTANT])
    assert caught.type is RuntimeError


def test_a_device_too_full_to_answer_is_asked_again(gpu):
    gpu.status = NO_MEMORY
    with pytest.raises(RuntimeError, match="status 2, as torch_pad_ext was loading"):
        ops.pad(torch.ones(2), [0, 1], [CONSTANT])
    gpu.status = 0
    assert ops.pad(torch.ones(2), [0, 1], [CONSTANT]).tolist() == [1, 1, 0]
    gpu.status = NO_MEMORY
    with pytest.raises(torch.OutOfMemoryError):
        ops.pad(torch.ones(2), [0, 2**50], [CONSTANT])
