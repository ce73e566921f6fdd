# Each target first sets up what it needs. PYTHON picks the interpreter, VENV the environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
DEVELOPMENT := --editable '.[all]' --group test --group lint --group docs
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
# pip installs PyTorch, as it heeds the machine's own choice of build, which uv does not.
# Another VENV does without, and then runs only the tests that need none.
TORCH ?= $(if $(filter .venv,$(VENV)),torch==2.13.0 torchdata==0.11.0 lightning==2.6.6 accelerate==1.16.0)
# Modules are compiled as they are first imported, and kept for the many processes that follow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-lowest test-oldest-xarray lint docs bench bench-quick notebooks
.PHONY: install-newest test-sanitized wheel-check seaweedfs upgrade

demo: $(VENV)/.package
	$(BIN)/dask-sampling demo

test: $(VENV)/.development $(if $(TORCH),$(VENV)/.torch) seaweedfs
	DASK_SAMPLING_REQUIRE_TORCH=$(if $(TORCH),1) $(BIN)/pytest $(PARALLEL) $(ARGS)

test-newest: install-newest
	$(MAKE) test VENV=.venv-newest

# An environment that another Python made is replaced.
install-newest: NEWEST = $(shell .ci/find-python)
install-newest:
	test "$$(.venv-newest/bin/python -V 2>&1)" = "$$("$(NEWEST)" -V)" || rm -rf .venv-newest
	$(MAKE) upgrade .venv-newest/.development PYTHON="$(NEWEST)" VENV=.venv-newest

test-lowest: seaweedfs | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --group test \
		--resolution lowest-direct --extra all --requirements pyproject.toml --editable .
	$(if $(TORCH),$(BIN)/python -m pip --python .venv-lowest install --quiet --no-compile $(TORCH))
	.venv-lowest/bin/pytest $(PARALLEL) $(ARGS)

# Its private classes are read, so the oldest xarray is tested beside the newest.
test-oldest-xarray: $(VENV)/.development
	$(INSTALL) --target .tools/xarray --no-deps --resolution lowest-direct \
		"$$(grep -ow 'xarray>=[0-9.]*' pyproject.toml)"
	PYTHONPATH=.tools/xarray $(BIN)/pytest tests/graph/test_xarray.py

lint: $(VENV)/.development $(if $(TORCH),$(VENV)/.torch)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.development
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.development
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(VENV)/.development
	$(BIN)/python -m benchmarks --quick

# The stored outputs leave out the temporary folder, which means nothing to a reader.
notebooks: $(VENV)/.development
	PATH="$(abspath $(BIN)):$$PATH" TMPDIR=/tmp jupyter execute --inplace notebooks/*.ipynb
	perl -pi -e 's{(/private)?/tmp/tmp\w+/}{}g' notebooks/*.ipynb

# The wheel is built from the sdist. The sdist is then installed as if there were no compiler.
wheel-check: | $(BIN)/uv
	$(BIN)/uv build --quiet --clear --python $(BIN)/python
	.ci/check-install $(BIN)/uv $(BIN)/python dist/*.whl with
	CC=no-such-compiler .ci/check-install $(BIN)/uv $(BIN)/python dist/*.tar.gz without

test-sanitized: $(VENV)/.development
	.ci/check-sanitized $(BIN)/python

# The S3 server of the tests, which skip without it.
seaweedfs:
	@test -x .tools/seaweedfs/bin/weed || test -z "$(CONDA)" || \
		$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.tools/seaweedfs" \
			--override-channels --channel conda-forge seaweedfs || \
		echo "SeaweedFS could not be installed, so the S3 tests will skip."

upgrade: | $(BIN)/uv
	$(INSTALL) --upgrade $(DEVELOPMENT)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.package: pyproject.toml dask_sampling/choose/_loops.c | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml dask_sampling/choose/_loops.c | $(BIN)/uv
	$(INSTALL) $(DEVELOPMENT)
	touch $@

$(VENV)/.torch: Makefile | $(VENV)/.development
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH)
	touch $@
