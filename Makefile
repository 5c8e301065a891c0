PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
INSTALLED := $(VENV)/installed

.PHONY: install demo quick test lint format benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[cpu,dev]"
	$(BIN)/python -c "from megasweep.launchers.command import wheel; \
		wheel.provide_wheel(print); wheel.provide_te_python(print)"
	touch $@

demo: install
	$(BIN)/megasweep demo

quick: install
	$(PYTEST) -m "not training and not slow"

test: install
	$(PYTEST) --durations 25

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: install
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.large_grids
	$(BIN)/python -m benchmarks.prediction
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.validating
	$(BIN)/python -m benchmarks.launching
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.reporting
	$(BIN)/python -m benchmarks.verdict_rates
	$(BIN)/python -m benchmarks.simulated_ladders
	$(BIN)/python -m benchmarks.loss_search
	$(BIN)/python -m benchmarks.fingerprints
	$(BIN)/python -m benchmarks.sound_layouts
	@# Kept apart, since Hydra loads every plugin that it can see.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --upgrade \
		--target $(VENV)/stock-launcher hydra-submitit-launcher
	$(BIN)/python -m benchmarks.submitting
