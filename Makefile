ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: demo test test-device bench lint types

demo: .venv/installed
	$(BIN)/featcache demo

test: .venv/installed
	$(BIN)/python -m pytest

# The heads' own tests on the stand-in for a GPU. `test` runs a shorter check on it.
test-device: .venv/installed
	$(BIN)/python -m pytest -p tests.platforms.stand_in_device tests/heads/test_training.py \
		tests/heads/matchers/test_matching.py tests/heads/matchers/test_retrieval.py

bench: .venv/installed
	$(BIN)/python benchmarks/everything.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy needs the packages nested as the wheel nests them, so it runs in a folder of links.
types: .venv/installed
	rm -rf build/types && mkdir -p build/types/featcache
	ln -s "$(CURDIR)"/featcache/* "$(CURDIR)"/heads "$(CURDIR)"/cli build/types/featcache/
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p featcache

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
