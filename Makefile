# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := $(BIN)/python -m
PYTEST := $(RUN) pytest -q -n auto --maxprocesses 4
# The GPU's targets use a Python that has CuPy as it is, since its machine may have no network.
ifneq ($(filter %-gpu,$(MAKECMDGOALS)),)
HAS_CUPY := $(shell $(PYTHON) -c "import importlib.util as u; print('yes' * bool(u.find_spec('cupy')))")
endif
GPU_RUN := $(if $(HAS_CUPY),$(PYTHON) -m,$(RUN))

.PHONY: demo test test-mpi test-no-jit test-slow test-stand-in test-gpu test-platforms record-oracles
.PHONY: lint bench bench-gpu

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(PYTEST) -m 'not (slow or mpi or stand_in)'

test-mpi: $(VENV)/has-test $(VENV)/has-mpi
	$(PYTEST) -m 'mpi and not slow'

test-no-jit: $(VENV)/has-test
	RUDA_JIT=0 $(PYTEST) -m 'not (slow or stand_in)'

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow

test-stand-in: $(VENV)/has-test $(VENV)/has-nvrtc
	$(PYTEST) --backend stand-in

test-gpu: $(if $(HAS_CUPY),,$(VENV)/has-test $(VENV)/has-cuda)
	-$(GPU_RUN) ruda check --backend cuda
	$(GPU_RUN) pytest -q -n auto --maxprocesses 8 --maxschedchunk 4 --backend cuda

test-platforms:
	tests/platforms/run

record-oracles: $(VENV)/has-test $(VENV)/has-oracles
	rm -rf tests/recorded
	$(RUN) pytest -q --record-oracles \
		$$(grep -rlE --include='test_*.py' '^from tests\.(recording|optim\.references) ' tests)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(RUN) benchmarks.training users main odd --cold --rounds 7 --chart docs/speed.png

bench-gpu: $(if $(HAS_CUPY),,$(VENV)/has-bench $(VENV)/has-cuda)
	$(GPU_RUN) benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(RUN) pip install --quiet --editable '.[$*]'
	touch $@
