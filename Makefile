# Every target makes the environment that it needs, from Python and this file alone.
PYTHON ?= python3
PYTEST_FLAGS ?= -q -n 2 --dist worksteal
# Tests import a small part of what is installed, so compiling it all would be a waste.
PIP_FLAGS = --quiet --no-compile
.venv/with-examples: PIP_FLAGS = --quiet
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)

.PHONY: demo test test-gpu test-slow test-peers test-notebooks test-traffic test-versions lint clean

demo: .venv/with-examples
	$(BIN)/jbn finetune $(FLAGS)

test: .venv/with-test
	$(PYTEST)

test-gpu: .venv/with-test
	$(PYTEST) -m gpu

test-slow: .venv/with-test
	$(PYTEST) -m 'slow and not peers and not traffic'

test-peers: .venv/with-test .venv/with-peers
	$(PYTEST) -m peers

test-notebooks: .venv/with-test .venv/with-notebooks
	$(PYTEST) -n 0 -m notebooks

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python jbn

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_FLAGS) --editable '.[$*]'
	touch $@

# Byte counts depend on the compiler, so their versions are pinned.
test-traffic: .venv-traffic/ready
	JAX_PLATFORMS=cpu .venv-traffic/bin/python -m pytest $(PYTEST_FLAGS) -m traffic tests/bench

test-versions: .venv-colab/ready .venv-newest/ready
	.venv-colab/bin/python -m pytest $(PYTEST_FLAGS)
	.venv-newest/bin/python -m pytest $(PYTEST_FLAGS)

PYTHON_313 ?= $(shell sh .ci/find-python 3.13)
.venv-traffic/ready: WITH = $(PYTHON)
.venv-traffic/ready: PINS = jax==0.10.2 jax-cuda13-plugin==0.10.2 flax==0.12.8 'nvidia-cuda-nvcc==13.0.*'
.venv-colab/ready .venv-newest/ready: WITH = $(PYTHON_313)
.venv-colab/ready: PINS = jax==0.7.2 flax==0.11.2
.venv-newest/ready: PINS = --upgrade jax flax

.venv-%/ready: pyproject.toml Makefile
	$(or $(WITH),$(error Python 3.13 was not found: pass PYTHON_313=...)) -m venv .venv-$*
	.venv-$*/bin/python -m pip install $(PIP_FLAGS) --editable '.[test]' $(PINS)
	touch $@

clean:
	rm -rf .venv .venv-* dist
