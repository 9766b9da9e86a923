"""These tests cover `jbn.linen.TrainState`, and what `skip_frozen` must not guess."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training import dynamic_scale, train_state

import jbn
from jbn.linen import TrainState, freeze, skip_frozen
from tests.advice.common import advice_of, keyword, run
from tests.linen.nets import BATCH, KEY, Compact, Fields, Setup, changed, everything, filled, flat
from tests.stages.common import ADAMW, LinenNet, batch, bits, linen_variables

DECAY = optax.adamw(0.1, weight_decay=0.5)


def create(model, tx=DECAY, **kwargs):
    return TrainState.create(model=model, variables=filled(model, BATCH), tx=tx, **kwargs)


def initialize(model):
    return model.init(KEY, BATCH)


@jax.jit
def step(state):
    mutable = [name for name in state.variables if name != "params"]

    def loss(params):
        y, new = state.apply_fn(state.variables | {"params": params}, BATCH, mutable=mutable)
        return (y**3).sum(), new

    grads, new = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **new)


def moving(state):
    """Returns the paths of the variables that one step changes."""
    before, after = state.variables, step(state).variables
    return set().union(*(changed(before[name], after[name]) for name in before))


ALL = everything(filled(Compact(), BATCH))
OF_B = {path for path in ALL if path.startswith("b/")}
NORMS = {path for path in ALL if "BatchNorm" in path}
STATISTICS = {path for path in ALL if path.endswith(("mean", "var"))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "options", "selected"),
    [
        ("*", {"exclude": "b"}, ALL - OF_B),
        pytest.param("b", {"params": False}, OF_B & STATISTICS, marks=pytest.mark.exhaustive),
        ("b", {"params": "norms", "stats": False}, (OF_B & NORMS) - STATISTICS),
        pytest.param(nn.BatchNorm, {}, NORMS, marks=pytest.mark.exhaustive),
        (lambda path: path.startswith("b/") and path.endswith("var"), {}, OF_B & STATISTICS),
    ],
)
def test_both_tools_change_exactly_what_they_select(where, options, selected):
    state = create(Compact())
    assert moving(state.freeze(where, **options)) == ALL - selected
    assert moving(state.freeze("*").unfreeze(where, **options)) == selected


def test_a_type_of_compact_layer_needs_the_call_that_the_error_names():
    message = advice_of(lambda: create(Compact()).freeze(nn.Dense), "`TrainState.create`")
    state = create(Compact(), **keyword(message, "call", key=KEY, x=BATCH))
    assert moving(state.freeze(nn.Dense)) == NORMS


@pytest.mark.exhaustive
def test_a_model_that_is_frozen_already_starts_so_and_can_be_unfrozen():
    inner = jbn.linen.convert(freeze(Compact(), ["a", "b"]), momentum=0.0)
    state = create(freeze(Fields(inner, nn.Dense(1)), "b"))
    assert moving(state) == everything(state.variables, "a/c/", "a/head/")
    state = state.unfreeze("a/b")
    assert moving(state) == everything(state.variables, "a/b/", "a/c/", "a/head/")
    # The conversion stays: with no momentum, an update forgets the old statistics.
    once = step(state).batch_stats
    assert bits(step(state.replace(batch_stats=once)).batch_stats) == bits(once)


class FrozenInSetup(nn.Module):
    def setup(self):
        self.body, self.head = freeze(nn.Dense(4), "*"), nn.Dense(1)

    def __call__(self, x):
        return self.head(self.body(x))


def test_what_the_model_freezes_itself_stays_frozen():
    state = create(FrozenInSetup()).freeze("head").unfreeze("head/bias")
    assert moving(state) == {"head/bias"} and set(state.variables) == {"params"}
    with pytest.raises(ValueError, match="cannot reach 'body/bias', 'body/kernel'"):
        state.unfreeze()


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        calls.value += 1
        boxed = nn.with_partitioning(nn.initializers.ones, (None, "model"))
        return nn.Dense(1, name="head")(nn.Dense(4, kernel_init=boxed, name="body")(x))


def test_further_collections_and_boxes_are_carried_along():
    state = create(Counting()).freeze("body")
    assert moving(state) == {"calls", "head/kernel", "head/bias"}
    state = step(state).unfreeze("body")
    assert moving(state) == everything(state.variables) and isinstance(state, TrainState)
    assert jax.tree.structure(state.variables) == jax.tree.structure(filled(Counting(), BATCH))


def test_states_that_were_built_alike_share_one_compiled_step():
    def build():
        return create(Setup()).freeze(["a", "b"]).unfreeze("b")

    assert jax.tree.structure(build()) == jax.tree.structure(jax.eval_shape(build))
    assert jax.tree.structure(build()) != jax.tree.structure(build().freeze("c_0", params=False))


@pytest.mark.parametrize("frozen", [[], ["stem"]])
def test_a_checkpoint_of_flaxs_class_loads(frozen):
    class Flaxs(train_state.TrainState):
        batch_stats: Any

    variables, model = linen_variables(), LinenNet()
    tx = skip_frozen(ADAMW, freeze(model, frozen)) if frozen else ADAMW
    descend = jax.jit(lambda state: state.apply_gradients(grads=variables["params"]))
    old = descend(Flaxs.create(apply_fn=model.apply, tx=tx, **variables))
    new = TrainState.create(model=model, variables=linen_variables(1), tx=ADAMW).freeze(frozen)
    new = serialization.from_bytes(new, serialization.to_bytes(old))
    assert bits(descend(new))[1] == bits(descend(old))[1]


@pytest.mark.slow
def test_a_data_parallel_step_with_loss_scaling_takes_a_subclass():
    """The step uses the state in each way that the one in Flax's ImageNet example does."""

    class Scaled(TrainState):
        dynamic_scale: dynamic_scale.DynamicScale

    @functools.partial(jax.pmap, axis_name="batch")
    def train_step(state, x, y):
        def penalized(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            out, new = state.apply_fn(variables, x, mutable=["batch_stats"])
            return jnp.mean((out - y) ** 2) + 0.1 * optax.tree.norm(params, squared=True), new

        scaling = state.dynamic_scale.value_and_grad(penalized, has_aux=True, axis_name="batch")
        scale, is_finite, (_, new), grads = scaling(state.params)
        stepped = state.apply_gradients(grads=grads, batch_stats=new["batch_stats"])
        params, opt_state = jax.tree.map(
            lambda new, old: jnp.where(is_finite, new, old),
            (stepped.params, stepped.opt_state),
            (state.params, state.opt_state),
        )
        return stepped.replace(params=params, opt_state=opt_state, dynamic_scale=scale)

    state = Scaled.create(
        model=LinenNet(),
        variables=linen_variables(),
        tx=optax.adam(0.01),
        dynamic_scale=dynamic_scale.DynamicScale(),
    ).freeze("*", exclude="head")
    state = jax.tree.map(lambda a: np.stack([a] * 2), state)
    x, y = (array.reshape(2, 8, -1) for array in batch(0))
    state = train_step(train_step(state, x, y), x, y).unfreeze("body")
    before = jax.device_get(state.params)
    # A step that overflows is undone, and must not count as the new parameters' first.
    state = train_step(train_step(state, x, y * np.inf), x, y)
    moved = flat(jax.tree.map(lambda a, b: np.abs(a - b), jax.device_get(state.params), before))
    assert type(state) is Scaled and not moved["stem/fc/kernel"].any()
    np.testing.assert_allclose(moved["body/fc/kernel"], 0.01, rtol=1e-4)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s.freeze("haed"), ValueError, "Did you mean 'head'"),
        (lambda s: s.unfreeze("haed"), ValueError, "Did you mean 'head'"),
        (lambda s: s.freeze("head", params="norms"), ValueError, "nothing to freeze"),
        (lambda s: s.freeze("a", params="norm"), ValueError, "True, False or 'norms'"),
        (lambda s: create(Compact(), call=initialize).freeze(nn.Conv), ValueError, "matches no"),
        (lambda s: s.replace(apply_fn=Compact().apply).freeze("a"), ValueError, "`apply_fn` was"),
        (lambda s: step(s.freeze("a").replace(tx=DECAY)), ValueError, "`tx` was replaced"),
        (lambda s: create(Compact(), s.freeze("a").tx), TypeError, "transformation itself"),
        (lambda s: create(Compact(), optax.adam), TypeError, "expected an optax"),
        (lambda s: create(Compact(), params=s.params), TypeError, "takes `params` from"),
        (
            lambda s: create(Compact(), skip_frozen(DECAY, freeze(Compact(), "a"))),
            TypeError,
            "comes from `skip_frozen`",
        ),
        (
            lambda s: TrainState.create(model=Compact(), variables=s.params, tx=DECAY),
            TypeError,
            "no collection 'params'",
        ),
        (
            lambda s: TrainState.create(
                model=s.model, variables=s.variables | {"tx": {}}, tx=DECAY
            ),
            ValueError,
            "collection 'tx' cannot be a field",
        ),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(create(Compact()))


def test_the_advice_for_another_optimizer_keeps_the_freezing():
    state = create(FrozenInSetup()).freeze("head/bias")
    message = advice_of(lambda: step(state.replace(tx=DECAY)))
    assert moving(run(message, "type(state)", state=state, tx=DECAY)) == {"head/kernel"}


@pytest.mark.parametrize("is_jbns", [True, False])
def test_recalibrate_says_what_to_pass_for_a_train_state(is_jbns):
    class Flaxs(train_state.TrainState):
        batch_stats: Any

    model, variables = freeze(LinenNet(), "stem"), linen_variables()
    state = TrainState.create(model=model, variables=variables, tx=DECAY)
    if not is_jbns:
        state = Flaxs.create(apply_fn=model.apply, tx=DECAY, **variables)
    advice_of(lambda: jbn.linen.diagnose(state, variables), "got a `TrainState`")
    message = advice_of(lambda: jbn.linen.recalibrate(model, state, [BATCH]))
    given = run(message, "state.model" if is_jbns else "model,", model=model, state=state)
    new = jbn.linen.recalibrate(*given, [BATCH])
    assert changed(variables["batch_stats"], new["batch_stats"]) == {"body/bn/mean", "body/bn/var"}


def updated(tx, tree):
    """Returns the paths that weight decay moves."""
    updates, _ = tx.update(jax.tree.map(np.zeros_like, tree), tx.init(tree), tree)
    return {path for path, update in flat(updates).items() if update.any()}


@pytest.mark.parametrize(
    "selection",
    [
        dict(where="*", exclude="head"),
        dict(where="*/bias"),
        dict(where=lambda path: not path.startswith("head")),
        dict(where=["body", "extra"], exclude="body/fc"),
    ],
)
def test_a_leaf_beside_the_models_parameters_is_never_frozen_by_a_guess(selection):
    model, variables = freeze(LinenNet(), **selection), linen_variables()
    tree = variables["params"] | {"extra": {"bias": np.ones(1, np.float32)}}
    decay = optax.add_decayed_weights(1.0)
    advice_of(lambda: updated(skip_frozen(decay, model), tree), "Pass `variables=`")
    assert "extra/bias" in updated(skip_frozen(decay, model, variables=variables), tree)


def _with_a_child_frozen_in_a_run(place):
    """Returns a new class of model in which `first` is frozen from outside, and a child inside."""

    class Middle(nn.Module):
        @nn.compact
        def __call__(self, x):
            return freeze(nn.Dense(4, name="inner"), "*")(x)

    class Outer(nn.Module):
        first: nn.Module

        @nn.compact
        def __call__(self, x):
            if place == "lifted":
                x = nn.remat(Middle)(name="lifted")(self.first(x))
            elif place == "nested":
                x = Middle(name="middle")(self.first(x))
            else:
                x = freeze(nn.Dense(4, name="inner"), "*")(self.first(x))
            return nn.Dense(2, name="head")(x)

    if place == "beside":
        return Outer(freeze(nn.Dense(4), "*"))
    return freeze(Outer(nn.Dense(4)), "first")


@pytest.mark.parametrize("place", ["under", "beside", "nested", "lifted"])
def test_a_child_that_a_compact_method_freezes_never_decays(place):
    model, decay = _with_a_child_frozen_in_a_run(place), optax.add_decayed_weights(1.0)
    early = skip_frozen(decay, model)
    variables = filled(model, BATCH)
    for tx in (early, skip_frozen(decay, model, variables=variables)):
        message = advice_of(functools.partial(updated, tx, variables["params"]), "inner'")
    advice_of(lambda: create(model), "inner'", "`TrainState.create`")
    call, head = keyword(message, "call", key=KEY, x=BATCH), {"head/kernel", "head/bias"}
    assert updated(skip_frozen(decay, model, **call), variables["params"]) == head
    assert moving(create(model, **call)) == head


def test_a_model_that_first_runs_in_the_step_is_refused_there():
    variables = filled(_with_a_child_frozen_in_a_run("under"), BATCH)
    model = _with_a_child_frozen_in_a_run("under")
    state = TrainState.create(model=model, variables=variables, tx=DECAY).unfreeze("first")
    with pytest.raises(ValueError, match="A compact method freezes 'inner'"):
        step(state)


def test_such_a_model_does_not_affect_another_with_the_same_paths():
    class Twin(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4, name="inner")(x)

    filled(nn.Sequential([_with_a_child_frozen_in_a_run("under")]), BATCH)
    assert moving(create(nn.Sequential([Twin()]))) == {
        "layers_0/inner/kernel",
        "layers_0/inner/bias",
    }
