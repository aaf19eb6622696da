PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PRODUCT := .venv/.product
TOOLS := .venv/.tools

.PHONY: run test setup lint chaos

# Trains the starter project; run it again to resume. Overrides: make run ARGS="train.max_steps=900"
run: $(PRODUCT) starter/run.yaml
	@exec $(BIN)/traind run starter/run.yaml $(ARGS)

test: $(TOOLS)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

chaos: $(TOOLS)
	$(BIN)/python -m tests.chaos $(ARGS)

setup: $(TOOLS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

$(PRODUCT): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

$(TOOLS): $(PRODUCT)
	$(INSTALL) '.[dev]'
	@touch $@

starter/run.yaml: | $(PRODUCT)
	$(BIN)/traind init starter
