"""One update of the running statistics for several micro-batches."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from jbn._compat.nnx_versions import temporary_variables
from jbn._tools.step import empty_pool
from jbn.nnx._adapter import NnxAdapter
from jbn.nnx._convert import adopt, disown
from jbn.nnx._layer import POOL, BatchNorm, is_frozen, pool_of, state_of, store


@contextlib.contextmanager
def accumulate(model: nnx.Module) -> Iterator[None]:
    """Pools the calls inside a `with` block into one update of the running statistics.

    This is the norms' half of gradient accumulation. Each micro-batch is still normalized with
    its own statistics. On leaving the block, each norm makes one update from all the values it
    saw, as if they had been one batch. A micro-batch that is not finite is left out, and after an
    exception nothing is updated.

    The block may stand inside `nnx.jit` or around jitted calls, and may hold an `nnx.scan` that
    carries the model's `nnx.BatchStat`s. Only inside it do the norms have extra variables.

    Args:
        model: The very object that the block calls: a view has norms of its own. Flax's layers
            act as jbn's inside the block. Frozen norms are left alone.

    Example:
        >>> import jax.numpy as jnp, jbn
        >>> from flax import nnx
        >>> model = jbn.nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> with jbn.nnx.accumulate(model):
        ...     for micro_batch in jnp.array([[[1.0], [2.0]], [[3.0], [6.0]]]):
        ...         y = model(micro_batch)
        >>> model.mean[...].tolist(), model.var[...].tolist()
        ([1.5], [2.25])
    """
    norms = NnxAdapter(model, "accumulate").updating_norms().values()
    with contextlib.ExitStack() as stack:
        for norm in norms:
            if not isinstance(norm, BatchNorm):
                stack.callback(lambda norm=norm: is_frozen(norm) or disown(norm))
            stack.enter_context(temporary_variables(norm, POOL))
            adopt(norm)
            if state := state_of(norm):
                store(norm, empty_pool(state))
        yield
        for norm in norms:
            if pool := pool_of(norm):
                choose = functools.partial(jnp.where, pool.moments.count > 0)
                store(norm, jax.tree.map(choose, pool.pending, state_of(norm)))
