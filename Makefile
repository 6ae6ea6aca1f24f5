PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEER := .venv-peer
RAY := .venv-ray
DAFT := .venv-daft
OLDEST := .venv-oldest
CUDA := .venv-cuda
TORCH := torch==2.13.0
OLD_TORCH := 2.4.0 2.7.1
CUPY_VERSION := 14.2.0

# Optional packages that Dask loads if it finds them, so both sides of a benchmark need them.
ALSO_IN_OURS := bokeh lz4 numba-cuda prometheus-client
FOR_PIPELINES := pandas pillow pyarrow transformers $(TORCH)

# What leans most on distributed's private names, or on its scheduling.
ON_OLDEST := tests/quick/upstream $(addprefix tests/slow/,deploy/test_cluster.py \
	launch/test_draining.py launch/test_restarts.py worker/test_spilling_workers.py \
	worker/test_host_speed.py transfer/test_same_host.py pipeline/test_scheduling.py gang/test_gang.py)

# These kill or freeze processes and wait for the outcome, which `make test` has no time for.
FAULT_TESTS := $(addprefix tests/slow/,test_chaos.py launch/test_draining.py \
	launch/test_restarts.py process/test_ownership.py writing/test_kills.py \
	writing/test_on_a_cluster.py script/test_children.py monitor/test_faults_in_view.py)

# These start many processes that import torch or Numba, which `make test` has no time for either.
LONG_TESTS := $(addprefix tests/slow/,gang store transfer worker)

BENCHMARKS := startup spilling training training_feed programs tasks tpch moving pipeline steps \
	tiles partitions resuming watching filling scaling

.PHONY: demo test test-long test-faults test-quick test-cuda test-docs test-frameworks test-sites \
	test-oldest test-old-torch test-benchmarks test-environments lint docs bench soak hardware-pack \
	hardware-check hardware-rehearsal

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(TEST_FLAGS) \
		$(addprefix --ignore=,$(LONG_TESTS) $(FAULT_TESTS))

test-long: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(TEST_FLAGS) $(LONG_TESTS)

test-faults: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(TEST_FLAGS) $(FAULT_TESTS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(TEST_FLAGS) tests/quick

# RMM's wheel needs a real driver, so its tests belong to hardware-check.
test-cuda: $(CUDA)/.ready
	$(CUDA)/bin/python tests/gpusim-runtime/gpusim-runtime $(CUDA)/bin/python -m pytest \
		-n 2 --dist worksteal --simulated-cuda -m 'not rmm' $(TEST_FLAGS) \
		tests/cuda tests/gpu

test-docs: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 $(TEST_FLAGS) tests/docs

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest -n 2 --dist worksteal $(TEST_FLAGS) tests/frameworks

# These mostly wait. Some labs have fixed ports, so a file's tests go one at a time.
test-sites: $(VENV)/.dev
	$(BIN)/python -m pytest -n 4 --dist loadfile $(TEST_FLAGS) tests/sites

# distributed-ucxx pins the oldest distributed that we support, so this covers both.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -n 3 --dist worksteal $(TEST_FLAGS) tests/ucx $(ON_OLDEST)

test-old-torch: $(OLD_TORCH:%=.venv-torch-%/.ready)
	for version in $(OLD_TORCH); do \
		.venv-torch-$$version/bin/python -m pytest $(TEST_FLAGS) \
			tests/slow/gang/test_torch_releases.py || exit; \
	done

test-environments: $(CUDA)/.ready $(OLDEST)/.ready $(OLD_TORCH:%=.venv-torch-%/.ready)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What derives from the options' declarations, and then the site.
docs: $(VENV)/.dev
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

define run_benchmarks
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(1) || exit; done
	tests/gpusim/gpusim run one -- $(BIN)/python benchmarks/status.py $(1)
endef

bench: $(VENV)/.frameworks $(PEER)/.ready $(RAY)/.ready $(DAFT)/.ready
	$(call run_benchmarks,--peer-python $(PEER)/bin/python --ray-python $(RAY)/bin/python \
		--daft-python $(DAFT)/bin/python $(BENCH_FLAGS))

# Only that each still runs, so without the peers, and with no figure checked.
test-benchmarks: $(VENV)/.dev
	$(call run_benchmarks,--tiny)

soak: $(VENV)/.dev
	tests/gpusim/gpusim run eight -- $(BIN)/python tests/chaos.py --faults 250 --seed $(or $(SEED),1)
	$(BIN)/python tests/chaos_write.py --runs 200 --seed $(or $(SEED),1)000

# For a GPU host with no network: pack here, for its Python, and copy the whole folder there.
hardware-pack:
	$(PYTHON) tests/hardware/pack.py $(HOST_PYTHON)

hardware-check:
	$(PYTHON) tests/hardware/check.py $(if $(REPORT),--report '$(REPORT)')

hardware-rehearsal: $(CUDA)/.ready
	$(CUDA)/bin/python tests/hardware/check.py --simulated $(if $(REPORT),--report '$(REPORT)')

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base dropin/pyproject.toml
	$(BIN)/pip install --quiet --editable '.[test,test-cloud,docs,lint]' --editable dropin $(TORCH)
	@# Only the schema of its CRD is wanted, so it stays off the import path.
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/share/dask-kubernetes dask-kubernetes
	touch $@

$(VENV)/.frameworks: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[test-frameworks]' $(TORCH)
	touch $@

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable '.[test,ucx-cu13]' $(TORCH)
	touch $@

# The CUDA builds of the libraries, for tests/gpusim-runtime, whose README has the reasons.
$(CUDA)/.ready: pyproject.toml tests/gpusim-runtime/build-dynamic
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/pip install --quiet --no-compile --editable '.[test-cuda]' \
		torch==2.14.1 cupy-cuda13x==$(CUPY_VERSION) 'cython==3.2.*' \
		'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-profiler-api==13.0.*'
	CUPY_INSTALL_USE_STUB=1 $(CUDA)/bin/pip download --quiet --no-deps --no-binary cupy \
		--dest $(CUDA)/share cupy==$(CUPY_VERSION)
	tar xf $(CUDA)/share/cupy-$(CUPY_VERSION).tar.gz -C $(CUDA)/share
	$(CUDA)/bin/python tests/gpusim-runtime/build-dynamic cupy $(CUDA)/share/cupy-$(CUPY_VERSION)
	touch $@

# The oldest torch that we support, and the last whose store refuses a listening socket with libuv.
.venv-torch-%/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge python=3.11 pip 'pytorch=$*=cpu_generic*'
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . pytest pytest-timeout
	touch $@

$(RAY)/.ready:
	$(PYTHON) -m venv $(RAY)
	$(RAY)/bin/pip install --quiet 'ray[data]' $(FOR_PIPELINES)
	touch $@

$(DAFT)/.ready:
	$(PYTHON) -m venv $(DAFT)
	$(DAFT)/bin/pip install --quiet daft $(FOR_PIPELINES)
	touch $@

# dask-cuda pins its own version of distributed, so it gets its own environment.
$(PEER)/.ready:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet 'dask-cuda==26.10.*' cuda-bindings $(ALSO_IN_OURS) $(TORCH)
	touch $@
