PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEER := .venv-peer
OLDEST := .venv-oldest
TORCH := torch==2.13.0

# Optional packages that Dask loads if it finds them, so both sides of a benchmark need them.
ALSO_IN_OURS := bokeh lz4 numba-cuda prometheus-client

# What leans most on distributed's private names, or on its scheduling.
ON_OLDEST := $(addprefix tests/test_,$(addsuffix .py,distributed_internals cluster draining \
	restarts spilling_workers gang monitor ssh))

.PHONY: demo test test-docs test-oldest lint docs bench soak

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(TEST_FLAGS)

test-docs: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(TEST_FLAGS) tests/docs

# distributed-ucxx pins the oldest distributed that we support, so this covers both.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -n 2 --dist worksteal $(TEST_FLAGS) tests/ucx $(ON_OLDEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.base
	$(BIN)/python -m dask_rig.options.reference docs/options.md

bench: $(VENV)/.dev $(PEER)/.ready
	$(BIN)/python benchmarks/startup.py --peer-python $(PEER)/bin/python $(BENCH_FLAGS)
	$(BIN)/python benchmarks/spilling.py --peer-python $(PEER)/bin/python $(BENCH_FLAGS)
	$(BIN)/python benchmarks/training.py --peer-python $(PEER)/bin/python $(BENCH_FLAGS)
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/filling.py
	$(BIN)/python benchmarks/scaling.py
	tests/gpusim/gpusim run one -- $(BIN)/python benchmarks/status.py

soak: $(VENV)/.dev
	tests/gpusim/gpusim run two -- $(BIN)/python tests/chaos.py --faults 250 --seed $(or $(SEED),1)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base dropin/pyproject.toml
	$(BIN)/pip install --quiet --editable '.[test,test-cloud,lint]' --editable dropin $(TORCH)
	@# Only the schema of its CRD is wanted, so it stays off the import path.
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/share/dask-kubernetes dask-kubernetes
	touch $@

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable '.[test,ucx-cu13]' $(TORCH)
	touch $@

# dask-cuda pins its own version of distributed, so it gets its own environment.
$(PEER)/.ready:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet 'dask-cuda==26.10.*' cuda-bindings $(ALSO_IN_OURS) $(TORCH)
	touch $@
