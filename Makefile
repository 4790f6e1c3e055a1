PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-install lint docs matrix

demo: .venv/has-examples
	$(BIN)/python examples/mappo.py $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-install: .venv/has-dev
	$(BIN)/python scripts/fresh_install.py

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict

matrix:
	$(PYTHON) scripts/matrix.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch
	$(INSTALL) --editable ".[$*]"
	test $* != dev || $(INSTALL) --no-deps benchmarl==1.5.2  # It pins an older TorchRL.
	touch $@
