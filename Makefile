# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find mmrt include -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi' -o -name '*.[ch]')
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' mmrt/__init__.py)

# Runs the tests with the marks $(1): a file at a time on every core, and then those that need the machine to themselves.
# With ARGS, it runs them in one process.
define run_tests
	$(if $(ARGS),$(BIN)/python -m pytest -m '$(1)' $(ARGS),\
	$(BIN)/python -m pytest -m '$(1) and not alone' -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
	&& $(BIN)/python -m pytest -m '$(1) and alone')
endef

.PHONY: build demo test test-external test-installs fuzz lint bench bench-weights bench-corpus bench-applications bench-swaps bench-workers
.PHONY: bench-service bench-batcher bench-precisions bench-published bench-scaling bench-fallbacks clean

build: $(VENV)/built
	@$(BIN)/python -m compileall -q mmrt

demo: build
	$(BIN)/python -m benchmarks.demo

test: build
	$(call run_tests,not external)

test-external: build $(VENV)/with-external
	$(call run_tests,external)

# Needs python3.10 to python3.14 on the PATH.
test-installs: build $(VENV)/with-external
	MMRT_TEST_INSTALLS=all $(BIN)/python -m pytest -m external tests/external/test_install.py $(ARGS)

# Needs clang.
fuzz: build $(VENV)/with-fuzz
	$(BIN)/python -m fuzz $(ARGS)

lint: build $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: build $(VENV)/tf2onnx
	$(BIN)/python -m benchmarks.runtimes $(ARGS)

bench-precisions: build $(VENV)/tf2onnx
	$(BIN)/python -m benchmarks.precisions $(ARGS)

bench-weights: build $(VENV)/with-peers
	$(BIN)/python -m benchmarks.weights $(ARGS)

bench-corpus: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.corpus $(ARGS)

bench-applications: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.applications $(ARGS)

bench-swaps: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.swaps $(ARGS)

bench-workers: build $(VENV)/tf2onnx
	$(BIN)/python -m benchmarks.workers $(ARGS)

bench-service: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.workers --service $(ARGS)

bench-batcher: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.workers --batcher $(ARGS)

bench-published: build $(VENV)/with-external
	$(BIN)/python -m benchmarks.published $(ARGS)

bench-scaling: build $(VENV)/tf2onnx
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-fallbacks: build
	$(BIN)/python -m benchmarks.fallbacks $(ARGS)

clean:
	rm -rf $(VENV) build dist wheelhouse *.egg-info
	find mmrt -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml setup.py mmrt/__init__.py $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@

# Named so, the installed mmrt gives the extra's packages. By its folder, pip would build the extensions again.
$(VENV)/with-%: pyproject.toml | $(VENV)/built
	$(BIN)/pip install --quiet 'mmrt[$*]==$(VERSION)'
	@touch $@

# Without its dependencies, as it pins a protobuf older than TensorFlow's.
$(VENV)/tf2onnx: $(VENV)/with-peers
	$(BIN)/pip install --quiet --no-deps tf2onnx
	@touch $@
