# Most targets build .venv first. PYTHON must be 3.11 or later.
PYTHON ?= python3
# TORCH=2.11, NUMBA=0.62 or TRANSFORMERS=4.57 selects another version, in an environment of its own.
VENV ?= .venv$(if $(TORCH),-torch-$(TORCH))$(if $(NUMBA),-numba-$(NUMBA))$(if $(TRANSFORMERS),-hf-$(TRANSFORMERS))
BIN := $(VENV)/bin
# Inductor compiles few graphs here, so a precompiled header costs more than it saves.
PYTEST := OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 \
	TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0 \
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
KERNEL_TESTS := $(patsubst %,tests/test_%.py,accuracy cpu_paths guarded layouts modules padding) \
	$(patsubst %,tests/distributed/test_%.py,heads losses norms)

# Python then compiles only the modules that are imported, which is quicker than pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench gpu-smoke test-gpu bench-gpu
.PHONY: test-long test-generic test-install docs

# make demo FILES="a.wav b.flac" runs it on your own recordings.
demo: $(VENV)/demo
	$(BIN)/python examples/demo.py $(FILES)
	$(BIN)/python examples/transcribe.py $(FILES)

# Reordering would leave the files of a few long compilations to the end, on one core.
test: $(VENV)/dev
	$(PYTEST) --dist loadfile --no-loadscope-reorder $(ARGS)

# Adds every combination of settings, Triton on large inputs, the long compilations, and other CPUs.
test-all: $(VENV)/dev test-generic
	$(PYTEST) --dist loadfile --no-loadscope-reorder --thorough $(ARGS)
	$(PYTEST) --stand-in --thorough tests/device

test-long: SEEDS ?= 400
test-long: $(VENV)/dev
	SEEDS=$(SEEDS) $(PYTEST) tests/test_guarded.py $(ARGS)

# The kernels, compiled for a CPU without vector extensions.
test-generic: $(VENV)/dev
	NUMBA_CPU_NAME=generic $(PYTEST) --dist loadfile $(KERNEL_TESTS) $(ARGS)

test-install: $(VENV)/dev
	PYTHON=$(PYTHON) $(BIN)/python -m pytest tests/installation.py $(ARGS)

docs: $(VENV)/dev
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs docs/_build

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev
	$(BIN)/python -m benchmarks $(ARGS)

# These three install nothing: they run in the environment of $(PYTHON), which has a CUDA build of torch.
gpu-smoke:
	PYTHONPATH=src $(PYTHON) -m tests.device $(ARGS)

test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest --cuda --numprocesses auto --maxprocesses 16 $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(ARGS)

$(VENV)/demo $(VENV)/dev: $(VENV)/%: pyproject.toml $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet --no-compile \
		--constraint $(VENV)/constraints.txt --editable ".[$*]"
	touch $@

# A selected version brings its own Triton, llvmlite and NumPy, or sentence-transformers.
$(VENV)/constraints.txt: constraints.txt | $(BIN)/python
	sed -E -e '/^#/d' \
		$(if $(TORCH),-e '/^triton==/d; s/^torch==.*/torch==$(TORCH).*/') \
		$(if $(TRANSFORMERS),-e '/^sentence-/d; s/^transformers==.*/transformers==$(TRANSFORMERS).*/') \
		$(if $(NUMBA),-e '/^(llvmlite|numpy)==/d; s/^numba==.*/numba==$(NUMBA).*/') $< > $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
