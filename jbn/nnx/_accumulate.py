"""One update of the running statistics for several micro-batches."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax import Array
from jax.core import Tracer

from jbn._compat.jax_versions import current_trace
from jbn._compat.nnx_versions import delete_variables, read_raw, write_raw
from jbn._core.state import State
from jbn._layer.pools import Pool
from jbn._layer.step import empty_pool
from jbn._selection import foreign, paths
from jbn._selection.nnx_graph import all_or_nothing, reconnected
from jbn.nnx._adapter import NnxAdapter
from jbn.nnx._convert import adopt, disown
from jbn.nnx._layer import BatchNorm
from jbn.nnx._statistics import POOL, accumulating, pool_of, state_of, store

_EARLIER_POOLS = weakref.WeakKeyDictionary[nnx.BatchNorm, nnx.Variable]()
"""Each block reuses a norm's variable, which a step cached in an earlier block still holds."""

_blocks = contextvars.ContextVar[tuple[tuple[object, list], ...]]("jbn_blocks", default=())
"""For each open block: its trace, and weak references to the pools that were made under it."""


@struct.dataclass
class _BlockPool(Pool):
    """A pool that tells its block of each copy, since a copy of the model may take its updates."""

    depth: int = struct.field(pytree_node=False)
    path: str = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        for trace, made in _blocks.get()[self.depth : self.depth + 1]:
            if trace == current_trace():
                made.append((self.path, weakref.ref(self)))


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
        model: The model that you run inside the block. Flax's layers act as jbn's there. Frozen
            norms are left alone.

    Raises:
        RuntimeError: On leaving the block, if an update would be lost. Either a view or a cached
            step made earlier has updated the statistics, or the calls were pooled in a copy of the
            model, as after `model = jax.jit(step)(model, x)`. The statistics are as they were.

    Examples:
        >>> import jax.numpy as jnp, jbn
        >>> from flax import nnx
        >>> model = jbn.nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> with jbn.nnx.accumulate(model):
        ...     for micro_batch in jnp.array([[[1.0], [2.0]], [[3.0], [6.0]]]):
        ...         y = model(micro_batch)
        >>> model.mean[...].tolist(), model.var[...].tolist()
        ([1.5], [2.25])
    """
    adapter = NnxAdapter(model, "accumulate")
    norms = adapter.updating_norms()
    if others := foreign.of_data(adapter.foreign):
        foreign.warn(
            f"`accumulate` cannot pool {paths.listed(others)}, which belong to no `nnx.BatchNorm`. "
            "They are updated at each call."
        )
    depth, made = len(_blocks.get()), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(accumulating(True))
        stack.callback(_blocks.reset, _blocks.set((*_blocks.get(), (current_trace(), made))))
        # Copies, since a step in the block may donate the variables.
        before = {path: jax.tree.map(jnp.copy, state_of(norm)) for path, norm in norms.items()}
        if has_flaxs := not all(isinstance(norm, BatchNorm) for norm in norms.values()):
            stack.callback(reconnected, model, model)
        for path, norm in norms.items():
            if not isinstance(norm, BatchNorm):
                stack.callback(disown, norm)
            stack.callback(delete_variables, norm, POOL)
            adopt(norm)
            _open(norm, _BlockPool(None, *empty_pool(before[path])[:2], depth, path))
        if has_flaxs:
            reconnected(model, model)
        opened = {path: _arrays(norm) for path, norm in norms.items()}
        yield
        bypassed = [p for p, norm in norms.items() if _was_bypassed(norm, before[p], opened[p])]
        for path in bypassed:
            store(norms[path], before[path])
        if bypassed:
            raise RuntimeError(
                f"The statistics of {paths.listed(bypassed)} were written inside `accumulate` "
                "without being pooled, and have been put back. A view or an `nnx.cached_partial` "
                "step made before the block has copies of the layers: call the model itself, in a "
                "plain `nnx.jit`."
            )
        if lost := _pooled_elsewhere(norms, made):
            raise RuntimeError(
                f"Calls of {paths.listed(lost)} were pooled in a copy of the model, which "
                "`accumulate` cannot update. Use `nnx.jit`, or write the step's result back with "
                "`nnx.update(model, nnx.state(result))` in place of assigning it to `model`."
            )
        with all_or_nothing(adapter.graph.nodes):
            for norm in norms.values():
                pool = pool_of(norm)
                store(norm, _chosen(pool.moments.count, pool.pending, state_of(norm)))


def _open(norm: nnx.BatchNorm, pool: Pool) -> None:
    if isinstance(read_raw(norm.mean), jax.Ref):
        # A step on refs returns nothing, so the pool must be written in place too.
        like = norm.mean.get_metadata()
        refs = jax.tree.map(lambda a: nnx.BatchStat.from_metadata(jax.new_ref(a), like), pool)
        return setattr(norm, POOL, nnx.data(refs))
    variable = _EARLIER_POOLS.setdefault(norm, nnx.BatchStat(None))
    write_raw(variable, pool)
    setattr(norm, POOL, variable)


@jax.jit
def _chosen(count: Array, pending: State, state: State) -> State:
    return jax.tree.map(functools.partial(jnp.where, count > 0), pending, state)


def _arrays(norm: nnx.BatchNorm) -> tuple[Any, Array]:
    return read_raw(norm.var), pool_of(norm).moments.count


def _pooled_elsewhere(norms: dict[str, nnx.BatchNorm], made: list[tuple[str, Any]]) -> set[str]:
    """The norms of which a copy is still alive that has pooled more than the norm itself."""
    alive = [(path, pool.moments.count) for path, ref in made if (pool := ref()) is not None]
    last, lost = dict(alive), set()
    for path, count in alive:
        own = _arrays(norms[path])[1] if path in norms else None
        if not isinstance(count, jax.Array) or not isinstance(own, jax.Array) or count is own:
            continue
        if isinstance(count, Tracer) or isinstance(own, Tracer):
            is_ahead = count is last[path]  # Traced counts cannot be compared.
        else:
            is_ahead = not count.is_deleted() and count.shape == own.shape and (count > own).any()
        lost |= {path} if is_ahead else set()
    return lost


def _was_bypassed(norm: nnx.BatchNorm, before: State, opened: tuple[Array, Array]) -> bool:
    """Whether something that shares the layer's statistics, but not its pool, has updated them."""
    (var, pool), now = _arrays(norm), state_of(norm)
    if now is None or (var is opened[0] and not isinstance(var, jax.Ref)):
        return False
    if isinstance(now.var, Tracer) or isinstance(before.var, Tracer):
        # A transform that is given the model renews both.
        return pool is opened[1] and not isinstance(var, jax.Ref)
    return not _is_same(now, before)


@jax.jit
def _is_same(a: State, b: State) -> Array:
    return jnp.array_equal(a.mean, b.mean, True) & jnp.array_equal(a.var, b.var, True)
