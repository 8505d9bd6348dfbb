PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton
TRANSFORMERS ?= transformers==5.27.1
RUN := $(VENV)/bin/python
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-long test-versions lint bench coverage gpu

demo: $(VENV)/.ready
	$(RUN) examples/demo.py

test: $(VENV)/.ready
	$(PYTEST) $(TESTS)

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

# The generated tests, with many more programs and a new seed.
test-long: $(VENV)/.ready
	ATTNFUSE_TEST_LONG=1 $(PYTEST) tests/generated

# The oldest supported torch and triton, then the newest that pip finds, then older transformers.
test-versions:
	$(MAKE) test VENV=.venv-oldest TORCH='torch==2.11.*' TRITON='triton==3.6.*'
	$(MAKE) test VENV=.venv-newest TORCH=torch
	$(MAKE) test VENV=.venv-hf4.57 TRANSFORMERS='transformers==4.57.*' TESTS=tests/hf
	$(MAKE) test VENV=.venv-hf5.17 TRANSFORMERS='transformers==5.17.*' TESTS=tests/hf

lint: $(VENV)/.ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.ready
	$(RUN) -m benchmarks --device cpu --page docs/benchmarks.md $(SECTIONS)

coverage: $(VENV)/.ready
	$(RUN) -m benchmarks.coverage --page docs/coverage.md

# Installs and downloads nothing.
gpu:
	@$(PYTHON) -m benchmarks.gpu

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install '$(TORCH)'
	$(RUN) -m pip install '$(TORCH)' '$(TRITON); sys_platform == "linux"' '$(TRANSFORMERS)' -e '.[test]'
	touch $@
