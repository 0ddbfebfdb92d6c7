# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/python -m

.PHONY: demo test test-slow test-stand-in test-gpu lint bench bench-gpu

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(RUN) pytest -q -n auto --maxprocesses 4

test-slow: .venv/has-test
	$(RUN) pytest -q -n auto --maxprocesses 4 -m slow

test-stand-in: .venv/has-test .venv/has-nvrtc
	$(RUN) pytest -q -n auto --maxprocesses 4 --backend stand-in

test-gpu: .venv/has-test .venv/has-cuda
	$(RUN) pytest -q --backend cuda

lint: .venv/has-test .venv/has-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(RUN) benchmarks.training --cold --chart docs/speed.png

bench-gpu: .venv/has-bench .venv/has-cuda
	$(RUN) benchmarks.optimizer --device cuda
	$(RUN) benchmarks.training --device cuda main large

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(RUN) pip install --quiet --editable '.[$*]'
	touch $@
