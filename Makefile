PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Without --no-loadscope-reorder, xdist undoes the order that tests/conftest.py gives the files.
PYTEST = $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: quickstart test test-all test-jax test-asan test-avx2 test-arm test-tpu gpu-check lint

quickstart: $(VENV)/installed
	$(BIN)/gshard-moe train --config=quickstart --workdir=runs/quickstart
	$(BIN)/gshard-moe eval --workdir=runs/quickstart
	$(BIN)/gshard-moe report --workdir=runs/quickstart

test: $(VENV)/installed-dev
	$(PYTEST) -m 'not slow and not tpu'

test-all: $(VENV)/installed-peers
	$(PYTEST)

# One test of each kind that a new JAX is likely to break.
test-jax: $(VENV)/installed-dev
	$(PYTEST) tests/kernels tests/routing tests/sharding tests/hardware tests/layers/test_moe.py \
		tests/planning/test_gpu_compiler.py tests/planning/test_gpu_optimizer.py \
		tests/test_plugins.py \
		tests/cluster/test_processes.py::test_a_signal_to_one_saves_all_and_a_death_ends_all \
		tests/cluster/test_launchers.py::test_pods_keep_compiled_programs_only_if_all_will_find_them \
		tests/metrics/test_scores.py::test_mecab_is_used_or_asked_for \
		tests/planning/test_tpu_presets.py::test_fused_attention_is_a_kernel_that_one_must_ask_for \
		tests/training/test_layouts.py::test_own_rules_for_each_part_without_a_capacity \
		'tests/released/test_runs.py::test_on_one_device[c5eb914-muon-decode]' \
		'tests/released/test_runs.py::test_on_one_device[c5eb914-muon-resume_and_score]' \
		'tests/released/test_runs.py::test_on_eight_devices[adamw-resume_and_score]'

test-asan test-avx2 test-arm: test-%: $(VENV)/installed-dev
	tests/kernels/other_builds.sh $(BIN)/python $*

test-tpu: $(VENV)/installed-tpu
	$(BIN)/pytest -q -m tpu

gpu-check: $(VENV)/installed-gpu
	LD_LIBRARY_PATH=$(abspath $(VENV))/cuda12/nvidia/cublas/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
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

$(VENV)/installed-peers: $(VENV)/installed-dev
	$(BIN)/python -m pip install -q -e '.[dev,peers]'
	touch $@

$(VENV)/installed-tpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev,tpu]'
	touch $@

# CTranslate2 needs CUDA 12's cuBLAS. It gets a folder of its own, or JAX would load it too.
$(VENV)/installed-gpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[cuda,bench,dev]'
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(VENV)/cuda12 nvidia-cublas-cu12
	touch $@
