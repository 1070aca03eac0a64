BIN := .venv/bin
# Pinned, as the newest torch may be a CUDA build of several GB where this one is installed for the CPU.
TORCH := torch==2.13.0

DATA ?= ../shared/data

.PHONY: demo test test-all lint bench reference

demo: .venv/installed
	test -d demo || $(BIN)/promptvet init demo
	$(BIN)/promptvet optimize demo/experiment.yaml
	$(BIN)/promptvet export --to demo/exported

# Tests start many Python processes, and with no cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Merely collecting the local model's tests imports torch, which takes seconds.
test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" --ignore tests/models/test_local.py

test-all: .venv/installed
	$(BIN)/pytest -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed
	$(BIN)/python docs/reference.py

bench: .venv/installed
	$(BIN)/python -m experiments.benchmarks racing $(DATA)
	$(BIN)/python -m experiments.benchmarks false-verdicts
	$(BIN)/python -m experiments.benchmarks comparison $(DATA) --replay

.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable '.[local,ray,dev]'
	touch $@
