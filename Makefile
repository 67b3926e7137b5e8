PYTHON ?= python3
BIN := .venv/bin
# The release that the tests and the figures were run with. A looser range may fetch a build of several GB.
TORCH := torch==2.13.0
READY := .venv/ready

.PHONY: demo test lint test-big fuzz bench

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-big: $(READY)
	$(BIN)/pytest -m big

CASES ?= 1000000
SEED ?= 1
fuzz: $(READY)
	PYTHONPATH=tests $(BIN)/python -m support.fuzz --cases $(CASES) --seed $(SEED)

bench: $(READY)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/growth.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]" setuptools wheel
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-build-isolation $(TORCH) deepspeed
	touch $@
