"""The stem's max pooling, with a gradient that keeps one byte per output."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax


def _taps(x: Array, fill: float) -> list[Array]:
    """The nine values of every 3x3 window at stride 2, as nine maps."""
    batch, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
    return [
        lax.slice(padded, (0, i, j, 0), (batch, height + i, width + j, channels), (1, 2, 2, 1))
        for i, j in itertools.product(range(3), repeat=2)
    ]


def plain_max_pool(x: Array) -> Array:
    """3x3 max pooling of NHWC maps, with stride 2 and padding 1."""
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


# XLA's own gradient keeps the input, the network's largest map, and scatters into a second one.
max_pool = jax.custom_jvp(plain_max_pool)


@max_pool.defjvp
def _max_pool_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    best, *others = _taps(primals[0], -jnp.inf)
    winner = jnp.zeros_like(best, jnp.uint8)
    for index, tap in enumerate(others, 1):
        winner, best = jnp.where(tap > best, index, winner), jnp.maximum(tap, best)
    # Or XLA keeps the input after all, to find the winners again.
    best, winner = lax.optimization_barrier((best, winner))
    return best, lax.select_n(winner, *_taps(tangents[0], 0))
