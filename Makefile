# Most targets build .venv first. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench test-gpu bench-gpu

# make demo FILES="a.wav b.flac" runs it on your own recordings.
demo: .venv/demo
	$(BIN)/python examples/demo.py $(FILES)

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

# These two install nothing: they run in the environment of $(PYTHON), which has a CUDA build of torch.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest --cuda $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(ARGS)

.venv/demo .venv/dev: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
