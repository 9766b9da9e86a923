"""Small linen models that know nothing of jbn, and checks that several test files share."""

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

KEY = jax.random.key(0)
STATS = ["batch_stats"]
X = np.array([[1.0], [2.0], [3.0], [6.0]], np.float32)
W = np.array([[1.0], [-2.0], [0.5], [3.0]], np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1.0, 2.0, shape).astype(np.float32)


BATCH = normal(8, 4)


def flat(tree):
    return flatten_dict(nn.meta.unbox(tree), sep="/")


def changed(before, after):
    """The paths whose bits differ."""
    before, after = flat(before), flat(after)
    assert before.keys() == after.keys()
    return {p for p in before if np.asarray(before[p]).tobytes() != np.asarray(after[p]).tobytes()}


def filled(model, *args, **kwargs):
    """Variables with random parameters and fresh statistics, made without compiling anything."""
    shapes = jax.eval_shape(lambda: model.init(KEY, *args, **kwargs))
    rng = np.random.default_rng(1)

    def fill(path, leaf):
        if path[0].key == "batch_stats":
            return np.full(leaf.shape, path[-1].key == "var", leaf.dtype)
        return rng.normal(0.3, 0.7, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(fill, shapes)


def what_trains(run, variables):
    """The parameters that get a gradient and the statistics that move, in one call of `run`."""

    def loss(params):
        y, new = run({**variables, "params": params})
        return (jnp.sin(y) * normal(*y.shape, seed=5)).sum(), new["batch_stats"]

    grads, stats = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    moved = changed(variables["batch_stats"], stats)
    return moved | {path for path, grad in flat(grads).items() if np.any(grad)}


def leaks(run, variables):
    """Like `what_trains`, without `jit`."""

    def loss(params):
        y, new = run({**variables, "params": params})
        return (y**3).sum(), flax.core.unfreeze(new["batch_stats"])

    grads, stats = jax.grad(loss, has_aux=True)(variables["params"])
    moved = changed(variables["batch_stats"], stats)
    return moved | changed(jax.tree.map(np.zeros_like, grads), jax.tree.map(np.abs, grads))


def everything(variables, *prefixes):
    paths = {path for tree in variables.values() for path in flat(tree)}
    return {path for path in paths if path.startswith(prefixes or "")}


class Block(nn.Module):
    train: bool = True
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, use_bias=False)(x)
        return nn.tanh(self.norm(use_running_average=not self.train, momentum=0.9)(x))


class Compact(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, x, train=True):
        return nn.Dense(2, name="head")(self.encode(x, train))

    @nn.compact
    def encode(self, x, train=True):
        for name in "abc":
            x = self.block(train, name=name)(x)
        return x


class Setup(nn.Module):
    def setup(self):
        self.a = Block()
        self.b = nn.Sequential([Block(), nn.BatchNorm(False, use_scale=False, use_bias=False)])
        self.c = [Block()]

    def __call__(self, x):
        return self.c[0](self.encode(x))

    def encode(self, x):
        return self.b(self.a(x))


class Fields(nn.Module):
    a: nn.Module
    b: nn.Module

    def __call__(self, x):
        return self.b(self.a(x))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return Block(name="b")(Block(name="a")(x)), None


class Scanned(nn.Module):
    remat: bool = False
    carry_stats: bool = False

    @nn.compact
    def __call__(self, x):
        step = nn.remat(Step) if self.remat else Step
        if self.carry_stats and self.is_initializing():
            return Step(name="stack")(x, None)[0]
        if self.carry_stats:
            how = {"variable_broadcast": "params", "variable_carry": "batch_stats"}
        else:
            how = {"variable_axes": {"params": 0, "batch_stats": 0}}
        split = {"params": not self.carry_stats}
        return nn.scan(step, split_rngs=split, length=2, **how)(name="stack")(x, None)[0]


class Affine(nn.Module):
    """A batch norm and a layer norm that nothing in their parameters tells apart."""

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(False, name="first")(nn.Dense(4, use_bias=False)(x))
        return nn.LayerNorm(name="second")(x)


class OwnNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        mean = self.variable("batch_stats", "mean", jnp.zeros, 4)
        self.variable("batch_stats", "var", jnp.ones, 4)
        mean.value = 0.9 * mean.value + 0.1 * x.mean(0)
        return x
