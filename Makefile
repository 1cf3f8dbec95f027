PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
VERSIONS := 3.11:2.9.1:0.15.0 3.12:2.11.0:0.17.0 3.11:2.13.0 3.15:2.16.0
COMPILE := $(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate

# Or each of hundreds of processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-versions test-installs test-trackers lint docs bench exits soak constraints

demo: .venv/has-examples
	$(BIN)/paceline launch --cpu -n 2 examples/digits.py

test: .venv/has-dev
	$(PYTEST) -m 'not integration' $(ARGS)

test-integration: .venv/has-dev .venv-dropin/has-dropin .venv-peer/has-accelerate
	$(PYTEST) -m integration --no-loadscope-reorder $(ARGS)

test-versions: .venv/has-dev
	ARGS='$(ARGS)' .ci/versions $(VERSIONS)

test-installs: .venv/has-dev
	.ci/installs

test-trackers: .venv-trackers/has-clients
	.venv-trackers/bin/python -m pytest tests/trackers/test_clients.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: .venv-dropin/has-dropin .venv-peer/has-others
	$(BIN)/python benchmarks/run.py --peer .venv-peer/bin/python $(ARGS)

exits: .venv/has-examples
	$(BIN)/python benchmarks/exits.py $(ARGS)

soak: .venv/has-dev
	$(BIN)/python benchmarks/soak.py $(ARGS)

# Moves every pin to the latest release.
constraints: .venv/has-dev
	printf '%s\n' accelerate diffusers peft trl lightning-fabric mpi4py | \
		$(COMPILE) --custom-compile-command 'make $@' pyproject.toml - --extra dev -o constraints.txt
	$(COMPILE) --custom-compile-command 'make $@' tests/trackers/requirements.in -o tests/trackers/requirements.txt

.venv/has-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) uv
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable '.[$*]'
	touch $@

# Each of these has a few packages of its own, and sees those of .venv behind them.
SITE := -c 'import site; print(site.getsitepackages()[0])'
define on_top
	$(BIN)/python -m venv --clear $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/behind.pth"
endef

.venv-peer/has-accelerate: constraints.txt | .venv/has-dev
	$(on_top)
	$(@D)/bin/python $(INSTALL) accelerate diffusers peft trl
	touch $@

.venv-peer/has-others: .venv-peer/has-accelerate
	$(@D)/bin/python $(INSTALL) lightning-fabric mpi4py
	touch $@

.venv-dropin/has-dropin: constraints.txt dropin/pyproject.toml dropin/accelerate/__init__.py | .venv/has-dev
	$(on_top)
	$(@D)/bin/python $(INSTALL) ./dropin
	$(@D)/bin/python $(INSTALL) diffusers peft trl
	touch $@

.venv-trackers/has-clients: tests/trackers/requirements.txt | .venv/has-dev
	$(on_top)
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps -r $<
	touch $@
