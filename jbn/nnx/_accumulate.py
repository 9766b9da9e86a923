"""One update of the running statistics for several micro-batches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jbn
from jbn.nnx._convert import adopt, check_convertible, disown
from jbn.nnx._freeze import is_frozen
from jbn.nnx._graph import Graph
from jbn.nnx._layer import POOL, BatchNorm, is_pooling, pool_of, start_pool, state_of, store
from jbn.nnx._variables import read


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
    norms = updating_norms(Graph.of(model, "accumulate"), "accumulate").values()
    borrowed = [norm for norm in norms if not isinstance(norm, BatchNorm)]
    # Flax 0.11 keeps the names of deleted variables in a set, which an outer scan would notice.
    registers = [{k: v for k, v in vars(n).items() if isinstance(v, frozenset)} for n in norms]
    try:
        for norm in norms:
            adopt(norm)
            start_pool(norm)
            if norm.momentum is not None:
                # A variable, because a call may pass a traced momentum from inside a scan.
                count = pool_of(norm).count
                momentum = jnp.full(count.shape[:-1], norm.momentum, count.dtype)
                norm.pooled_momentum = nnx.BatchStat(momentum)
        yield
        for norm in norms:
            momentum = read(getattr(norm, "pooled_momentum", None))
            store(norm, _update(state_of(norm), pool_of(norm), momentum, norm.unbiased))
    finally:
        for norm, register in zip(norms, registers, strict=True):
            for name in {*POOL, "pooled_momentum"} & vars(norm).keys():
                delattr(norm, name)
            vars(norm).update(register)
        for norm in borrowed:
            if isinstance(norm, BatchNorm) and not is_frozen(norm):
                disown(norm)


def updating_norms(graph: Graph, tool: str) -> dict[str, Any]:
    """Returns the norms whose statistics training changes, if `tool` can handle them all."""
    for path in graph.foreign_statistics():
        if path.endswith(("mean", "var")):
            raise TypeError(
                f"`{tool}` cannot reach {path!r}, a statistic outside any `nnx.BatchNorm`. "
                "Use `jbn.nnx.BatchNorm` for that layer, or `jbn.linen` for a linen model."
            )
    every = graph.layers(nnx.BatchNorm)
    if not every:
        raise ValueError(f"`{tool}` found no `nnx.BatchNorm` in the model.")
    if any(map(is_pooling, every.values())):
        raise ValueError(f"`{tool}` was called inside an `accumulate` block: call it outside.")
    norms = {
        path: norm
        for path, norm in every.items()
        if norm.mean is not None and getattr(norm, "update_stats", True) and not is_frozen(norm)
    }
    check_convertible(norms)
    return norms


@functools.partial(jax.jit, static_argnames="unbiased")
def _update(
    state: jbn.State, pool: jbn.Moments, momentum: Array | None, unbiased: bool
) -> jbn.State:
    if momentum is not None and momentum.ndim:  # Layers stacked for a scan.
        return jax.vmap(functools.partial(_update, unbiased=unbiased))(state, pool, momentum)
    return jbn.update_state(state, pool, momentum=momentum, unbiased=unbiased)
