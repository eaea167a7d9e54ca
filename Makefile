PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile
unexport PYTHONDONTWRITEBYTECODE  # The tests start hundreds of interpreters.

.PHONY: demo test lint test-newest test-peers docs constraints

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
	PATH="$$PATH:$(CURDIR)/.peers/bin" $(BIN)/python $(PYTEST) -m peers

docs: $(VENV)/.installed
	$(BIN)/python -m tests.docs.config_reference

constraints:
	uv pip compile pyproject.toml --universal --python-version 3.11 --all-extras --upgrade \
		--no-annotate --no-header --quiet --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@

.peers/.installed: tests/install_peers.sh pyproject.toml constraints.txt
	PYTHON=$(PYTHON) bash tests/install_peers.sh
	touch $@
