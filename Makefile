# Every target makes the environment that it needs, from Python and this file alone.
PYTHON ?= python3
PYTHON_313 ?= $(shell sh .ci/find-python 3.13)
PYTEST_FLAGS ?= -q -n 2 --dist worksteal
# `make test-all` empties this, and so adds the exhaustive tests to every target.
THIN = and not exhaustive
PROGRAMS ?= 3600
# Most tests are not about rounding, so XLA need not optimize their machine code.
QUICK = --quick-compiler
# These are about rounding, and run once more as XLA compiles for a user.
NUMBERS = $(addprefix tests/,core/test_accuracy.py core/test_known_faults.py fusion/test_accuracy.py \
	fusion/test_soundness.py cli/test_commands.py)
NUMBER_MARKS = (optimized or not slow) and not (exhaustive or gpu)
# These face Flax or read jaxprs, which differ between versions.
INTERFACES = $(addprefix tests/,nnx linen layers stages stored test_both_apis.py \
	core/test_normalize.py devices/test_assertions.py \
	$(patsubst %,fusion/test_%.py,calling check epilogues foreign models producers recognition soundness))
INTERFACE_MARKS = not (slow or exhaustive or peers or gpu)
# `make test-all` runs these on the other versions instead, slow ones too.
FACING_LIBRARIES = $(addprefix tests/,advice nnx linen layers tools stages stored fusion \
	test_both_apis.py test_layout.py core/test_normalize.py core/test_forward_mode.py core/test_machines.py \
	devices/test_assertions.py devices/test_long_axes.py bench/test_profile.py \
	devices/test_layouts.py::test_ghost_batches_and_renorm weights/test_transfer.py \
	weights/test_match.py weights/test_compare.py weights/test_orbax.py)
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)
INSTALL := $(BIN)/python -m uv pip install --quiet
# Without bytecode, every process that a test starts would compile JAX and Flax again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-gpu test-slow test-numbers test-peers test-notebooks test-traffic \
	test-oldest test-newest test-generated test-versions test-all environments lint clean

demo: .venv/with-examples
	$(BIN)/jbn finetune $(FLAGS)

docs: .venv/with-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

test: .venv/with-test
	$(PYTEST) $(QUICK)

test-gpu: .venv/with-test
	$(PYTEST) -m gpu

test-slow: .venv/with-test
	$(PYTEST) $(QUICK) -m '(slow or exhaustive) and not (peers or traffic or notebooks or gpu) $(THIN)'

test-numbers: .venv/with-test
	$(PYTEST) -m '$(NUMBER_MARKS)' $(NUMBERS)

test-peers: .venv/with-test .venv/with-peers
	$(PYTEST) $(QUICK) -m 'peers $(THIN)'

test-notebooks: .venv/with-test .venv/with-notebooks .venv/with-peers
	$(PYTEST) -n 0 -m 'notebooks $(THIN)' tests/test_notebooks.py

test-traffic: .venv-traffic/ready
	.venv-traffic/bin/python -m pytest $(PYTEST_FLAGS) -m 'traffic $(THIN)' tests/bench

test-generated: .venv/with-test
	$(PYTEST) --programs $(PROGRAMS) tests/fusion/generated

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest $(PYTEST_FLAGS) $(QUICK) -m '$(INTERFACE_MARKS)' $(INTERFACES)

test-all:
	$(MAKE) THIN= NUMBER_MARKS='not (peers or gpu)' \
		INTERFACES='$(FACING_LIBRARIES)' INTERFACE_MARKS='not (exhaustive or peers or traffic or gpu)' \
		test lint docs test-slow test-numbers test-peers test-traffic test-notebooks test-versions

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python jbn

# For targets that run side by side: they must not install into one `.venv` at once, and make would
# start last those that still lack an environment.
environments: $(addprefix .venv/with-,test lint docs notebooks)
	$(MAKE) -j 2 .venv/with-peers $(patsubst %,.venv-%/ready,traffic oldest newest)

# uv installs in a tenth of pip's time.
.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	touch $@

.PRECIOUS: .venv/with-% .venv-%/ready
.venv/with-%: pyproject.toml | .venv/ready
	$(INSTALL) --editable '.[$*]'
	touch $@

# pip, because its settings on a machine may point to a small build of PyTorch for the CPU.
.venv/with-peers: INSTALL = $(BIN)/python -m pip install --quiet --no-compile

# Byte counts depend on the compiler, so their versions are pinned.
.venv-traffic/ready: WITH = $(BIN)/python
.venv-traffic/ready: PINS = jax==0.10.2 jax-cuda13-plugin==0.10.2 flax==0.12.8 'nvidia-cuda-nvcc==13.0.*' \
	dm-haiku keras equinox
.venv-oldest/ready .venv-newest/ready: WITH = $(PYTHON_313)
.venv-oldest/ready: PINS = jax==0.7.2 flax==0.11.2
.venv-newest/ready: PINS = --upgrade jax flax

.venv-%/ready: pyproject.toml Makefile | .venv/ready
	$(or $(WITH),$(error Python 3.13 was not found: pass PYTHON_313=...)) -m venv --without-pip .venv-$*
	$(INSTALL) --python .venv-$*/bin/python --editable '.[test]' $(PINS)
	touch $@

clean:
	rm -rf .venv .venv-* .cache dist site
