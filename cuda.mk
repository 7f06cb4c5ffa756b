# The CUDA checks. docs/cuda.md explains each.
.PHONY: cuda-check gpu-check gpu-steps gpu-build

# `make build`, but it fails without nvcc, if any kernel spills a register, or if the GEMM's loops
# lack the tensor cores' instructions. It needs no GPU.
CUDA_TOOLS := build/cuda_tools
cuda-check:
	rm -f $(BUILT) torch_pad_ext/_cuda.abi3.so
	NVCC_APPEND_FLAGS=-Xptxas=--warn-on-spills,--warning-as-error $(MAKE) build
	test -d $(CUDA_TOOLS) || $(PYTHON) -m pip install --quiet --target $(CUDA_TOOLS) \
	'nvidia-cuda-cuobjdump==13.*' 'nvidia-cuda-nvdisasm==13.*'
	$(PYTHON) tests/cuda/machine_code.py $(CUDA_TOOLS)/nvidia/cu13/bin torch_pad_ext/_cuda.abi3.so

# The rest use the machine's own Python, with its torch, NumPy, pytest and pytest-xdist, and install
# nothing. Each step starts with the build, which is quick once it has been made, so any can run alone.
GPU_PYTHON ?= python3
# The most seconds for the build and for a step after it.
GPU_BUILD_SECONDS ?= 240
GPU_STEP_SECONDS ?= 300
GPU_STEPS := gpu-report gpu-test-kernels gpu-test-layers gpu-memcheck gpu-racecheck gpu-synccheck
PRINT_ARCH := import torch; print("%d.%d" % torch.cuda.get_device_capability())
WITHIN := timeout --verbose --kill-after=5
STEP := $(WITHIN) $(GPU_STEP_SECONDS)
GPU_PYTEST := $(GPU_PYTHON) -m pytest -v -n 8
ALGORITHM_TESTS := tests/cuda/test_cuda_algorithms.py tests/cuda/test_cuda_pads.py \
	tests/cuda/test_cuda_around_stock.py
gpu-%: export PATH := $(subst $(abspath $(VENV))/bin:,,$(PATH))
gpu-%: export PYTHONUNBUFFERED := 1

# One step at a time, so that their lines print as they come. A failed one does not stop the next.
gpu-check:
	$(MAKE) --keep-going --jobs=1 $(GPU_STEPS)

gpu-steps:
	@printf '%s\n' $(GPU_STEPS)

# egg_info lets Python find the torch.compile backend's entry point from this folder.
gpu-build:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
	TORCH_CUDA_ARCH_LIST=$$($(GPU_PYTHON) -c '$(PRINT_ARCH)') $(WITHIN) $(GPU_BUILD_SECONDS) \
	$(GPU_PYTHON) setup.py egg_info build_ext --inplace --parallel 2
	test -f torch_pad_ext/_cuda.abi3.so

# The one step that judges everything, in under five minutes. It writes a table to send us. The
# benchmark starts no row in its last 30 seconds, and runs even if a test has failed.
GPU_REPORT := build/gpu-report.md
gpu-report: SHELL := bash
gpu-report: gpu-build
	set -o pipefail; { status=0; \
	OMP_NUM_THREADS=1 $(WITHIN) 90 $(GPU_PYTHON) -m pytest -q -n 8 --tb=line $(ALGORITHM_TESTS) \
	tests/cuda/test_cuda_gpu.py -k 'not 2_to_the_31 and not huge_tensor' || status=1; echo; \
	$(WITHIN) 195 $(GPU_PYTHON) -m benchmarks.gpu --seconds 165 || status=1; \
	exit $$status; } 2>&1 | tee $(GPU_REPORT)

# The tests of huge tensors take 24 GiB each, so a file's tests run in turn.
gpu-test-kernels: gpu-build
	OMP_NUM_THREADS=1 $(STEP) $(GPU_PYTEST) --dist loadfile tests/cuda tests/kernels \
	-k 'cuda and not cuda_host'

# The file that is left out imports diffusers, and has no CUDA case.
gpu-test-layers: gpu-build
	OMP_NUM_THREADS=1 $(STEP) $(GPU_PYTEST) tests/api tests/integration -k cuda \
	--ignore tests/integration/test_wrapped_forward.py

# Without torch's caching allocator, each tensor is an allocation whose bounds can be checked.
gpu-memcheck gpu-racecheck gpu-synccheck: gpu-%: gpu-build
	OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(STEP) compute-sanitizer --tool $* \
	--target-processes all --kernel-name kns=tpe --error-exitcode 1 --report-api-errors no \
	$(GPU_PYTEST) $(ALGORITHM_TESTS) \
	-k '$(if $(filter memcheck,$*),$(MEMORY_TESTS),$(BARRIER_TESTS))'

MEMORY_TESTS := uint8 or float32 or bfloat16 or misaligned
BARRIER_TESTS := (test_convolutions or way_round) and float32
