"""Estimating running statistics afresh."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jbn
from jbn._extras import require
from jbn.nnx._accumulate import updating_norms
from jbn.nnx._graph import Graph
from jbn.nnx._layer import pool_of, state_of, store
from jbn.nnx._survey import survey_copy

_CARRIED = (nnx.BatchStat, nnx.RngState)


def recalibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    call: Callable[[Any, Any], Any] | None = None,
    progress: bool = False,
) -> None:
    """Replaces the running statistics, in place, by those of the data in `batches`.

    The batches run through a copy of the model, with batch statistics and no dropout, and each
    norm's inputs are pooled by count. Nothing else changes: not the mode, the random state or the
    layers' classes, and not the norms that are frozen, have `update_stats=False` or are never
    called. A batch that is not finite is left out. After an error the model is as it was.

    Small batches bias the result, as they do in training: use the training batch size or more.

    Args:
        model: Any NNX module, with Flax's or jbn's norms.
        batches: Any iterable. It is read once, one batch at a time.
        call: Runs one batch, as `call(model, batch)`; it must call the model it is handed. It is
            used as given, so wrap it in `nnx.jit` for speed. The default is `model(batch)`, jitted.
        progress: Show a progress bar. Needs tqdm.

    Raises:
        ValueError: There are no batches, no norm to update, or no norm got usable data.
    """
    graph = Graph.of(model, "recalibrate")
    norms = updating_norms(graph, "recalibrate")
    if not norms:
        raise ValueError(
            "`recalibrate` has nothing to do: every norm is frozen, or does not update or keep "
            "statistics. Call `jbn.nnx.unfreeze(model, params=False)` first."
        )
    if isinstance(batches, Mapping) or (call is None and _looks_like_one_batch(batches, graph)):
        raise TypeError(
            "`batches` looks like one batch, and an iterable of batches is expected. Pass "
            "`[batch]`; or, if it is a stack of batches, `iter(batches)`."
        )
    if progress:
        tqdm = require("tqdm.auto", "A progress bar").tqdm
        batches = tqdm(batches, desc="recalibrate", unit="batch")

    graphdef, carried, fixed = nnx.split(survey_copy(model, norms), _CARRIED, ...)
    step = functools.partial(_step, graphdef, call or _call_model)
    # A jitted function cannot return mutable array references.
    if call is None and not any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(carried)):
        step = jax.jit(step)
    seen = 0
    for batch in batches:
        # Waiting for the last step keeps a fast generator from queueing batches on the device.
        carried = step(jax.block_until_ready(carried), fixed, batch)
        seen += 1
    if not seen:
        raise ValueError("`batches` is empty, so there is nothing to estimate statistics from.")

    twins = Graph.of(nnx.merge(graphdef, carried, fixed), "recalibrate").modules
    pools = {path: pool_of(twins[path]) for path in norms}
    if not any((pool.count >= 2).any() for pool in pools.values()):
        raise ValueError(
            "No norm got two finite values per channel from `batches`. Check the data, and that "
            "`call` runs the model that it is handed."
        )
    states = [_replace(state_of(twins[p]), pools[p], seen, twins[p].unbiased) for p in norms]
    for norm, state in zip(norms.values(), jax.block_until_ready(states), strict=True):
        store(norm, state)


def _looks_like_one_batch(batches: Any, graph: Graph) -> bool:
    """Linear and Conv accept single examples, so iterating over one batch would raise no error."""
    if not isinstance(batches, jax.Array | np.ndarray) or batches.dtype.kind in "iub":
        return False
    ranks = {len(conv.kernel_size) + 2 for conv in graph.layers(nnx.Conv).values()}
    return batches.ndim in {2, *ranks}


def _call_model(model: Any, batch: Any) -> Any:
    return model(batch)


def _step(graphdef: Any, call: Callable, carried: Any, fixed: Any, batch: Any) -> Any:
    # A new model for each batch, so that what it sows does not pile up.
    twin = nnx.merge(graphdef, *jax.tree.map(lambda leaf: leaf, (carried, fixed)))
    call(twin, batch)
    return nnx.state(twin, _CARRIED)


@functools.partial(jax.jit, static_argnames="unbiased")
def _replace(old: jbn.State, pool: jbn.Moments, batches: int, unbiased: bool) -> jbn.State:
    # From blank statistics, because even a weight of 0 would let an old NaN through.
    new = jbn.update_state(jax.tree.map(jnp.zeros_like, old), pool, momentum=0.0, unbiased=unbiased)
    counted = new._replace(count=new.count * batches)
    return jax.tree.map(lambda a, b: jnp.where(new.count > 0, a, b), counted, old)
