"""This module puts one small network and its optimizer behind one interface, for both APIs."""

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import jbn
from tests import support

SHAPES = {
    **{f"{part}/fc/kernel": (4, 4) for part in ("stem", "body")},
    **{f"{part}/bn/{name}": (4,) for part in ("stem", "body") for name in ("scale", "bias")},
    "head/kernel": (4, 2),
    "head/bias": (2,),
}


def drawn(seed, *leading):
    """Returns a random array for each parameter, by path."""
    rng = np.random.default_rng(seed)
    return {p: rng.normal(0.2, 0.7, leading + s).astype(np.float32) for p, s in SHAPES.items()}


def batch(seed, size=16):
    """Returns inputs and targets."""
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(1, 2, (size, n)).astype(np.float32) for n in (4, 2))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = jbn.linen.BatchNorm(False, momentum=0.9, unbiased=True, name="bn")
        return jnp.tanh(norm(nn.Dense(4, use_bias=False, name="fc")(x)))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(LinenBlock(name="body")(LinenBlock(name="stem")(x)))


def linen_variables(seed=0):
    """Returns variables for `LinenNet`, without running it."""
    statistics = {"mean": np.zeros(4, np.float32), "var": np.ones(4, np.float32)}
    variables = {
        "params": unflatten_dict(drawn(seed), sep="/"),
        "batch_stats": {part: {"bn": statistics} for part in ("stem", "body")},
    }
    return jax.tree.map(jnp.array, variables)


def _linear(kernel, bias=None):
    """Returns an NNX layer with these weights."""
    return nnx.Linear(
        *kernel.shape,
        use_bias=bias is not None,
        kernel_init=lambda *_: jnp.array(kernel),
        bias_init=lambda *_: jnp.array(bias),
        rngs=nnx.Rngs(0),
    )


class NnxBlock(nnx.Module):
    def __init__(self, values, part):
        self.fc = _linear(values[f"{part}/fc/kernel"])
        self.bn = jbn.nnx.BatchNorm(
            4,
            momentum=0.9,
            unbiased=True,
            scale_init=lambda *_: jnp.array(values[f"{part}/bn/scale"]),
            bias_init=lambda *_: jnp.array(values[f"{part}/bn/bias"]),
            rngs=nnx.Rngs(0),
        )

    def __call__(self, x):
        return jnp.tanh(self.bn(self.fc(x)))


class NnxNet(nnx.Module):
    def __init__(self, seed=0):
        values = drawn(seed)
        self.stem, self.body = NnxBlock(values, "stem"), NnxBlock(values, "body")
        self.head = _linear(values["head/kernel"], values["head/bias"])

    def __call__(self, x):
        return self.head(self.body(self.stem(x)))


class LinenRun:
    """This run trains with `jbn.linen.TrainState`. `tree` is all of its arrays, as a pytree."""

    def __init__(self, tx, seed=0):
        variables = linen_variables(seed)
        self.tree = jbn.linen.TrainState.create(model=LinenNet(), variables=variables, tx=tx)

    def change(self, tool, *args, **kwargs):
        self.tree = getattr(self.tree, tool)(*args, **kwargs)

    @staticmethod
    def descend(state, grads):
        """Returns the tree after a step with these gradients, which are given by path."""
        return state.apply_gradients(grads=unflatten_dict(grads, sep="/"))

    @staticmethod
    def train(state, x, y, axis=None):
        """Returns the tree after a step on this batch."""

        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            out, new = state.apply_fn(variables, x, mutable=["batch_stats"])
            return jnp.mean((out - y) ** 2), new

        grads, new = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=jax.lax.pmean(grads, axis) if axis else grads, **new)

    def arrays(self):
        """Returns the parameters and the statistics, by path."""
        params, statistics = self.tree.params, self.tree.batch_stats
        return flatten_dict(params, sep="/") | flatten_dict(statistics, sep="/")

    def opt_state(self):
        return self.tree.opt_state

    def checkpoint(self):
        return self.tree

    def load(self, checkpoint):
        self.tree = checkpoint


def _skip_if_flax_cannot_mask(tx, params):
    """Skips the test under Flax 0.11, whose own optimizer fails on moments that a mask hides."""
    if flax.__version__.startswith("0.11."):
        nodes = jax.tree.leaves(
            jax.eval_shape(tx.init, params), is_leaf=lambda node: isinstance(node, optax.MaskedNode)
        )
        if any(isinstance(node, optax.MaskedNode) for node in nodes):
            pytest.skip("`nnx.Optimizer` takes masked moments since Flax 0.12")


class NnxRun:
    """This run trains with `nnx.Optimizer`. `tree` is the pair of the model and the optimizer."""

    def __init__(self, tx, seed=0, wrt=nnx.Param):
        model = NnxNet(seed)
        _skip_if_flax_cannot_mask(tx, nnx.state(model, wrt))
        self.tree = model, nnx.Optimizer(model, tx, wrt=wrt)

    def change(self, tool, *args, **kwargs):
        getattr(jbn.nnx, tool)(self.tree[0], *args, optimizer=self.tree[1], **kwargs)

    @staticmethod
    def descend(tree, grads):
        model, optimizer = tree
        given = jax.tree.map_with_path(
            lambda path, _: grads["/".join(key.key for key in path[:-1])],
            nnx.state(model, optimizer.wrt),
        )
        optimizer.update(model, given)
        return tree

    @staticmethod
    def train(tree, x, y, axis=None):
        model, optimizer = tree
        grads = nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, jax.lax.pmean(grads, axis) if axis else grads)
        return tree

    def arrays(self):
        return flatten_dict(nnx.to_pure_dict(nnx.state(self.tree[0])), sep="/")

    def opt_state(self):
        return self.tree[1].opt_state

    def checkpoint(self):
        return nnx.to_pure_dict(nnx.state(self.tree))

    def load(self, checkpoint):
        nnx.update(self.tree, checkpoint)


RUNS = {"linen": LinenRun, "nnx": NnxRun}
in_both_apis = pytest.mark.parametrize("api", RUNS)


def first_in(api):
    """Marks a costly test to run in this API, and in the other only among the exhaustive tests."""
    return pytest.mark.parametrize("api", support.thinned([api], RUNS))


def descend(run, grads):
    """Takes one step for each row of the gradients."""
    run.tree, _ = jax.lax.scan(lambda tree, row: (run.descend(tree, row), None), run.tree, grads)


def bits(tree):
    """Returns the structure and the bytes of a tree."""
    return jax.tree.structure(tree), [np.asarray(a).tobytes() for a in jax.tree.leaves(tree)]


def rate(step):
    """Returns a learning rate that differs clearly from each step to the next."""
    return 0.05 / (1 + 0.3 * step)


# This run unfreezes one part, and later freezes another.
STAGES = [("freeze", ["stem", "body"]), ("unfreeze", "body"), ("freeze", "head")]
ADAMW = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, weight_decay=0.1))
