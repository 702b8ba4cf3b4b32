# `make test PYTHON=3.13` picks another interpreter; each one has its own environment.
PYTHON ?= $(shell python3 -c 'import sys; print("%d.%d" % max(sys.version_info[:2], (3, 11)))')
VENV := .venvs/$(PYTHON)
BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),.venvs/uv/bin/uv)

.PHONY: setup demo test lint docs bench python-version

setup: $(VENV)/installed

demo: setup
	$(BIN)/python examples/ball_bearings.py

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/mkdocs build --strict

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

python-version:
	@echo $(PYTHON)

.venvs/uv/bin/uv:
	python3 -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

# pyenv's shims run only the version that PYENV_VERSION names.
$(VENV)/installed: pyproject.toml | $(UV)
	PYENV_VERSION=$(PYTHON) $(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable . --group dev
	touch $@
