"""Fused and unfused agree on seeded random graphs around norms."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jbn
from tests.fusion.common import assert_same, conv, norm, normal, vectors
from tests.fusion.test_epilogues import clipped_gradient
from tests.support import thinned

pytestmark = pytest.mark.slow
CHANNELS, STEPS = 4, 14

# Each takes two earlier values, which may be one and the same, and a kernel.
PRODUCTS = [
    lambda a, b, k: conv(a, k),
    lambda a, b, k: conv(a, k) + k[0, 1, 0],
    lambda a, b, k: conv(a, k[:, :, :1], feature_group_count=CHANNELS),
    lambda a, b, k: a @ k[0, 0].T,
    lambda a, b, k: (a @ k[1, 1]).transpose(0, 1, 3, 2),
    lambda a, b, k: a @ k[0, 0] + b @ k[0, 0],
    lambda a, b, k: (a @ k[0, 0]) * jnp.tanh(b),
    lambda a, b, k: conv(a, k) + k[0, 1, 0][:, None],
    lambda a, b, k: conv(a, k[:1, :1]),
    lambda a, b, k: conv(a, k, precision="highest") + 30,
    lambda a, b, k: conv(a, np.full(k.shape, 0.25, np.float32)),
    lambda a, b, k: conv(a, lax.stop_gradient(k).astype("bfloat16")),
    lambda a, b, k: jnp.einsum("nhwc,nhcd->nhwd", a, jnp.tanh(b)),
]
OTHERS = [
    *[lambda a, b, k: a + b] * 4,
    *[lambda a, b, k: jax.nn.relu(a)] * 2,
    lambda a, b, k: a - b,
    lambda a, b, k: a * jax.nn.sigmoid(b),
    lambda a, b, k: a + b.mean(0),
    lambda a, b, k: a + lax.stop_gradient(b),
    lambda a, b, k: a + lax.stop_gradient(jnp.tanh(a) - a),
    lambda a, b, k: lax.stop_gradient(a),
    lambda a, b, k: jnp.maximum(a, b),
    lambda a, b, k: jax.nn.hard_swish(a),
    lambda a, b, k: jax.nn.softmax(a),
    lambda a, b, k: clipped_gradient(a),
    lambda a, b, k: jax.jit(jnp.add)(a, b),
    lambda a, b, k: jax.checkpoint(jnp.sin)(a),
    lambda a, b, k: a[:, ::-1],
    lambda a, b, k: jnp.concatenate(list({"z": a, "a": b}.values()), 1)[:, ::2],
    lambda a, b, k: a * k[0, 0, 0] + k[1, 1, 1],
    lambda a, b, k: _through_a_ref(a + k[0, 0, 0], b + k[0, 0, 1]),
]


def _through_a_ref(a, b):
    ref = jax.new_ref(a)
    before = ref[...]
    ref[...] = b
    return before + jnp.tanh(ref[...])


def _in_halves(rng, v, x, **options):
    """`moments` with `normalize`, and its statistics."""
    axis = options.get("axis", -1)
    m = jbn.moments(rng.choice([x, x, x, 2 * x]), axis=rng.choice([axis, axis, axis, 1]))
    blend = m._replace(mean=(m.mean + v["mean"]) / 2, var=jnp.maximum(m.var, v["var"]))
    used = rng.choice([m, m, blend, lax.stop_gradient(m)])
    return jbn.normalize(x, v["scale"], v["bias"], used, epsilon=0.1, **options), m


def _by_hand(rng, v, x):
    """A norm that is not jbn's, and its statistics."""
    axes = rng.choice([(0, 1, 2)] * 3 + [(0, 1, 3), (1, 2)])
    mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    mean, var = rng.choice([(mean, var), (lax.stop_gradient(mean), var), (v["mean"], v["var"])])
    return (x - mean) / jnp.sqrt(var + 0.1) + v["bias"], (mean, var)


def graph(seed):
    def function(weights, x):
        rng, values, statistics = random.Random(seed), [x], []
        running = jax.new_ref(weights[0]["var"])
        for step in range(STEPS):
            a, b = values[-1] if rng.random() < 0.8 else rng.choice(values), rng.choice(values)
            w = rng.choice(weights)
            if step and rng.random() < 0.6:
                values.append(rng.choice(OTHERS)(a, b, w["kernel"]))
                continue
            values.append(rng.choice(PRODUCTS)(a, b, w["kernel"]) if rng.random() < 0.8 else a)
            v = rng.choice([w, w, w | {"scale": None}, lax.stop_gradient(w), vectors(CHANNELS)])
            options = rng.choice([{}, {}, {}, {"axis": 2}, {"residual": b}, {"activation": "silu"}])
            if is_in_ref := rng.random() < 0.25:
                v = v | {"var": running[...]}
            if (kind := rng.random()) < 0.35:
                y, state = _by_hand(rng, v, values[-1])
            elif kind < 0.55:
                y, state = _in_halves(rng, v, values[-1], **options)
            else:
                y, state = norm(v, values[-1], rng.random() < 0.5, **options)
            if is_in_ref:
                running[...] = (w["var"] + state[1].ravel()[:CHANNELS]) / 2
            values.append(y)
            statistics.append(state[:2])
        return values[-1], rng.sample(values, 2), statistics, running[...]

    return function


WEIGHTS = [
    vectors(CHANNELS, i) | {"kernel": normal(i, 2, 2, CHANNELS, CHANNELS) / 4} for i in range(3)
]
X = normal(9, 3, *[CHANNELS] * 3)


@pytest.mark.parametrize("seed", thinned(range(6), range(150)))
def test_a_random_graph(seed):
    assert_same(graph(seed), WEIGHTS, X)


def test_the_graphs_exercise_the_rewrites():
    rows = [row for seed in range(6) for row in jbn.fuse(graph(seed)).explain(WEIGHTS, X)]
    for fact in ("residual", "activation", "product", "reasons", "foreign"):
        assert 0 < sum(bool(getattr(row, fact)) for row in rows) < len(rows), fact
