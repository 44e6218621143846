PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-fast test-system lint docs gpu

# make train ARGS="--optimizer.lr 1e-3"
train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal -m "not system" $(ARGS)

test-fast: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow and not system" $(ARGS)

test-system: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m system $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It writes docs/api.md from the docstrings, and builds site/. A broken link fails it.
docs: .venv/.installed-docs
	$(BIN)/python docs/build_api.py
	$(BIN)/python docs/build_site.py

# It installs nothing, and needs the extras dev and bench. To try it on a CPU: make gpu DEVICE=cpu
# The benchmark runs even if a test fails, which still fails the target.
DEVICE ?= cuda
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu:
	TEST_DEVICE=$(DEVICE) $(GPU_PYTHON) -m pytest -q -rfEs -n 4 tests/gpu/test_real.py; tests=$$?; \
		$(GPU_PYTHON) -m benchmarks.speed.gpu --device $(DEVICE) $(ARGS) && exit $$tests

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "trainlib needs Python 3.11 or newer. Name one, as in: make train PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt -e .
	touch $@

.venv/.installed-docs: .venv/.installed
	$(BIN)/python -m pip install -e ".[docs]"
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install -e ".[dev,vision,language]"
	touch $@
