PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
STDLIB = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")

.PHONY: demo test quick lint

demo: .venv/installed
	$(BIN)/broadloom train examples/demo.yaml "data.train=$(STDLIB)/*.py"
	$(BIN)/broadloom generate runs/demo --prompt "# Return the " --max-new-tokens 300 --temperature 0.8 --seed 1

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

quick: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@ .venv/installed
