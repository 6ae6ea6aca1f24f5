PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEER := .venv-peer
OLDEST := .venv-oldest
TORCH := torch==2.13.0

# Optional packages that Dask loads if it finds them, so both sides of a benchmark need them.
ALSO_IN_OURS := bokeh lz4 numba-cuda prometheus-client

.PHONY: demo test test-oldest lint docs bench soak

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2

# distributed-ucxx pins the oldest distributed that we support, so this covers both.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -n 2 --override-ini norecursedirs=gpusim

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

soak: $(VENV)/.dev
	tests/gpusim/gpusim run two -- $(BIN)/python tests/chaos.py --faults 250 --seed $(or $(SEED),1)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base dropin/pyproject.toml
	$(BIN)/pip install --quiet --editable '.[test,lint]' --editable dropin $(TORCH)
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
