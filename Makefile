PYTHON ?= python3
WORKERS ?= 2
MARKS ?= not slow

# Three peers need an older Python. Without one the benchmarks report them as missing.
OLDER_PYTHON ?= $(shell { python3.12 -c 'import sys; print(sys.executable)' \
	|| pyenv whence --path python3.12; } 2>/dev/null | tail -n 1)

VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-all test-install lint format docs notebooks
.PHONY: bench bench-gpu bench-gpu-compile bench-wide study clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Work stealing keeps neighbouring tests, which share compiled code, on one worker.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m '$(MARKS)' $(ARGS)

test-all:
	$(MAKE) test MARKS=

# The demo, outside the checkout and with no extras: from a wheel, and from the last commit.
test-install:
	set -e; temp_directory=$$(mktemp -d); trap 'rm -rf $$temp_directory' EXIT; cd $$temp_directory; $(PYTHON) -m venv env; \
	env/bin/python -m pip wheel --quiet --no-deps $(CURDIR); \
	$(PYTHON) -m zipfile --list jaxkde-*.whl | grep py.typed; \
	env/bin/python $(INSTALL) jaxkde-*.whl; env/bin/python $(CURDIR)/examples/demo.py; \
	env/bin/python $(INSTALL) --force-reinstall --no-deps git+file://$(CURDIR); \
	env/bin/python $(CURDIR)/examples/demo.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/make_api.py > docs/api.md
	$(BIN)/python docs/make_picture.py

notebooks: $(VENV)/.installed
	$(BIN)/python $(INSTALL) -e '.[notebooks]'
	$(BIN)/python -m nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		notebooks/*.ipynb

bench: .venv-bench/.installed $(if $(OLDER_PYTHON),.venv-older/.installed)
	.venv-bench/bin/python -m benchmarks $(JOBS)

bench-wide: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.wide $(JOBS)

bench-gpu: .venv-gpu/.installed
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv-gpu/bin/python -m benchmarks.gpu

# Needs no GPU, but installs 4 GB of CUDA libraries.
bench-gpu-compile: .venv-gpu/.installed
	.venv-gpu/bin/python $(INSTALL) -e '.[cuda]'
	JAX_PLATFORMS=cpu .venv-gpu/bin/python -m benchmarks.gpu_compile

study: $(VENV)/.installed
	$(BIN)/python -m benchmarks.study
	$(BIN)/python -m benchmarks.study_matrix
	$(BIN)/python -m benchmarks.study_likelihood
	$(BIN)/python $(INSTALL) getdist
	$(BIN)/python -m benchmarks.study_debias

clean:
	rm -rf .venv .venv-* build dist *.egg-info
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python $(INSTALL) -e '.[dev]'
	touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) -r benchmarks/requirements.txt -e .
	touch $@

.venv-older/.installed: benchmarks/requirements-older.txt
	$(OLDER_PYTHON) -m venv .venv-older
	.venv-older/bin/python $(INSTALL) -r $<
	touch $@

# PyTorch is a peer on a GPU only.
.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(INSTALL) $(if $(shell command -v nvidia-smi),torch -e '.[cuda]',-e .)
	touch $@
