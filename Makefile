PYTHON ?= python3
BIN := .venv/bin
# The release that the tests and the figures were run with. A looser range may fetch a build of several GB.
TORCH := torch==2.13.0
READY := .venv/ready
SERVERS := .venv/servers
AZURITE := azurite@3.37.0

.PHONY: demo test lint docs wheel test-big fuzz bench bench-remote servers

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint docs wheel servers
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build

wheel: $(READY)
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python -m venv --clear --without-pip build/empty
	$(BIN)/pip --python build/empty/bin/python install --quiet --no-compile dist/*.whl
	build/empty/bin/python -I tests/installed.py
	rm -rf build/empty

test-big: servers
	$(BIN)/pytest -m big

CASES ?= 1000000
SEED ?= 1
fuzz: $(READY)
	PYTHONPATH=tests $(BIN)/python -m support.fuzz --cases $(CASES) --seed $(SEED)
	PYTHONPATH=tests $(BIN)/python -m support.fuzz_pickles --cases $$(($(CASES) / 10)) --seed $(SEED)
	PYTHONPATH=tests $(BIN)/python -m support.fuzz_formats --cases $$(($(CASES) / 10)) --seed $(SEED)
	PYTHONPATH=tests $(BIN)/python -m support.fuzz_command --cases $$(($(CASES) / 10)) --seed $(SEED)

BENCH := PYTHONPATH=.venv/peers:tests $(BIN)/python benchmarks
bench: .venv/peers/ready
	$(BENCH)/speed.py --chart docs/speed.svg
	$(BENCH)/speed.py --folder /dev/shm
	$(BENCH)/speed.py --small 50000
	$(BENCH)/compressing.py --folder /dev/shm
	for name in extremes pause jax_speed two_ranks planning foreign inspecting dropin growth; do $(BENCH)/$$name.py || exit; done

bench-remote: .venv/peers/ready servers
	$(BENCH)/remote.py

# The peers that no test needs get a folder of their own, since s3fs needs an older boto3 than the tests have.
# That is the one with its botocore's number: left to find it, pip tries hundreds of releases.
.venv/peers/ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-warn-conflicts s3fs
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps \
		boto3==$$(PYTHONPATH=$(@D) $(BIN)/python -c 'import botocore; print(botocore.__version__)') \
		fastsafetensors humanize runai-model-streamer runai-model-streamer-s3 zipnn
	touch $@

# The tests start these on loopback: MinIO for S3, and Azurite, which runs on Node.js, for Azure.
servers: export PATH := $(abspath $(SERVERS)/minio/bin):$(abspath $(SERVERS)/node/bin):$(PATH)
servers: $(READY)
	@$(call program,minio,minio-server,$(SERVERS)/minio)
	@$(call program,npm,nodejs,$(SERVERS)/node)
	@test -x $(SERVERS)/azurite/node_modules/.bin/azurite-blob || command -v azurite-blob >/dev/null || \
		npm install --prefix $(SERVERS)/azurite --loglevel error --ignore-scripts --no-audit --no-fund $(AZURITE)

# Its arguments: a program, its package on conda-forge, and where to install that if the program is not on PATH.
define program
command -v $(1) >/dev/null || { \
	command -v micromamba >/dev/null || { echo "The tests need $(1): put it on PATH, or install micromamba." >&2; exit 1; }; \
	micromamba create --yes --quiet --prefix $(abspath $(3)) --override-channels --channel conda-forge $(2); }
endef

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]" setuptools wheel
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-build-isolation $(TORCH) deepspeed
	touch $@
