PYTHON ?= python3
NEWER_PYTHON ?= python3.12
BIN := .venv/bin
# The test environments are installed without bytecode, since few of their modules are ever imported. Python must be
# allowed to write it, or each of the tests' many processes would compile those again.
unexport PYTHONDONTWRITEBYTECODE
NEWEST_MARKS ?= not exhaustive
NEWEST := .venv/newest
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
KERNEL_SOURCES := $(wildcard jaxspec/cpu_kernels/*.h jaxspec/cpu_kernels/*.cc)
# These need no PyTorch. The Mosaic GPU kernels are tested only here, since Python 3.11's JAX is too old for them.
NEWEST_TESTS := tests/ops/test_kernels.py tests/ops/test_attention.py tests/ops/test_pallas_backends.py \
	tests/ops/test_public_kernels.py $(wildcard tests/ops/test_mosaic_*.py tests/e2e/test_without_*.py)
ifeq ($(shell uname -s),Linux)
CUDA_COMPILER := .venv/cuda-compiler/.installed
# This installs XLA's GPU compiler for the JAX in $(1), into the folder $(2), which only the tests see.
# With no GPU, JAX logs an error whenever it finds the plugin.
install_cuda_compiler = version=$$($(1)/python -c "import jax; print(jax.__version__)") && \
	$(1)/pip install --quiet --upgrade --target $(2) "jax-cuda13-plugin==$$version" "nvidia-cuda-nvcc>=13,<14"
endif

.PHONY: demo test test-all test-quick install-newest test-newest test-newest-all lint notebooks bench gpu-check

demo: .venv/.installed
	$(BIN)/jaxspec generate HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 128

test: .venv/.installed-dev $(CUDA_COMPILER)
	$(PYTEST) -m "not exhaustive"

test-all: .venv/.installed-dev $(CUDA_COMPILER)
	$(PYTEST)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not exhaustive and not real_weights and not gpu_compile"

# JAX's newest releases need Python 3.12. The wheel is built from a copy, so that another install can run beside it.
install-newest:
	rm -rf $(NEWEST)
	$(NEWER_PYTHON) -m venv $(NEWEST)
	mkdir $(NEWEST)/source && cp -RP pyproject.toml setup.py README.md LICENSE jaxspec convert pallas_kernels $(NEWEST)/source
	$(NEWEST)/bin/pip wheel --quiet --no-deps --wheel-dir $(NEWEST) $(NEWEST)/source
	$(NEWEST)/bin/pip install --quiet --no-compile $(NEWEST)/*.whl hypothesis pytest pytest-xdist
	$(call install_cuda_compiler,$(NEWEST)/bin,$(NEWEST)/.venv/cuda-compiler)

# The tests are copied, so that they import the wheel and not the checkout.
test-newest: install-newest
	cp -r pyproject.toml tests benchmarks $(NEWEST)
	cd $(NEWEST) && bin/pytest -n 2 -m "$(NEWEST_MARKS)" $(NEWEST_TESTS)

# This adds the further cases of those tests, and the whole steps of real models with the Mosaic GPU kernels.
test-newest-all:
	$(MAKE) test-newest NEWEST_MARKS= NEWEST_TESTS="$(NEWEST_TESTS) $(wildcard tests/ops/test_gpu_*.py)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: .venv/.installed-dev
	rm -rf notebooks/scratch
	$(BIN)/python notebooks/run.py notebooks/*.ipynb

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/decode.py --model HuggingFaceTB/SmolLM3-3B --draft ngram --only plain n-gram "no draft named"
	$(BIN)/python benchmarks/parity.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/depths.py
	$(BIN)/python benchmarks/first_answer.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/workloads.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/step_cost.py
	$(BIN)/python benchmarks/audio.py
	$(BIN)/python benchmarks/convert.py
	$(BIN)/python benchmarks/precision_loss.py
	$(BIN)/python benchmarks/precision_start_up.py
	$(BIN)/python benchmarks/rollout.py
	$(BIN)/python benchmarks/update_weights.py
	$(BIN)/python benchmarks/structured.py
	$(BIN)/python -m benchmarks.scoring

# Where JAX, Flax, PyTorch and transformers are installed already, run the script itself: it needs no network.
gpu-check: $(if $(shell nvidia-smi -L 2>/dev/null),.venv/.installed-cuda,.venv/.installed-dev $(CUDA_COMPILER))
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml setup.py $(KERNEL_SOURCES) | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml setup.py $(KERNEL_SOURCES) | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[dev]"
	touch $@ .venv/.installed

.venv/.installed-cuda: .venv/.installed-dev
	$(BIN)/pip install --editable ".[cuda,dev]"
	touch $@

.venv/cuda-compiler/.installed: pyproject.toml | .venv/.installed-dev
	$(call install_cuda_compiler,$(BIN),$(@D))
	touch $@
