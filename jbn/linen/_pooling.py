"""Pooling each norm's inputs over several batches, for one update of its statistics.

The pool takes the place of the norm's `mean` variable. There it follows the statistics through
`nn.scan`, `nn.vmap` and `nn.remat`, which would drop a collection of its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import flax.linen as nn
from flax import struct
from flax.core import FrozenDict

from jbn._core.moments import Moments
from jbn._core.state import State
from jbn._tools.step import as_state, empty_pool
from jbn.linen._scopes.rules import STATS
from jbn.linen._scopes.sightings import Path

Stats: TypeAlias = dict[str, Any]
_Tree = TypeVar("_Tree", bound=Mapping[str, Any])


@struct.dataclass
class Pool:
    """A running mean, and the fields of a `Pooled`."""

    running: Any
    moments: Moments
    pending: State

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "These statistics come from `jbn.linen.accumulate`, and only jbn's layers can read "
            "them. Call `model = jbn.linen.convert(model)` if the model has Flax's BatchNorm, or "
            "`jbn.linen.commit` to get plain arrays back."
        )

    # What Flax's own layer would do with the mean.
    __mul__ = __rmul__ = __jax_array__ = _refuse


def accumulate(variables: _Tree) -> _Tree:
    """Opens a pool for each norm, so that micro-batches add up to one update of its statistics.

    Pass the result to `apply` for each micro-batch, with `mutable=["batch_stats"]`, carry the new
    `batch_stats` on as usual, and finish with `commit`. Each micro-batch is normalized with its own
    statistics. The result is a pytree of fixed structure, so it can be the carry of `lax.scan`.

    Args:
        variables: A model's variables, or only its `batch_stats`. The model's norms must be jbn's:
            see `convert`.

    Raises:
        ValueError: There are no running statistics, or their pools are open already.

    Example:
        >>> import jax, jax.numpy as jnp, jbn
        >>> norm = jbn.linen.BatchNorm(use_running_average=False, momentum=0.5)
        >>> micro_batches = jnp.array([[[1.0], [2.0]], [[3.0], [6.0]]])
        >>> variables = jbn.linen.accumulate(norm.init(jax.random.key(0), micro_batches[0]))
        >>> for x in micro_batches:
        ...     variables |= norm.apply(variables, x, mutable=["batch_stats"])[1]
        >>> jbn.linen.commit(variables)["batch_stats"]["mean"].tolist()
        [1.5]
    """
    if _has_pool(variables):
        raise ValueError("These statistics are accumulating already: call `commit` first.")
    opened = map_norms(_open, variables)
    if not _has_pool(opened):
        raise ValueError(
            "`variables` holds no running statistics (`mean` and `var`): pass the variables of a "
            "model with batch norms, or their `batch_stats`."
        )
    return opened


def commit(variables: _Tree) -> _Tree:
    """Updates each norm's statistics once, from all it has pooled since `accumulate`.

    A norm that is frozen, or saw no batch, keeps its statistics. A micro-batch whose moments are
    not finite is left out, channel by channel.

    Args:
        variables: What `accumulate` returned, carried through the micro-batches.

    Returns:
        A tree with the structure that `accumulate` was given. Statistics narrower than float32
        are widened.

    Raises:
        ValueError: No pool is open.
    """
    if not _has_pool(variables):
        raise ValueError("There is nothing to commit: call `accumulate` before the micro-batches.")
    return map_norms(_close, variables)


def _has_pool(tree: object) -> bool:
    return any(isinstance(stats["mean"], Pool) for stats in statistics_by_path(tree).values())


def map_norms(function: Callable[[Path, Stats], Stats], tree: object, path: Path = ()) -> Any:
    """Returns variables or `batch_stats` with `function` applied to each norm's statistics."""
    if not isinstance(tree, Mapping):
        return tree
    if STATS in tree and not path:
        new = {**tree, STATS: map_norms(function, tree[STATS])}
    else:
        new = {name: map_norms(function, value, (*path, name)) for name, value in tree.items()}
        if all(name in new and not isinstance(new[name], Mapping) for name in ("mean", "var")):
            new = function(path, new)
    return FrozenDict(new) if isinstance(tree, FrozenDict) else new


def statistics_by_path(tree: object) -> dict[Path, Stats]:
    """Returns each norm's statistics, from variables or `batch_stats`."""
    found: dict[Path, Stats] = {}
    map_norms(found.setdefault, tree)
    return found


def with_state(stats: Stats, state: State) -> Stats:
    """Returns one norm's statistics with these values, in the same boxes."""
    new = {name: value for name, value in state._asdict().items() if name in stats}
    return stats | {name: nn.meta.replace_boxed(stats[name], new[name]) for name in new}


def _open(_: Path, stats: Stats) -> Stats:
    plain = nn.meta.unbox(stats)
    state = as_state(plain["mean"], plain["var"], plain.get("count"))
    return stats | {"mean": Pool(stats["mean"], *empty_pool(state))}


def _close(_: Path, stats: Stats) -> Stats:
    pool = stats["mean"]
    return (
        with_state(stats | {"mean": pool.running}, pool.pending)
        if isinstance(pool, Pool)
        else stats
    )
