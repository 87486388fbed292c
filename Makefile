# Every target first does its own set-up in .venv. After the dependencies change, run `make setup`.
PYTHON ?= python3
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PRA_NUM_THREADS=1
WORKERS ?= 2

.PHONY: demo test lint notebooks wheel api setup

demo: .venv/has-library
	$(BIN)/torchbss demo

# A file's tests share compiled kernels, so they stay with one worker.
test: .venv/has-tools
	$(ONE_THREAD) $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: .venv/has-tools
	$(BIN)/jupyter-execute --timeout 300 notebooks/*.ipynb

wheel: .venv/has-tools
	$(BIN)/python scripts/check_wheel.py

api: .venv/has-library
	$(BIN)/python scripts/make_api_reference.py

setup:
	rm -f .venv/has-tools
	$(MAKE) .venv/has-tools

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-library: | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

# The tests compare with torchiva, which must have no say in the versions of torch and torchaudio.
.venv/has-tools: | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps torchiva
	touch $@ .venv/has-library
