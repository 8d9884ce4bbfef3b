# Each target installs what it needs into .venv, and again whenever pyproject.toml changes.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# One call for each kind of CPU kernel.
SLICE := tests/kernels/test_every_kernel.py
RECORDED := real fitted graphs filters clustering estimators linkage reductions training core metrics \
	neighbours gradients pairwise cliffs memory dask startup sweep

.PHONY: demo test soak test-arm test-lowest lint bench record docs gpu-check
# Two pip processes must not write to one environment at once.
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# The tests start many processes, each of which would compile the source if bytecode is not kept.
test: $(VENV)/.installed-test
	$(BIN)/python -m compileall -q skdist kernels tests
	$(BIN)/python -m pytest -n auto $(ARGS)

# Random cases on generated and real data. For example: make soak ARGS="--minutes 30"
soak: $(VENV)/.installed-test $(VENV)/.installed-bench
	$(BIN)/python tests/soak $(ARGS)

# These two set themselves up under build/. The first runs on an emulated AArch64 CPU, and then
# searches again without the dot product instruction, which older cores lack.
test-arm: | $(BIN)/python
	PYTHON=$(abspath $(BIN)/python) .ci/test-arm $(SLICE) $(ARGS)
	NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=+neon .ci/test-arm $(SLICE) -k prefilters

test-lowest:
	PYTHON=$(PYTHON) .ci/test-lowest $(SLICE) tests/inputs/test_pandas.py \
		tests/kernels/test_compile_cache.py $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For example: make bench GROUP="core metrics" ARGS="-k cosine"
bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(GROUP) $(ARGS)

# The figures of the manual and the README. With GROUP, only those groups are measured again.
record: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(or $(GROUP),$(RECORDED)) --json doc/benchmarks.json $(ARGS)
	$(BIN)/python doc/_ext/summary.py

docs: $(VENV)/.installed-docs
	$(BIN)/python -m sphinx -W --keep-going -b html doc doc/_build

# Installs nothing: pass a PYTHON that has CuPy. The script lists what else it needs.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
