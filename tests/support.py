"""Random problems, and their comparison with the reference."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn._kernels.table import IMPLEMENTATIONS
from tests import reference

NAMED = list(IMPLEMENTATIONS)
EVERY = [*NAMED, None]

# Error relative to the largest right value. Half precision may round once: half a unit in the
# last place, on top of float32's arithmetic.
TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 2**-11 + 2e-5, "bfloat16": 2**-8 + 2e-5}
DIFFERENTIABLE = ("x", "scale", "bias", "residual")


def quick_only(chosen, values):
    """Parameters for `values`, of which `make test` runs the chosen. The rest are slow."""
    return [v if v in chosen else pytest.param(v, marks=pytest.mark.slow) for v in values]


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


def expected(arrays, options):
    options = {k: v for k, v in options.items() if k != "implementation"}
    return reference.batch_norm(**arrays, **options)


def problem(shape, dtype="float32", *, mean=0.5, deviation=2.0, residual=False, mask=None,
            absent=(), **options):  # fmt: skip
    """NumPy arrays by name, and the static options. `mask` is the shape of a random mask."""
    rng = np.random.default_rng(0)
    options = {"training": True, "momentum": 0.9} | options
    features = sorted(a % len(shape) for a in np.atleast_1d(options.get("axis", -1)))
    channels = [shape[a] for a in features]
    narrow, wide = jnp.dtype(dtype), np.float64 if dtype == "float64" else np.float32
    arrays = {
        "x": rng.normal(mean, deviation, shape).astype(narrow),
        "scale": rng.normal(0, 2, channels).astype(wide),
        "bias": rng.normal(1, 2, channels).astype(wide),
        "residual": rng.normal(0, 1, shape).astype(narrow) if residual else None,
        "state": jbn.State(
            rng.normal(mean, 1, channels).astype(wide),
            rng.uniform(0.3, 9, channels).astype(wide),
            rng.integers(0, 5, channels, np.int32),
        ),
        "mask": None if mask is None else rng.random(mask) < 0.7,
        "dy": rng.normal(0.2, 1, shape).astype(narrow),
    } | dict.fromkeys(absent)
    if options.get("activation") in ("relu", "relu6"):
        # Within rounding of a kink, either slope is right. Send no gradient there.
        z = expected(arrays, options)["z"]
        arrays["dy"][np.minimum(abs(z), abs(z - 6)) < 1e-4] = 0
    return arrays, options


def results(arrays, options, wrt=DIFFERENTIABLE, norm=None):
    """jbn's answers, under the reference's names. `norm` may wrap the call, as shard_map does."""
    wrt = [name for name in wrt if arrays[name] is not None]
    given = {name: value for name, value in arrays.items() if name != "dy"}
    norm = norm or (lambda given: jbn.batch_norm(**given, **options))
    chosen = {name: arrays[name] for name in wrt}
    y, pullback, state = jax.vjp(lambda chosen: norm(given | chosen), chosen, has_aux=True)
    gradients = {f"d{name}": value for name, value in pullback(arrays["dy"])[0].items()}
    return {"y": y} | gradients | (state._asdict() if state else {})


def assert_close(got, want, tolerance=None, name=""):
    tolerance = tolerance or TOLERANCE.get(str(got.dtype), 0)
    assert got.shape == np.shape(want), name
    error = np.abs(np.asarray(got).astype(np.float64) - want).max()
    assert error <= tolerance * np.abs(want).max(), f"{name}: {error / np.abs(want).max():.2e}"


def assert_matches_reference(got, arrays, options):
    want = expected(arrays, options)
    assert got["y"].dtype == arrays["x"].dtype
    for name, value in got.items():
        assert_close(value, want[name], name=name)


def check(arrays, options, wrt=DIFFERENTIABLE):
    assert_matches_reference(jax.jit(lambda a: results(a, options, wrt))(arrays), arrays, options)


def operations(compiled, opcode):
    """The result types of the compiled program's instructions with that opcode."""
    return re.findall(rf" = (.*?) {opcode}(?:-start)?\(", compiled.as_text())
