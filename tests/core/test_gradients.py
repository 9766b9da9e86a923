"""Any subset differentiates rightly, and the rest costs nothing."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn._check.problems import DIFFERENTIABLE, problem, results
from tests import support
from tests.support import EVERY

SUBSETS = [s for n in range(1, 5) for s in itertools.combinations(DIFFERENTIABLE, n)]


@pytest.mark.parametrize(
    ("training", "implementation"),
    support.thinned(
        [(True, None), (False, None), (True, "gpu")], list(itertools.product([True, False], EVERY))
    ),
)
def test_every_subset(training, implementation):
    arrays, options = problem(
        (5, 8), training=training, residual=True, activation="relu", implementation=implementation
    )
    # All the subsets share one jitted function, whose first rule JAX would like to reuse.
    norm = jax.jit(lambda given: jbn.batch_norm(**given, **options))
    every = jax.jit(lambda a: [results(a, options, wrt, norm) for wrt in SUBSETS])(arrays)
    for wrt, got in zip(SUBSETS, every, strict=True):
        assert {f"d{name}" for name in wrt} <= set(got)
        support.assert_matches_reference(got, arrays, options)


def test_settings_and_state_get_no_gradient():
    arrays, _ = problem((6, 3))

    def loss(x, mean, var, epsilon, momentum, renorm, training):
        state = arrays["state"]._replace(mean=mean, var=var)
        y, new = jbn.batch_norm(
            x,
            None,
            None,
            state,
            training=training,
            epsilon=epsilon,
            momentum=momentum,
            renorm=renorm,
        )
        return (y * arrays["dy"]).sum() + float(training) * (new.mean + new.var).sum()

    args = (arrays["x"], *arrays["state"][:2], 0.1, 0.5, (1.01, 0.01))
    for training in (1, 0):
        grads = jax.grad(lambda *a: loss(*a, bool(training)), range(6))(*args)  # noqa: B023
        assert np.any(grads[0]) and not any(np.any(g) for g in jax.tree.leaves(grads[1:]))


def _compiled(wrt, **options):
    arrays, options = problem((64, 64, 16), residual=True, **options)
    keep = [f"d{name}" for name in wrt]
    return jax.jit(lambda a: [results(a, options, wrt)[k] for k in keep]).lower(arrays).compile()


def _arguments_read(compiled):
    return compiled.memory_analysis().argument_size_in_bytes // (64 * 64 * 16 * 4)


def _work(compiled):
    """Arithmetic for each element of the input."""
    return compiled.cost_analysis()["flops"] / (64 * 64 * 16)


@pytest.mark.parametrize("implementation", EVERY)
def test_unused_gradients_cost_nothing(implementation):
    fixed = dict(training=False, implementation=implementation)
    frozen = _compiled(["x"], **fixed)
    assert _work(frozen) < 1.5 and _arguments_read(frozen) == 1
    both = _compiled(["scale", "bias"], **fixed)
    assert _arguments_read(both) == 2
    assert both.memory_analysis().output_size_in_bytes < 1000
    bias = _compiled(["bias"], implementation=implementation)
    assert _arguments_read(bias) == 1, "the bias's gradient needs neither x nor its statistics"
    assert 0.5 < _work(bias) < 1.5 and _work(both) > 2 * _work(bias)


@pytest.mark.parametrize("implementation", ["gpu", "portable", None])
def test_nothing_wider_than_the_input_is_saved(implementation):
    x = jnp.ones((32, 32, 8), jnp.bfloat16)

    def norm(x):
        return jbn.batch_norm(
            x, None, None, None, training=True, activation="silu", implementation=implementation
        )[0]

    saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(norm, x)[1], x))
    assert {leaf.dtype for leaf in saved if leaf.size >= x.size} == {x.dtype}


@pytest.mark.parametrize("card", [None, "h100"])
def test_the_default_follows_the_card_compiled_for(card):
    def program(implementation):
        arrays, options = problem((4, 16, 16, 8), implementation=implementation)
        with support.compiling_for(card):
            return jax.jit(lambda a: results(a, options)).lower(arrays).as_text()

    assert program(None) == program("gpu" if card else "portable")
    assert program("gpu") != program("portable")
