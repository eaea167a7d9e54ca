PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINNED := --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile
WITH_PEERS := PATH="$$PATH:$(CURDIR)/.peers/bin"
unexport PYTHONDONTWRITEBYTECODE  # The tests start hundreds of interpreters.

.PHONY: demo test lint test-newest test-peers test-tpu docs constraints

demo: $(VENV)/.installed
	$(BIN)/jaxpt train tiny

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The end-to-end tests again, on Python 3.12 with the newest JAX.
test-newest: .peers/.installed
	.peers/newest/bin/python $(PYTEST) -m end_to_end

# Against outside programs, Hub models and the public data that JAXPT_TEST_DATA names.
test-peers: $(VENV)/.dev .peers/.installed
	$(WITH_PEERS) $(BIN)/python $(PYTEST) -m peers

# The real TPU compiler, which needs libtpu but no TPU.
test-tpu: $(VENV)/.dev
	$(BIN)/uv pip install --python $(BIN)/python $(PINNED) --editable '.[tpu]'
	$(BIN)/python $(PYTEST) -m tpu

docs: $(VENV)/.installed
	$(BIN)/python -m tests.docs.config_reference

# libtpu's pins are kept as they are, so that this works where libtpu cannot be had.
constraints: $(VENV)/.dev
	grep '^libtpu==' constraints.txt > constraints.new
	$(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 --upgrade \
		--extra cuda --extra s3 --extra dev --no-annotate --no-header --quiet >> constraints.new
	mv constraints.new constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINNED) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINNED) uv
	$(BIN)/uv pip install --python $(BIN)/python $(PINNED) --editable '.[dev]'
	touch $@ $(VENV)/.installed

.peers/.installed: tests/install_peers.sh $(VENV)/.dev
	PYTHON=$(PYTHON) UV=$(BIN)/uv bash tests/install_peers.sh
	touch $@
