"""Pooling statistics over a named axis of `vmap`, `pmap` or `shard_map`."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._core.summary import Summary, pool

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None
Groups: TypeAlias = Sequence[Sequence[int]] | None


class Peers(NamedTuple):
    """The members of a named axis that share their statistics.

    Attributes:
        names: The axis, or several.
        size: The number of members along them.
        group_of: Each member's group, or None when all share.
    """

    names: tuple[Hashable, ...]
    size: int
    group_of: tuple[int, ...] | None

    @property
    def smallest_group(self) -> int:
        """The fewest members that any statistic is pooled over."""
        return self.size if self.group_of is None else min(map(self.group_of.count, self.group_of))


def is_bound(axis_name: AxisName) -> bool:
    """Whether a `vmap`, `pmap` or `shard_map` around the caller has this axis."""
    try:
        return find_peers(axis_name) is not None
    except ValueError:
        return False


def find_peers(axis_name: AxisName, groups: Groups = None) -> Peers | None:
    """Checks `axis_name` and `axis_index_groups` against the axes that are bound."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if axis_name is None or not names:
        if groups is not None:
            raise ValueError(
                f"`axis_index_groups` is {groups!r} but `axis_name` is None: "
                "pass the name of the axis that the groups divide."
            )
        return None
    try:
        size = int(lax.axis_size(names))
    except NameError:
        raise ValueError(
            f"`axis_name` is {axis_name!r}, which no enclosing vmap, pmap or shard_map binds. "
            "Under plain jit, statistics already cover every shard: pass `axis_name=None`."
        ) from None
    return Peers(names, size, None if groups is None else _group_of(groups, size))


def _group_of(groups: Sequence[Sequence[int]], size: int) -> tuple[int, ...]:
    try:
        pairs = sorted((member, i) for i, group in enumerate(groups) for member in group)
    except TypeError:
        pairs = []
    if [member for member, _ in pairs] != list(range(size)):
        raise ValueError(
            f"`axis_index_groups` is {groups!r}: expected lists that together hold each of "
            f"0 to {size - 1} once, such as {[list(range(size))]}."
        )
    return tuple(group for _, group in pairs)


def _rows(flags: Array, like: Array) -> Array:
    return flags.reshape(-1, *(1,) * (like.ndim - 1))


def exchange(summary: Summary, peers: Peers) -> Summary:
    """Every peer's summary, stacked on a new axis 0, in one collective.

    A `psum` of a table with one row filled does what `all_gather` would. Its result is typed as
    equal on all devices, and it serves groups, which `vmap` and checked `shard_map` lack.
    """
    dtype = summary.anchor.dtype
    own = jnp.stack([leaf.astype(dtype) for leaf in summary])[None]
    index = lax.axis_index(peers.names)
    is_own = jnp.arange(peers.size, dtype=index.dtype) == index
    table = lax.psum(jnp.where(_rows(is_own, own), own, 0), peers.names)
    if peers.group_of is not None:
        group_of = jnp.asarray(np.array(peers.group_of, np.int32))
        own_group = jnp.where(is_own, group_of, 0).sum(dtype=group_of.dtype)
        table = jnp.where(_rows(group_of == own_group, table), table, 0)
    count, anchor, offset, var = (table[:, field] for field in range(len(summary)))
    return Summary(lax.stop_gradient(count.real), lax.stop_gradient(anchor), offset, var.real)


def pool_peers(summary: Summary, peers: Peers | None) -> Summary:
    """The statistics of all the peers' data."""
    return summary if peers is None else pool(exchange(summary, peers))
