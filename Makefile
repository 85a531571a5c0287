PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
CPP := $(wildcard csrc/*.h csrc/*.cpp csrc/*/*.h csrc/*/*.cpp tests/native/*.h tests/native/*.cpp)
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(CPP)

.PHONY: demo test test-all fuzz lint format

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo.py

# Threads that spin while they wait would take the other worker's core.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-all: test
	$(BIN)/pytest -m slow

fuzz: $(VENV)/.dev
	$(PIP) atheris
	for parser in build_names backend_names pasted_reports; do \
		$(BIN)/python tests/fuzz.py $$parser || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP) </dev/null

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch warns at import where NumPy is missing.
$(VENV)/.runtime: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable . numpy
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.runtime
