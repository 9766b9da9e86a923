"""Pooling each norm's inputs over several batches, for one update of its statistics.

The pool takes the place of the norm's `mean` variable. There it follows the statistics through
`nn.scan`, `nn.vmap` and `nn.remat`, which would drop a collection of its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

import jbn
from jbn._core import layer
from jbn.linen._rules import STATS, Path

Stats: TypeAlias = dict[str, Any]
_Tree = TypeVar("_Tree", bound=Mapping[str, Any])


@struct.dataclass
class Pool:
    """A running mean, the moments pooled since, and the state that those would lead to.

    The layer works out `pending` each time, since only it knows its momentum.
    """

    running: Any
    moments: "jbn.Moments"
    pending: "jbn.State"

    def add(
        self, state: "jbn.State", x: Array, *, axis: Any, mask: Any, options: Mapping[str, Any]
    ) -> "Pool":
        """Returns the pool with one more batch in it."""
        peers = {name: options[name] for name in ("axis_name", "axis_index_groups")}
        moments = layer.add_to_pool(self.moments, x, axis=axis, mask=mask, **peers)
        pending = jbn.update_state(
            state, moments, momentum=options["momentum"], unbiased=options["unbiased"]
        )
        return Pool(self.running, moments, pending)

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
    if pools(variables):
        raise ValueError("These statistics are accumulating already: call `commit` first.")
    opened = map_norms(lambda _, stats: open_pool(stats), variables)
    if not pools(opened):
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
    if not pools(variables):
        raise ValueError("There is nothing to commit: call `accumulate` before the micro-batches.")
    return map_norms(lambda _, stats: close_pool(stats), variables)


def pools(tree: Any) -> list[Pool]:
    """Returns the open pools in a tree."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Pool))
    return [leaf for leaf in leaves if isinstance(leaf, Pool)]


def map_norms(function: Callable[[Path, Stats], Stats], tree: Any, path: Path = ()) -> Any:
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


def open_pool(stats: Stats) -> Stats:
    """Returns one norm's statistics with an empty pool."""
    plain = nn.meta.unbox(stats)
    # Copies, so that a jitted step can donate the tree: no buffer may be in it twice.
    state = jax.tree.map(jnp.copy, layer.as_state(plain["mean"], plain["var"], plain.get("count")))
    return stats | {"mean": Pool(stats["mean"], layer.empty_pool(state.mean), state)}


def close_pool(stats: Stats) -> Stats:
    """Returns one norm's statistics, updated from their pool if they have one."""
    pool = stats["mean"]
    if not isinstance(pool, Pool):
        return stats
    closed = stats | {"mean": pool.running}
    for name, new in pool.pending._asdict().items():
        if name in closed:
            closed[name] = nn.meta.replace_boxed(closed[name], new)
    return closed
