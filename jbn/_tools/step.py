"""One call of a layer, in either Flax API: its mode, its output, and its update or pooling."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jbn._core.batch_norm import Arguments, Options, run
from jbn._core.collectives import Peers, find_peers, is_bound, pool_peers
from jbn._core.moments import Moments, as_moments, as_summary, merge_moments, moments
from jbn._core.state import State, update_state

Tool: TypeAlias = Literal["recalibrate", "diagnose"]


class Role(NamedTuple):
    """What decides, beside the model's mode, how a layer treats its statistics.

    Attributes:
        survey: The tool that is running the model to see what reaches its norms.
        initializing: The call only makes variables, on an example input.
    """

    track_running_stats: bool = True
    update_stats: bool = True
    frozen: bool = False
    survey: Tool | None = None
    initializing: bool = False

    def is_training(self, use_running_average: Callable[[], bool]) -> bool:
        """Whether the call uses batch statistics. The mode is asked for only where it decides."""
        if self.frozen or not self.track_running_stats:
            return not self.track_running_stats
        return bool(self.survey) or not use_running_average()

    def updates(self, training: bool) -> bool:
        """Whether the call counts towards the running statistics."""
        return training and self.track_running_stats and self.update_stats and not self.initializing


class Pooled(NamedTuple):
    """The moments of the inputs so far, and the state that one update from them would give.

    The layer works out `pending` at each call, since only it knows its momentum.
    """

    moments: Moments
    pending: State


def step(
    arguments: Arguments, options: Options, role: Role, pool: Moments | None
) -> tuple[Array, State | Pooled | None]:
    """Returns the output, and what to store: a new state, more in the open `pool`, or nothing."""
    x, state = jnp.asarray(arguments.x), arguments.state
    # A model built for pmap is initialized, and may be surveyed, on one device.
    if role.initializing or (role.survey and not is_bound(options.axis_name)):
        options = options._replace(axis_name=None, axis_index_groups=None)
    size = options.ghost_size
    if role.initializing and isinstance(size, int) and size > 0 and x.shape[0] % size:
        options = options._replace(ghost_size=None)
    if role.survey:
        # Inference will have neither, and `renorm` would lean on the statistics being replaced.
        options = options._replace(ghost_size=None, renorm=None, momentum=0.0)

    warn = not role.initializing and role.survey != "diagnose"
    y, new, batch = run(arguments, options, warn=warn, report=pool is not None)
    updates = role.updates(options.training)
    if pool is None or state is None:
        return y, new if updates else None
    if not updates and role.survey != "diagnose":
        return y, None
    peers = None
    if batch is None:  # The layer uses its running statistics.
        batch = moments(jax.lax.stop_gradient(x), axis=options.axis, mask=arguments.mask)
        peers = find_peers(options.axis_name, options.axis_index_groups)
    merged = _merge_if_finite(pool, batch, peers)
    if role.survey:  # Even a weight of 0 would let an old NaN through.
        state = jax.tree.map(jnp.zeros_like, state)
    pending = update_state(state, merged, momentum=options.momentum, unbiased=options.unbiased)
    return y, Pooled(merged, pending)


@functools.partial(jax.jit, static_argnums=2)
def _merge_if_finite(pool: Moments, local: Moments, peers: Peers | None) -> Moments:
    merged = merge_moments(pool, as_moments(pool_peers(as_summary(local), peers), pool.mean.shape))
    good = jnp.isfinite(merged.mean) & jnp.isfinite(merged.var)

    def choose(new: Array, old: Array) -> Array:
        # A pool carried through a loop must keep its dtype, whatever that of the input.
        return jnp.where(good, new if jnp.iscomplexobj(new) else new.astype(old.dtype), old)

    return jax.tree.map(choose, merged, pool)


def as_state(mean: ArrayLike, var: ArrayLike, count: ArrayLike | None = None) -> State:
    """Returns a layer's variables as a state, widened to float32 if they are narrower.

    Only a layer with `momentum=None` stores a count; the others get zeros.
    """
    pair = jnp.asarray(mean), jnp.asarray(var)
    mean, var = (a if a.dtype.itemsize >= 4 else a.astype(jnp.float32) for a in pair)
    counted = jnp.zeros_like(mean, jnp.int32) if count is None else jnp.asarray(count, jnp.int32)
    return State(mean, var, counted)


def empty_pool(state: State) -> Pooled:
    """Returns a pool with no data, shaped and sharded like the statistics."""
    real = jnp.finfo(state.mean.dtype).dtype
    nothing = (jnp.zeros_like(state.mean, dtype) for dtype in (state.mean.dtype, real, real))
    # Copies, so that a jitted step can donate the variables: no buffer may be among them twice.
    return Pooled(Moments(*nothing), jax.tree.map(jnp.copy, state))
