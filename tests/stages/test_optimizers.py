"""These tests show that each optax chain follows the freezing, or is refused with the reason."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import jbn
from tests import support
from tests.nnx.common import needs_flax_12
from tests.stages.common import (
    ADAMW,
    RUNS,
    SHAPES,
    LinenRun,
    NnxRun,
    bits,
    descend,
    drawn,
    first_in,
    in_both_apis,
    rate,
)

STEPS = 4  # in each stage


def _is_matrix(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def _by_label(lr):
    def labels(params):
        return jax.tree.map(lambda p: "matrix" if p.ndim > 1 else "vector", params)

    return optax.partition({"matrix": optax.adam(lr), "vector": optax.sgd(lr, 0.9)}, labels)


# Each takes a schedule, and treats each parameter by itself.
OPTIMIZERS = {
    "adamw": lambda lr: optax.adamw(lr, weight_decay=0.1, mask=_is_matrix),
    "sgd": lambda lr: optax.sgd(lr, momentum=0.9, nesterov=True),
    "lion": optax.lion,
    "adafactor": functools.partial(optax.adafactor, min_dim_size_to_factor=2, momentum=0.9),
    "muon": functools.partial(contrib.muon, ns_steps=2),
    "injected": lambda lr: optax.inject_hyperparams(optax.adamw)(lr, b2=0.9),
    "labels": _by_label,
    "two ages": lambda lr: optax.chain(optax.ema(0.8), optax.adam(lr)),
    "rmsprop": functools.partial(optax.rmsprop, bias_correction=True),
    "centered": functools.partial(optax.rmsprop, centered=True, bias_correction=True, eps=1e-2),
    "optimistic": optax.optimistic_gradient_descent,
    **{
        name: getattr(optax, name)
        for name in ["adabelief", "adadelta", "adagrad", "adamax", "adan", "amsgrad", "lamb",
                     "lars", "nadamw", "novograd", "radam", "yogi"]
    },
    **{
        name: getattr(contrib, name)
        for name in ["acprop", "ademamix", "adopt", "simplified_ademamix"]
    },
}  # fmt: skip
WRAPPERS = {
    "plain": lambda tx: tx,
    "finite": lambda tx: optax.apply_if_finite(tx, 5),
    "multi": lambda tx: optax.MultiSteps(tx, 2),
}


def _plan(seed):
    """Returns calls of the tools, and the paths that train after each. Seed 0 is fixed."""
    calls = [
        ("freeze", ["stem", "body"]),
        ("unfreeze", ["body"]),
        ("unfreeze", ["stem/fc", "stem/bn/bias"]),
        ("freeze", ["head"]),
    ]
    if seed:
        rng, parts = np.random.default_rng(seed), ["stem", "body", "head", *SHAPES]
        calls = [
            (tool, rng.choice(parts, 3).tolist())
            for tool in ["freeze", *rng.choice(["freeze", "unfreeze", "unfreeze"], 5)]
        ]
    training, plan = set(SHAPES), []
    for tool, where in calls:
        chosen = {path for path in SHAPES if path.startswith(tuple(where))}
        training = training - chosen if tool == "freeze" else training | chosen
        plan.append((tool, where, training))
    return plan


def _gradients(stage, wrapper, training):
    """Returns gradients that the wrapper should turn into the plain optimizer's steps."""
    steps = drawn(100 + stage, STEPS)
    if wrapper == "multi":
        noise = drawn(200 + stage, STEPS)
        pairs = {p: np.stack([g + noise[p], g - noise[p]], 1) for p, g in steps.items()}
        return {p: pair.reshape(-1, *SHAPES[p]) for p, pair in pairs.items()}
    if wrapper == "finite" and training:  # With nothing to train, no step is rejected.
        return {p: np.insert(g, 1, np.nan, axis=0) for p, g in steps.items()}
    return steps


@functools.cache
def _expected(name, seed):
    """Returns the parameters at the end, if each stretch of training has an optimizer of its own.

    As in PyTorch, gradients are clipped together first, and the rate is that of the run's step.
    """

    def run(params):
        active = {}
        for stage, (_, _, training) in enumerate(_plan(seed)):
            for path in training - active.keys():
                tx = OPTIMIZERS[name](lambda own, start=stage * STEPS: rate(start + own))
                active[path] = tx, tx.init(params[path])
            active = {path: active[path] for path in training}

            def step(carry, grads, active=active):
                params, states = map(dict, carry)
                norm = optax.tree.norm([grads[path] for path in active])
                for path, (tx, _) in active.items():
                    clipped = grads[path] / jnp.maximum(norm, 1)
                    update, states[path] = tx.update(clipped, states[path], params[path])
                    params[path] += update
                return (params, states), None

            states = {path: state for path, (_, state) in active.items()}
            (params, states), _ = jax.lax.scan(step, (params, states), drawn(100 + stage, STEPS))
            active = {path: (tx, states[path]) for path, (tx, _) in active.items()}
        return params

    return jax.jit(run)(drawn(0))


CHOSEN = [
    ("linen", "adamw", "multi", 0),
    ("nnx", "adamw", "finite", 0),
    ("nnx", "labels", "plain", 1),
]
GRID = [(api, name, "plain", 0) for name in OPTIMIZERS for api in RUNS]
GRID += [("linen", "labels", "plain", 1)]
GRID += [(api, "adamw", wrapper, seed) for seed in range(5) for wrapper in WRAPPERS for api in RUNS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api", "name", "wrapper", "seed"), support.thinned(CHOSEN, dict.fromkeys(GRID + CHOSEN))
)
def test_each_parameter_steps_as_under_an_optimizer_of_its_own(api, name, wrapper, seed):
    @jax.jit
    def train():
        run = RUNS[api](
            WRAPPERS[wrapper](optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name](rate)))
        )
        for stage, (tool, where, training) in enumerate(_plan(seed)):
            run.change(tool, where)
            given = _gradients(stage, wrapper, training)
            # The gradients of frozen parameters must have no effect, in clipping either.
            descend(run, {p: g if p in training else g + np.nan for p, g in given.items()})
        return run.arrays()

    got = train()
    for path, want in _expected(name, seed).items():
        np.testing.assert_allclose(got[path], want, rtol=0, atol=5e-6, err_msg=path)


@in_both_apis
def test_a_late_parameters_first_step_is_the_schedules_present_rate(api):
    schedule = optax.cosine_decay_schedule(1e-3, 3100)
    run = RUNS[api](optax.adam(schedule))
    run.change("freeze", "*")
    run.change("unfreeze", "head")
    descend(run, drawn(1, 3000))
    run.change("unfreeze", "body")
    before = run.arrays()["body/bn/bias"]
    descend(run, drawn(2, 1))
    moved = np.abs(run.arrays()["body/bn/bias"] - before)
    np.testing.assert_allclose(moved, schedule(3000), atol=1.2e-7)  # The weights' own rounding.


class OwnState(NamedTuple):
    count: Any
    moments: Any


def _own_transformation(wrap=lambda tree: tree):
    """Returns a transformation with a counter that could be an age or a clock."""

    def init(params):
        return OwnState(jnp.zeros((), int), wrap(jax.tree.map(jnp.zeros_like, params)))

    def update(updates, state, params=None):
        return updates, state._replace(count=state.count + 1)

    return optax.GradientTransformation(init, update)


class Moments(NamedTuple):
    first: Any


def _labels_by_position(params):
    leaves, tree = jax.tree.flatten(params)
    return tree.unflatten("a" if index < 3 else "b" for index in range(len(leaves)))


CLIP = optax.clip_by_global_norm(1.0)
REFUSED = {
    "clipping last": (optax.chain(optax.adam(0.1), CLIP), "Put that link before it"),
    "clipping last, in a cond": (
        optax.apply_if_finite(optax.chain(optax.adam(0.1), CLIP), 3),
        "ScaleByAdamState combines the updates",
    ),
    "clipping after labels": (optax.chain(_by_label(0.1), CLIP), "combines the updates"),
    "a measure of all updates": (
        optax.chain(optax.adam(0.1), optax.snapshot("norm", optax.tree.norm)),
        "combines the updates",
    ),
    "prodigy": (contrib.prodigy(), "ProdigyState keeps .* for all parameters together"),
    "schedule-free": (contrib.schedule_free_adamw(0.1), "ScheduleFreeState keeps"),
    "one vector": (optax.flatten(optax.adam(0.1)), "keeps '0/mu' for all parameters"),
    "a counter": (_own_transformation(), "OwnState keeps 'count'"),
    "a counter, apart": (_own_transformation(Moments), "OwnState keeps 'count'"),
}


@pytest.mark.parametrize(
    ("api", "name"),
    support.thinned(
        [("nnx", "clipping after labels"), ("linen", "prodigy"), ("linen", "a counter, apart")],
        [(api, name) for name in REFUSED for api in RUNS],
    ),
)
def test_a_refusal_gives_the_reason_and_changes_nothing(api, name):
    tx, reason = REFUSED[name]
    run = RUNS[api](tx)
    run.change("freeze", "stem")  # Before the first step, any optimizer can be frozen.
    run.tree = jax.jit(run.descend)(run.tree, drawn(1))
    before = bits(run.tree)
    with pytest.raises(ValueError, match=reason):
        run.change("unfreeze", "stem")
    assert bits(run.tree) == before


@first_in("nnx")
def test_after_a_step_freezing_keeps_a_counter_and_refuses_a_sum(api):
    counting, summing = RUNS[api](_own_transformation()), RUNS[api](contrib.dog())
    for run in (counting, summing):
        run.tree = jax.jit(run.descend)(run.tree, drawn(1))
    counting.change("freeze", "stem")
    assert jax.tree.leaves(counting.opt_state())[0] == 1
    with pytest.raises(ValueError, match="DoGState keeps"):
        summing.change("freeze", "stem")


@in_both_apis
def test_labels_that_depend_on_what_else_trains_are_refused(api):
    run = RUNS[api](optax.partition(dict.fromkeys("ab", optax.adam(0.1)), _labels_by_position))
    with pytest.raises(ValueError, match="depend on which other parameters train"):
        run.change("freeze", "body")


def test_a_mask_that_is_a_tree_works_in_linen_and_is_refused_in_nnx():
    run = LinenRun(optax.adamw(0.1, mask=_is_matrix(LinenRun(ADAMW).tree.params)))
    run.change("freeze", ["stem", "body"])
    run.change("unfreeze", "body")
    before = run.arrays()
    descend(run, jax.tree.map(np.zeros_like, drawn(0, 1)))
    decayed = {path for path, value in run.arrays().items() if (value != before[path]).any()}
    assert decayed == {"body/fc/kernel", "head/kernel"}

    params = nnx.state(NnxRun(ADAMW).tree[0], nnx.Param)
    run = NnxRun(optax.adamw(0.1, mask=nnx.map_state(lambda _, p: p[...].ndim > 1, params)))
    with pytest.raises(ValueError, match="give them as a function"):
        run.change("freeze", "stem")
    assert jbn.nnx.frozen_paths(run.tree[0]) == []


@needs_flax_12
def test_parameters_may_have_the_names_of_labels_and_hyperparameters():
    class Flat(nnx.Module):
        def __init__(self):
            self.b1, self.b2 = nnx.Param(jnp.zeros(2)), nnx.Param(jnp.zeros(2))

    def labels(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    adam = optax.inject_hyperparams(optax.adam)(rate)
    model = Flat()
    jbn.nnx.freeze(model, "b2")
    optimizer = nnx.Optimizer(
        model, optax.partition({"b1": adam, "b2": adam}, labels), wrt=nnx.Param
    )
    step = nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, nnx.state(m, nnx.Param))))
    step(model, optimizer)
    jbn.nnx.unfreeze(model, optimizer=optimizer)
    step(model, optimizer)
    np.testing.assert_allclose(model.b2[...], -rate(1), rtol=1e-4)


def test_a_chain_with_extra_arguments_is_checked_when_it_has_them():
    def first_step(*links):
        run = LinenRun(optax.chain(optax.adam(0.1), *links, contrib.reduce_on_plateau()))
        run.change("freeze", "stem")
        run.change("unfreeze", "stem")
        state = run.tree
        return jax.jit(state.tx.update)(state.params, state.opt_state, state.params, value=1.0)[0]

    np.testing.assert_allclose(abs(first_step()["stem"]["bn"]["scale"]), 0.1, rtol=1e-4)
    with pytest.raises(ValueError, match="Put that link before it"):
        first_step(CLIP)
