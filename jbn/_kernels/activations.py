"""The activations that can be fused into the norm."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Past this, sigmoid is exactly 0 or 1 in every float type. Clipping there avoids inf * 0.
_SATURATED = 1e3


class Activation(NamedTuple):
    """A function and its derivative. With `is_gate` the derivative is boolean."""

    apply: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    is_gate: bool

    def chain(self, slope: Array, tangent: Array) -> Array:
        """`slope * tangent`."""
        return jnp.where(slope, tangent, 0) if self.is_gate else slope * tangent


def _define(
    function: Callable[[Array], Array], slope: Callable[[Array], Array], *, is_gate: bool
) -> Activation:
    """Gives `function` this derivative, so that every implementation agrees at the kinks."""
    apply = jax.custom_jvp(function)
    activation = Activation(apply, slope, is_gate)
    apply.defjvps(lambda tangent, _, z: activation.chain(slope(z), tangent))
    return activation


def _silu(z: Array) -> Array:
    return jnp.maximum(z, -_SATURATED) * jax.nn.sigmoid(z)


def _silu_slope(z: Array) -> Array:
    sigmoid = jax.nn.sigmoid(z)
    return sigmoid * (1 + jnp.clip(z, -_SATURATED, _SATURATED) * (1 - sigmoid))


ACTIVATIONS: Mapping[str, Activation] = MappingProxyType(
    {
        "relu": _define(lambda z: jnp.maximum(z, 0), lambda z: z > 0, is_gate=True),
        "relu6": _define(lambda z: jnp.clip(z, 0, 6), lambda z: (z > 0) & (z < 6), is_gate=True),
        "silu": _define(_silu, _silu_slope, is_gate=False),
    }
)
