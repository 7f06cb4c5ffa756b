# The CUDA checks. docs/cuda.md explains each.
.PHONY: cuda-check gpu-check gpu-build gpu-test gpu-sanitize gpu-bench

# `make build`, but it fails without nvcc or if any kernel spills a register. It needs no GPU.
cuda-check:
	rm -f $(BUILT) torch_pad_ext/_cuda.abi3.so
	NVCC_APPEND_FLAGS=-Xptxas=--warn-on-spills,--warning-as-error $(MAKE) build
	test -f torch_pad_ext/_cuda.abi3.so

# The rest use the machine's own Python, with its torch, NumPy, pytest and pytest-xdist, and install
# nothing. Every step after the build runs even if an earlier one fails.
GPU_PYTHON ?= python3
PRINT_ARCH := import torch; print("%d.%d" % torch.cuda.get_device_capability())
GPU_TOOLS := memcheck racecheck synccheck
gpu-%: export PATH := $(subst $(abspath $(VENV))/bin:,,$(PATH))
gpu-%: export PYTHONUNBUFFERED := 1

gpu-check: gpu-build
	$(MAKE) --keep-going --jobs --output-sync=target gpu-test gpu-sanitize; \
	status=$$?; $(MAKE) gpu-bench && exit $$status

# egg_info lets Python find the torch.compile backend's entry point from this folder.
gpu-build:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
	TORCH_CUDA_ARCH_LIST=$$($(GPU_PYTHON) -c '$(PRINT_ARCH)') \
	$(GPU_PYTHON) setup.py egg_info build_ext --inplace --parallel 2
	test -f torch_pad_ext/_cuda.abi3.so

gpu-test:
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q -n 8 --dist loadfile -k 'cuda and not cuda_host'

gpu-sanitize: $(GPU_TOOLS:%=gpu-sanitize-%)

# Without torch's caching allocator, each tensor is an allocation whose bounds can be checked.
gpu-sanitize-%:
	OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	compute-sanitizer --tool $* --kernel-name kns=tpe --error-exitcode 1 --report-api-errors no \
	$(GPU_PYTHON) -m pytest -q tests/cuda/test_cuda_algorithms.py tests/cuda/test_cuda_padded.py \
	-k '$(if $(filter memcheck,$*),$(MEMORY_TESTS),$(BARRIER_TESTS))'

MEMORY_TESTS := uint8 or float32 or bfloat16 or misaligned
BARRIER_TESTS := test_convolutions and float32

gpu-bench:
	$(GPU_PYTHON) -m benchmarks.gpu
