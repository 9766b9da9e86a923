"""The two primitives that wait for lowering behave as plain functions under every transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbn._core.device_count import with_known_devices
from jbn._kernels.layout import Layout
from jbn._kernels.sums import sum_each

A, B = np.random.default_rng(0).normal(size=(2, 8, 3, 4)).astype(np.float32)


def plain(a, b):
    return [(a**2).sum(0, keepdims=True), (a * b**3).sum(0, keepdims=True)]


def in_one_kernel(a, b):
    return sum_each([a**2, a * b**3], [0])


def by_devices(a, b):
    layout = Layout(axes=(0,), shards=(8,) + (1,) * (a.ndim - 1), guessed=True, is_row_major=True)
    return with_known_devices(lambda _, a, b: plain(a, b), layout, a, b)


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "jvp": lambda f: lambda a, b: jax.jvp(lambda b: f(a, b), (b,), (a,)),
    "grad of one": lambda f: jax.grad(lambda a, b: (f(a, b)[1] ** 2).sum(), (0, 1)),
    "vmap": lambda f: jax.vmap(f, 2),
    "vmap of one": lambda f: lambda a, b: jax.vmap(f, (None, 2))(a[..., 0], b),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("function", [in_one_kernel, by_devices])
def test_a_transform_gives_the_plain_result(function, transform):
    got, want = (
        TRANSFORMS[transform](f)(jnp.asarray(A), jnp.asarray(B)) for f in (function, plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), got, want)


def test_an_unused_sum_does_not_keep_its_tensor():
    lowered = jax.jit(lambda a, b: in_one_kernel(a, b)[0]).lower(A, B)
    assert "%arg1" not in lowered.as_text()
