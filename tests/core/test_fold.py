import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbn
from jbn._check.problems import problem
from tests.support import assert_close


@pytest.mark.parametrize(
    "absent", [(), ("conv_bias",), ("scale", "bias"), ("conv_bias", "scale", "bias")]
)
@pytest.mark.parametrize("axis", [-1, 0])
def test_folding_keeps_outputs_and_gradients(axis, absent):
    arrays, _ = problem((5, 5))
    x, state = arrays["x"], arrays["state"]
    params = {
        "kernel": arrays["dy"],
        "conv_bias": x[0],
        "scale": arrays["scale"],
        "bias": arrays["bias"],
    }
    params |= dict.fromkeys(absent)

    def linear(kernel, bias):
        h = jnp.matmul(x, kernel if axis == -1 else kernel.T, precision="highest")
        return h if bias is None else h + bias[None]

    def apart(p):
        h = linear(p["kernel"], p["conv_bias"])
        return jbn.batch_norm(h, p["scale"], p["bias"], state, training=False, epsilon=0.1)[0]

    def folded(p):
        return linear(*jbn.fold(**p, state=state, epsilon=0.1, axis=axis))

    def outcome(f):
        return jax.tree.leaves(
            jax.jit(lambda p: (f(p), jax.grad(lambda p: (f(p) ** 2).sum())(p)))(params)
        )

    for got, want in zip(outcome(folded), outcome(apart), strict=True):
        assert_close(got, np.asarray(want))


def test_the_bias_is_never_narrowed():
    kernel, bias = jbn.fold(jnp.ones((2, 3), jnp.bfloat16), None, None, None, jbn.init_state(3))
    assert (kernel.dtype, bias.dtype) == (jnp.bfloat16, jnp.float32)
