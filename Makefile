PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
EVERYTHING := --editable '.[bitsandbytes,gguf,openai,playground,tinker,dev]'
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

.PHONY: demo test test-all test-oldest lint bench gpu

demo: .venv/.package
	$(BIN)/sprout demo

# Each of the two test processes gets one thread. The long tests keep the default, so they also cover worker threads.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(PYTEST) -m "not long"

test-all: test
	$(PYTEST) -m long

test-oldest: .venv-oldest/.dev
	OMP_NUM_THREADS=1 $(PYTEST:.venv/%=.venv-oldest/%) -m "not long"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py $(STORIES) $(BENCH)

gpu: .venv/.dev
	$(BIN)/python benchmarks/gpu_report.py

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt $(EVERYTHING)
	touch $@ .venv/.package

.venv-oldest/.dev: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	$(BIN:.venv/%=.venv-oldest/%)/pip install --quiet --constraint constraints-oldest.txt $(EVERYTHING)
	touch $@
