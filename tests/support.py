"""Comparisons with the float64 reference, and small helpers."""

import contextlib
import itertools
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn._check.problems import DIFFERENTIABLE, TOLERANCE, expected, relative_error, results
from jbn._kernels.table import IMPLEMENTATIONS

NAMED = list(IMPLEMENTATIONS)
EVERY = [*NAMED, None]
CARDS = ["t4", "l4", "a100", "h100"]
COLLECTIVES = ["all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter"]

UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
"""Holds the options with which XLA compiles fastest, in about a sixth of the time."""
if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
    UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False


def compiling_for(card):
    """Enters `jbn.compiling_for(card)`, or does nothing if `card` is None."""
    return jbn.compiling_for(card) if card else contextlib.nullcontext()


def one_device():
    """Makes jbn trace as it does on a machine with one device. The tests have eight."""
    return mock.patch("jax.device_count", lambda: 1)


def thinned(chosen, values):
    """Parameters for `values`, of which those that are not chosen are left to `make test-all`."""
    rows = {value: value if isinstance(value, tuple) else (value,) for value in values}
    return [
        pytest.param(*row, marks=[] if v in chosen else pytest.mark.exhaustive)
        for v, row in rows.items()
    ]


def pairwise(*axes, where=lambda *case: True):
    """Parameters for a grid. A few cases hold every pair of values, and the rest are exhaustive."""
    grid = [case for case in itertools.product(*axes) if where(*case)]
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in grid}
    chosen, missing = set(), set().union(*pairs.values())
    while missing:
        chosen.add(best := max(grid, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[best]
    return thinned(chosen, grid)


def each_value(*axes):
    """Parameters for a costly grid. A few cases hold every value, and the rest are exhaustive."""
    turns = zip(*map(itertools.cycle, axes), strict=False)
    return thinned(list(itertools.islice(turns, max(map(len, axes)))), itertools.product(*axes))


def cells(page, heading, row):
    """Returns the figures of the first table row after `heading` whose label starts with `row`."""
    text = (Path(__file__).parents[1] / page).read_text().partition(heading)[2]
    line = re.search(rf"^\| {re.escape(row)}.*", text, re.MULTILINE)[0]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def flops(function, *args):
    """Returns the arithmetic that is left in the compiled program."""
    return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]


def column(*values, dtype=np.float32):
    return jnp.asarray(np.array(values, dtype)[:, None])


def state_of(mean, var):
    return jbn.State(jnp.array([float(mean)]), jnp.array([float(var)]), jnp.zeros(1, jnp.int32))


def same_bits(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.asarray(p).tobytes() == np.asarray(q).tobytes() for p, q in pairs)


def precision_for(dtype):
    if dtype != "float64":
        return contextlib.nullcontext()
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def assert_close(got, want, tolerance=None, name=""):
    tolerance = tolerance or TOLERANCE.get(str(got.dtype), 0)
    assert got.shape == np.shape(want), name
    error = relative_error(got, want)
    assert error <= tolerance, f"{name}: {error:.2e}"


def assert_matches_reference(got, arrays, options):
    want = expected(arrays, options)
    assert got["y"].dtype == arrays["x"].dtype
    for name, value in got.items():
        assert_close(value, want[name], name=name)


def check(arrays, options, wrt=DIFFERENTIABLE):
    assert_matches_reference(jax.jit(lambda a: results(a, options, wrt))(arrays), arrays, options)


def operations(compiled, opcode):
    """Returns the result types of the compiled program's instructions with that opcode."""
    return re.findall(rf" = (.*?) {opcode}(?:-start)?\(", compiled.as_text())
