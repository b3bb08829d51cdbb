PYTHON ?= $(shell scripts/find-python 11)
NEWER_PYTHON ?= $(shell scripts/find-python 12)
# Where `.ci/run` installs the servers that some tests start.
export PATH := $(PATH):$(CURDIR)/.venv-servers/bin
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# What a new JAX is most likely to break. `make test-newest NEWEST_TESTS=tests` runs everything.
NEWEST_TESTS = tests/ops tests/step tests/sharding/test_step.py tests/dryrun tests/checkpoint/test_steps.py \
	tests/models/test_stack.py tests/models/test_decoding.py tests/hf/test_loading.py \
	$(addprefix tests/training/test_,flags.py processes.py released.py run.py)
# A change to any of these makes the next target install again, which rebuilds the native core.
BUILD_INPUTS = pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f)
# These environments are for all of Headway, whatever the shell has set.
export FRAMEWORK := all
# pip hides the build's warning that there is no compiler.
SAY_IF_UNBUILT = -c "from headway import native; native.is_available() or print('warning:', native.status())"
CONDA = micromamba create --yes --quiet -c conda-forge --prefix

.PHONY: demo install install-newest test lint test-pinned test-newest test-slow test-builds test-installs test-serving benchmark gpu

demo: .venv/.base
	.venv/bin/python examples/demo.py

install: .venv/.development

test: lint test-pinned test-newest

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

test-pinned: install
	.venv/bin/python $(PYTEST) -m "not slow"

# The newest JAX needs Python 3.12. This environment has only the `test` extra, so the tests that need more skip, in CI too.
ifeq ($(NEWER_PYTHON),)
install-newest test-newest:
	@echo "No Python from 3.12 to 3.14 was found, so the tests do not run on the newest JAX."
else
install-newest: .venv-newest/.development

test-newest: install-newest
	CI= .venv-newest/bin/python $(PYTEST) -m "not slow" $(NEWEST_TESTS)
endif

# With XLA's whole optimiser, which the other tests do without.
test-slow: install
	XLA_FLAGS= .venv/bin/python $(PYTEST) -m slow

# Install each build by framework into a fresh environment, and run its ops there.
test-builds: install
	.venv/bin/python -m pytest tests/test_builds.py -m slow -rP

# Fine-tune from the wheel, the source archive and a git URL, each on the oldest and the newest Python and JAX.
# uv downloads a Python that is missing, unless micromamba has made one.
test-installs: install
	test -d .venv-python || ! command -v micromamba || $(CONDA) ./.venv-python "python=3.14=*_cp314"
	PATH="$(CURDIR)/.venv/bin:$$PATH:$(CURDIR)/.venv-python/bin" pytest tests/test_installs.py -rP

# Serve exports with llama.cpp and Ollama. Later packages of llama.cpp lack its converter.
# In one environment, Ollama would load llama.cpp's libraries for its own.
test-serving: install
	test -d .venv-serving || $(CONDA) ./.venv-serving "llama.cpp=8646=cpu*"
	test -d .venv-ollama || $(CONDA) ./.venv-ollama "ollama=0.24=cpu*"
	PATH="$(CURDIR)/.venv/bin:$$PATH:$(CURDIR)/.venv-serving/bin:$(CURDIR)/.venv-ollama/bin" pytest tests/test_serving.py

# Every measure of speed against its target. docs/benchmarks.md has the options, as in ARGS="--only 135m".
benchmark: install
	.venv/bin/python -m benchmarks.targets $(ARGS)

# On a machine with an NVIDIA GPU: test the ops and the step there, then time it. No model is downloaded.
gpu: install
	.venv/bin/python -c "import jax; jax.devices('gpu')" 2>/dev/null || .venv/bin/pip install -c constraints.txt "jax[cuda13]"
	JAX_PLATFORMS=cuda,cpu .venv/bin/python -m pytest tests/ops/test_accelerators.py tests/step/test_accelerators.py tests/training/test_flags.py
	.venv/bin/python -m benchmarks.accelerator

.venv/bin/python:
	@test -n "$(PYTHON)" || { echo "Headway needs Python 3.11 to 3.14, with venv. Install it, or set PYTHON."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.base: $(BUILD_INPUTS) | .venv/bin/python
	.venv/bin/pip install --quiet -c constraints.txt -e .
	.venv/bin/python -m compileall -q src
	@.venv/bin/python $(SAY_IF_UNBUILT)
	touch $@

.venv/.development: $(BUILD_INPUTS) | .venv/bin/python
	.venv/bin/pip install --quiet -c constraints.txt -e ".[test,test-peers,test-reports,lint,verify,ray]"
	.venv/bin/python -m compileall -q src
	@.venv/bin/python $(SAY_IF_UNBUILT)
	touch $@ .venv/.base

.venv-newest/.development: $(BUILD_INPUTS)
	$(NEWER_PYTHON) -m venv .venv-newest
	grep -Ev '^(flax|jax|jaxlib|ml.dtypes|numpy|scipy)==' constraints.txt > .venv-newest/constraints.txt
	.venv-newest/bin/pip install --quiet -c .venv-newest/constraints.txt --upgrade jax jaxlib -e ".[test]"
	touch $@
