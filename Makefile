PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test setup lint chaos

# Trains the starter project; run it again to resume. Overrides: make run ARGS="train.max_steps=900"
run: $(INSTALLED) starter/run.yaml
	exec $(BIN)/traind run starter/run.yaml $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

setup: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

starter/run.yaml: | $(INSTALLED)
	$(BIN)/traind init starter
