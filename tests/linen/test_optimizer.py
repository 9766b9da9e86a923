"""`skip_frozen`."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from jbn.linen import convert, freeze, skip_frozen
from tests.linen.nets import (
    BATCH,
    STATS,
    Affine,
    Block,
    Compact,
    Fields,
    changed,
    everything,
    filled,
    flat,
    normal,
)

TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.1))


def train(model, variables, tx, state, steps):
    def step(carry, _):
        variables, state = carry

        def loss(params):
            y, new = model.apply(variables | {"params": params}, BATCH, mutable=STATS)
            return jnp.mean((y - normal(*y.shape, seed=4)) ** 2), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = tx.update(grads, state, variables["params"])
        return (new | {"params": optax.apply_updates(variables["params"], updates)}, state), value

    return jax.lax.scan(step, (variables, state), length=steps)


def with_state(tx, params):
    """The parameters for which the optimizer keeps moments."""
    moments = flat(optax.tree_utils.tree_get(tx.init(params), "mu"))
    return {path for path, moment in moments.items() if jax.tree.leaves(moment)}


def test_100_adamw_steps_leave_the_frozen_part_bit_identical():
    model, start = freeze(Compact(), "b"), filled(Compact(), BATCH)
    start["params"]["b"]["BatchNorm_0"]["bias"][:2] = -0.0, 0.0
    tx = skip_frozen(TX, model)
    (end, _), losses = train(model, start, tx, tx.init(start["params"]), 100)
    moved = changed(start["params"], end["params"])
    assert (
        moved
        == with_state(tx, start["params"])
        == {p for p in flat(start["params"]) if p[0] != "b"}
    )
    assert moved | changed(start["batch_stats"], end["batch_stats"]) == everything(
        start, "a/", "c/", "head/"
    )
    assert losses[-1] < losses[0] / 2


def test_frozen_parameters_have_no_say_in_clipping_and_do_not_decay():
    params = {"a": {"scale": jnp.ones(1)}, "b": {"scale": jnp.ones(1)}}
    model = freeze(Fields(nn.BatchNorm(), nn.BatchNorm()), "a")
    grads = {"a": {"scale": jnp.full(1, jnp.nan)}, "b": {"scale": jnp.full(1, 0.5)}}
    tx = skip_frozen(
        optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(1)), model
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    new = state.apply_gradients(grads=grads).params
    assert (new["a"]["scale"].item(), new["b"]["scale"].item()) == (1, 2.5)


def test_a_frozen_child_of_an_ordinary_model():
    model = Fields(freeze(Compact(), "*", exclude="head"), nn.Dense(1))
    params = filled(model, BATCH)["params"]
    assert with_state(skip_frozen(TX, model), params) == {
        p for p in flat(params) if p.startswith(("a/head", "b/"))
    }


@pytest.mark.slow
def test_boxed_parameters_extra_arguments_and_whole_variables():
    boxed = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))
    model = freeze(Fields(boxed, boxed.clone()), "a")
    variables = filled(model, BATCH)
    tx = skip_frozen(optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau()), model)
    for tree in (variables, variables["params"]):
        updates, _ = tx.update(tree, tx.init(tree), tree, value=1.0)
        chex.assert_trees_all_equal_structs(updates, tree)
        assert {path.split("/")[-2] for path, u in flat(updates).items() if u.any()} == {"b"}


class Jitted(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.jit(Affine)(name="inner")(x)


NOT_NORMS = {"Dense_0/kernel", "second/scale", "second/bias"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "prefix"),
    [
        (lambda: freeze(Affine(), "*", params="norms"), ""),
        (lambda: freeze(Jitted(), "*", params="norms"), "inner/"),
        (lambda: Fields(freeze(Affine(), "*", params="norms"), nn.Dropout(0, (), True)), "a/"),
    ],
)
def test_a_layer_norm_is_never_silently_taken_for_a_batch_norm(make, prefix):
    variables, expected = filled(make(), BATCH), {prefix + path for path in NOT_NORMS}
    params = variables["params"]
    model = make()
    for given in ({"variables": variables}, {"call": lambda m: m.init(jax.random.key(0), BATCH)}):
        assert with_state(skip_frozen(TX, model, **given), params) == expected
    # What has run before changes nothing.
    model.apply(variables, BATCH, mutable=STATS)
    with pytest.raises(ValueError, match=r"cannot tell whether .*`variables=` or `call="):
        skip_frozen(TX, model).init(params)


def test_layers_from_fields_or_setup_show_their_type_without_a_run():
    model = Fields(nn.BatchNorm(False), nn.LayerNorm())
    tx = skip_frozen(TX, freeze(model, "*", params="norms"))
    assert with_state(tx, filled(model, BATCH)["params"]) == {"b/scale", "b/bias"}


PAIR = freeze(nn.Sequential([nn.Dense(4), nn.Dense(4)]), "layers_0")
X = normal(8, 4)


def _loss(params, x=X):
    return (PAIR.apply({"params": params}, x) ** 2).mean()


def _assert_only_the_second_moves(params, updates):
    new = optax.apply_updates(params, updates)
    chex.assert_trees_all_equal_shapes(new, params)
    assert changed(params, new) == {"layers_1/kernel", "layers_1/bias"}


@pytest.mark.parametrize("gives_params", [False, True])
def test_per_example_gradients(gives_params):
    params = filled(PAIR, X)["params"]
    tx = skip_frozen(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), PAIR)
    grads = jax.vmap(jax.grad(_loss), (None, 0))(params, X)
    updates, _ = tx.update(grads, tx.init(params), params if gives_params else None)
    _assert_only_the_second_moves(params, updates)


def test_a_second_pass():
    def step(tx, params, loss):
        grad_fn = lambda params, _: jax.grad(loss)(params)  # noqa: E731
        return tx.update(jax.grad(loss)(params), tx.init(params), params, grad_fn=grad_fn)[0]

    params = filled(PAIR, X)["params"]
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
    sam = optax.contrib.sam(optax.sgd(0.1), ascent, sync_period=2, opaque_mode=True)
    updates = step(skip_frozen(sam, PAIR), params, _loss)
    _assert_only_the_second_moves(params, updates)
    alone = step(sam, params["layers_1"], lambda p: _loss(params | {"layers_1": p}))
    chex.assert_trees_all_close(updates["layers_1"], alone, rtol=1e-5)


def test_lookahead():
    params = optax.LookaheadParams.init_synced(filled(PAIR, X)["params"])
    tx = skip_frozen(optax.lookahead(optax.adamw(0.1), 1, 0.5), PAIR)
    updates, _ = tx.update(jax.grad(_loss)(params.fast), tx.init(params), params)
    for before, change in zip(params, updates, strict=True):
        _assert_only_the_second_moves(before, change)


def test_a_whole_tree_that_seems_frozen_needs_variables():
    model = freeze(nn.Dense(4), "*")
    variables = filled(model, X)
    tree = {"backbone": variables["params"], "head": jnp.ones(4)}
    with pytest.raises(ValueError, match="variables="):
        skip_frozen(TX, model).init(tree)
    assert with_state(skip_frozen(TX, model, variables=variables), tree) == {"head"}


def test_an_empty_list_freezes_nothing():
    model, variables = freeze(Block(), []), filled(Block(), BATCH)
    tx = skip_frozen(TX, model)
    (end, _), _ = train(model, variables, tx, tx.init(variables["params"]), 1)
    assert changed(variables["params"], end["params"]) == set(flat(variables["params"]))


def test_nothing_to_skip():
    for model in (Block(), convert(Block()), freeze(Block(), "*", params=False)):
        with pytest.raises(ValueError, match="no frozen parameters"):
            skip_frozen(TX, model)
    with pytest.raises(ValueError, match="Did you mean 'Dense_0'"):
        skip_frozen(TX, freeze(Block(), "dense_0")).init(filled(Block(), BATCH)["params"])
    with pytest.raises(TypeError, match="optax transformation, then a linen model"):
        skip_frozen(freeze(Block(), "*"), TX)


@pytest.mark.slow
def test_an_inner_mask_still_applies():
    params = jax.tree.map(np.ones_like, filled(Compact(), BATCH)["params"])
    decay = optax.add_decayed_weights(1, jax.tree.map(lambda p: p.ndim > 1, params))
    tx = skip_frozen(decay, freeze(Compact(), ["a", "b", "c"]))
    updates, _ = tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)
    assert {path for path, update in flat(updates).items() if update.any()} == {"head/kernel"}
