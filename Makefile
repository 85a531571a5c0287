PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
CPP := $(wildcard csrc/*.h csrc/*.cpp csrc/*/*.h csrc/*/*.cpp tests/native/*.h tests/native/*.cpp)
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(CPP)
# Only from make's command line: an environment may have a DEVICE or RESULTS of its own.
option = $(if $(filter command line,$(origin $(1))),--$(2) '$($(1))')
GPU_OPTIONS = $(call option,DEVICE,device) $(call option,BUDGET,budget) \
	$(call option,KIT,kit) $(call option,RESULTS,results)

.PHONY: demo test test-all fuzz lint format gpu gpu-kit cpu-results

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

# These two run on $(PYTHON) as it is, with nothing installed. docs/gpu.md has their options.
gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu $(strip $(GPU_OPTIONS) $(ARGS))

gpu-kit:
	$(PYTHON) -m gpu.kit $(SETS) $(ARGS)

# Renews the committed checks of the CPU, and the table in the docs that comes from them.
cpu-results: $(VENV)/.dev
	rm -f gpu/results/cpu-*.jsonl
	$(BIN)/python -m gpu --device cpu --kit none --budget 3600 --timeout 600 \
		--case packed: --case verify: --case compile: --case model: --case watch:
	$(BIN)/python tests/support_table.py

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
