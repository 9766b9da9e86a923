"""Small models that know nothing of jbn, and the tools to compare them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbn

X = jnp.array([[1.0], [2.0], [3.0], [6.0]])
W = jnp.array([[1.0], [-2.0], [0.5], [3.0]])

needs_flax_12 = pytest.mark.skipif(
    "promote_dtype" not in inspect.signature(nnx.BatchNorm.__init__).parameters,
    reason="uses what Flax 0.12 added",
)


def normal(shape, seed=0, mean=0.0, std=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(mean, std, shape).astype(np.float32))


def host_init(seed, std=0.5):
    """An initializer that compiles nothing."""
    return lambda key, shape, dtype: normal(shape, seed, std=std).astype(dtype)


def linear(n_in, n_out, seed=0, **options):
    return nnx.Linear(n_in, n_out, kernel_init=host_init(seed), rngs=nnx.Rngs(0), **options)


def conv(n_in, n_out, size=(3, 3), seed=0, **options):
    return nnx.Conv(n_in, n_out, size, kernel_init=host_init(seed), rngs=nnx.Rngs(0), **options)


def norm(features=1, cls=jbn.nnx.BatchNorm, **options):
    return cls(features, rngs=nnx.Rngs(0), **{"momentum": 0.9, **options})


class Block(nnx.Module):
    def __init__(self, seed, cls, **options):
        self.fc = linear(4, 4, seed)
        self.bn = norm(4, cls, **options)

    def __call__(self, x):
        return jnp.tanh(self.bn(self.fc(x)))


class Net(nnx.Module):
    def __init__(self, cls=nnx.BatchNorm, **options):
        self.stem = Block(1, cls, **options)
        self.body = nnx.Sequential(Block(2, cls, **options), Block(3, cls, **options))
        self.head = linear(4, 2, 4)

    def __call__(self, x):
        return self.head(self.body(self.stem(x)))


class Stack(nnx.Module):
    """Three blocks with stacked variables, run by a rematerialized scan."""

    def __init__(self, cls=nnx.BatchNorm, **options):
        parts = [nnx.split(Block(seed, cls, **options)) for seed in range(3)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(s for _, s in parts))
        self.blocks = nnx.merge(parts[0][0], stacked)

    def __call__(self, x):
        step = nnx.remat(lambda x, block: block(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


class Wired(nnx.Module):
    """Any layers, called by `forward(self, ...)`."""

    def __init__(self, forward, **layers):
        self.forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *args, **kwargs):
        return self.forward(self, *args, **kwargs)


def put(variable, value):
    """Replaces a value, dtype and placement included."""
    if hasattr(nnx.Variable, "set_value"):
        variable.set_value(value)
    else:
        variable.value = value


def with_refs(model):
    """A copy whose variables hold refs."""
    return nnx.with_vars(model, ref=True) if hasattr(nnx, "with_vars") else nnx.to_refs(model)


def arrays(model, *filters):
    """A host copy of the model's arrays, by path."""
    found = {}
    for path, variable in nnx.to_flat_state(nnx.state(model, *filters)):
        (leaf,) = jax.tree.leaves(variable)
        leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        found["/".join(map(str, path))] = np.array(jax.random.key_data(leaf) if is_key else leaf)
    return found


def snapshot(model):
    """Everything that a tool could change, down to the bit."""
    return nnx.graphdef(model), {k: (a.dtype, a.tobytes()) for k, a in arrays(model).items()}


def changed(before, model):
    return {k for k, a in arrays(model).items() if a.tobytes() != before[k].tobytes()}


def nodes(model, kind):
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, kind)
    }


def roughen(model):
    """Gives every bias and norm untidy values, with negative scales."""
    for seed, (path, variable) in enumerate(nodes(model, nnx.Variable).items()):
        if path.endswith(("scale", "bias", "mean", "var")):
            value = np.asarray(normal(variable[...].shape, seed))
            value = np.exp(value) if path.endswith("var") else value
            put(variable, jnp.asarray(value, variable[...].dtype))
    return model


def close(actual, expected, tolerance=2e-5):
    """Compares two trees, relative to the largest expected value of each leaf."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a).astype(np.complex128), np.asarray(e).astype(np.complex128)
        limit = tolerance * np.abs(e).max()
        np.testing.assert_allclose(a, e, rtol=0, atol=limit, equal_nan=False)


def stats(layer):
    return np.asarray(layer.mean[...]), np.asarray(layer.var[...])
