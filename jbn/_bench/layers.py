"""Single layers to measure, as jbn and as Flax compute them."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, lax

from jbn._core.batch_norm import batch_norm
from jbn._core.state import State, init_state

MOMENTUM, EPSILON = 0.9, 1e-5
_ACTIVATIONS = {None: lambda z: z, "relu": jax.nn.relu, "relu6": jax.nn.relu6, "silu": jax.nn.silu}


class Layer(NamedTuple):
    """One training call of batch norm."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    activation: str | None = "relu"
    residual: bool = False
    masked: bool = False
    axis: int = -1

    @property
    def label(self) -> str:
        """The case in a few words."""
        notes = {
            "+residual": self.residual,
            f"+{self.activation}": self.activation,
            "masked": self.masked,
            "channels-first": self.axis != -1,
        }
        return " ".join(["x".join(map(str, self.shape)), *(k for k, on in notes.items() if on)])

    @property
    def nbytes(self) -> int:
        """The bytes in one pass over the tensor."""
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def floor(self, backward: bool) -> int:
        """The fewest passes that can compute it."""
        return 8 + 2 * self.residual if backward else 3 + self.residual


class Data(NamedTuple):
    """The arrays of one call. `dy` is the upstream gradient."""

    x: Array
    scale: Array
    bias: Array
    residual: Array | None
    state: State
    mask: Array | None
    dy: Array


Norm = Callable[[Data], tuple[Array, tuple[Array, Array]]]


def shapes(layer: Layer) -> Data:
    """The shapes and dtypes of `data`."""
    tensor = jax.ShapeDtypeStruct(layer.shape, jnp.dtype(layer.dtype))
    vector = jax.ShapeDtypeStruct((layer.shape[layer.axis],), jnp.float32)
    positions = list(layer.shape)
    positions[layer.axis] = 1
    mask = jax.ShapeDtypeStruct(positions, bool) if layer.masked else None
    state = jax.eval_shape(lambda: init_state(vector.shape))
    residual = tensor if layer.residual else None
    return Data._make([tensor, vector, vector, residual, state, mask, tensor])


def data(layer: Layer) -> Data:
    """Seeded random arrays on the default device."""
    seeds = itertools.count()

    def fill(spec: jax.ShapeDtypeStruct) -> Array:
        values = jax.random.normal(jax.random.key(next(seeds)), spec.shape)
        return values > -1 if spec.dtype == bool else (values + 0.5).astype(spec.dtype)

    state = init_state(layer.shape[layer.axis])
    return jax.tree.map(fill, shapes(layer))._replace(state=state)


def _jbn(layer: Layer) -> Norm:
    def norm(d: Data) -> Any:
        y, state = batch_norm(
            d.x,
            d.scale,
            d.bias,
            d.state,
            training=True,
            axis=layer.axis,
            momentum=MOMENTUM,
            epsilon=EPSILON,
            mask=d.mask,
            residual=d.residual,
            activation=layer.activation,
        )
        return y, (state.mean, state.var)

    return norm


def _flax(layer: Layer, *, fast: bool) -> Norm:
    module = linen.BatchNorm(
        False, layer.axis, MOMENTUM, EPSILON, jnp.dtype(layer.dtype), use_fast_variance=fast
    )

    def norm(d: Data) -> Any:
        variables = {
            "params": {"scale": d.scale, "bias": d.bias},
            "batch_stats": {"mean": d.state.mean, "var": d.state.var},
        }
        z, new = module.apply(variables, d.x, mask=d.mask, mutable="batch_stats")
        y = _ACTIVATIONS[layer.activation](z if d.residual is None else z + d.residual)
        return y, (new["batch_stats"]["mean"], new["batch_stats"]["var"])

    return norm


def candidates(layer: Layer) -> dict[str, Norm]:
    """Functions from `Data` to the output and the new mean and variance."""
    return {
        "jbn": _jbn(layer),
        "flax": _flax(layer, fast=True),
        "flax-accurate": _flax(layer, fast=False),
    }


def with_backward(norm: Norm) -> Callable[[Data], Any]:
    """Also returns the gradients of x, scale, bias and residual."""

    def step(d: Data) -> Any:
        y, pullback, stats = jax.vjp(lambda *a: norm(Data._make(a + d[4:])), *d[:4], has_aux=True)
        # In a network dy comes after y. Without this, XLA merges the two directions' passes.
        y, dy = lax.optimization_barrier((y, d.dy))
        return y, stats, pullback(dy)

    return step
