PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench exits soak

demo: .venv/has-examples
	$(BIN)/paceline launch --cpu -n 2 examples/digits.py

test: .venv/has-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev .venv-peer/has-accelerate
	$(BIN)/python benchmarks/run.py --peer .venv-peer/bin/python $(ARGS)

exits: .venv/has-examples
	$(BIN)/python benchmarks/exits.py $(ARGS)

soak: .venv/has-dev
	$(BIN)/python benchmarks/soak.py $(ARGS)

.venv/has-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	touch $@

.venv-peer/has-accelerate: constraints.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python $(INSTALL) accelerate transformers
	touch $@
