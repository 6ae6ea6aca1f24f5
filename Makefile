PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEER := .venv-peer
TORCH := torch==2.13.0

.PHONY: demo test lint docs bench soak

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.base
	$(BIN)/python -m dask_rig.options.reference docs/options.md

bench: $(VENV)/.dev $(PEER)/.ready
	$(BIN)/python benchmarks/startup.py --peer-python $(PEER)/bin/python $(BENCH_FLAGS)
	$(BIN)/python benchmarks/watching.py

soak: $(VENV)/.dev
	tests/gpusim/gpusim run two -- $(BIN)/python tests/chaos.py --faults 250 --seed $(or $(SEED),1)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable . numpy
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[test,lint]' $(TORCH)
	touch $@

# dask-cuda pins its own version of distributed, so it gets its own environment.
$(PEER)/.ready:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet 'dask-cuda==26.10.*' cuda-bindings bokeh $(TORCH)
	touch $@
