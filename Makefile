PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test test-tpu gpu-check lint

quickstart: $(VENV)/installed
	$(BIN)/gshard-moe train --config=quickstart --workdir=runs/quickstart
	$(BIN)/gshard-moe eval --workdir=runs/quickstart
	$(BIN)/gshard-moe report --workdir=runs/quickstart

# Without --no-loadscope-reorder, xdist undoes the order that tests/conftest.py gives the files.
test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-tpu: $(VENV)/installed-tpu
	$(BIN)/pytest -q -m tpu

gpu-check: $(VENV)/installed-gpu
	$(BIN)/python benchmarks/gpu_check.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

$(VENV)/installed-tpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev,tpu]'
	touch $@

$(VENV)/installed-gpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[cuda,bench,dev]'
	touch $@
