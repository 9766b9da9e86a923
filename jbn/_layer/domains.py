"""Statistics with a row for each domain, of which one call sees one."""

import operator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from jbn._core import checks
from jbn._core.collectives import Peers, total_over
from jbn._core.constants import now_if_constant
from jbn._core.own_formula import nan_unless

_Tree = TypeVar("_Tree")


class Domain(NamedTuple):
    """One `row` of `rows`. A traced one that is out of range gives NaN and writes nothing."""

    rows: int
    row: int | Array

    def read(self, tree: _Tree) -> _Tree:
        """This row of each array."""
        with now_if_constant(tree, self.row):
            return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, self.row, 0, False), tree)

    def write(self, tree: _Tree, new: _Tree) -> _Tree:
        """The arrays with this row replaced."""
        is_own = jnp.arange(self.rows, dtype=jnp.int32) == self.row

        def replaced(old: Array, new: Array) -> Array:
            return jnp.where(is_own.reshape(-1, *(1,) * new.ndim), new[None], old.astype(new.dtype))

        return jax.tree.map(replaced, tree, new)

    def agreed(self, peers: Peers | None) -> "Domain":
        """Out of range, unless all who pool their batches with this one name the same row."""
        if peers is None or isinstance(self.row, int):
            return self
        votes = total_over(
            peers, (jnp.arange(self.rows, dtype=jnp.int32) == self.row).astype(jnp.int32)
        )
        is_agreed = votes.max() == total_over(peers, jnp.int32(1))
        if not isinstance(is_agreed, Tracer) and not is_agreed:
            raise ValueError(
                f"The members of `axis_name` pool their batches, so all must pass one `domain`, "
                f"from 0 to {self.rows - 1}."
            )
        # From the votes alone, so that `vmap` and `shard_map` see one row for all.
        return Domain(self.rows, jnp.where(is_agreed, votes.argmax().astype(jnp.int32), -1))

    def epsilon(self, epsilon: checks.Scalar) -> checks.Scalar:
        """The epsilon to normalize with."""
        if isinstance(self.row, int):
            return epsilon
        return nan_unless((self.row >= 0) & (self.row < self.rows), checks.epsilon(epsilon))


def checked_domain(rows: int | None, index: Any) -> Domain | None:
    """The domain of one call, if the layer has domains."""
    if rows is None:
        if index is None:
            return None
        raise ValueError(
            "`domain` was given to a layer that keeps one set of statistics: build or convert it "
            "with `num_domains`."
        )
    if index is None:
        raise ValueError(
            f"The layer has `num_domains={rows}`, and was not told which to use: pass `domain=` "
            "in the call, or set it with `convert(model, domain=...)`."
        )
    is_array = getattr(index, "shape", None) == () and jnp.issubdtype(index.dtype, jnp.integer)
    if not is_array and checks.integer(index) is None:
        raise TypeError(
            f"`domain` is {checks.describe(index)}: expected one integer for the whole batch. "
            "Split a mixed batch by domain, or call the layer once for each with a `mask`."
        )
    if isinstance(index, Tracer):
        # A 64-bit integer could wrap into the range.
        fits = index.astype(jnp.int32).astype(index.dtype) == index
        return Domain(rows, jnp.where(fits, index.astype(jnp.int32), -1))
    number = operator.index(index)
    if not 0 <= number < rows:
        raise ValueError(
            f"`domain` is {number}, with `num_domains={rows}`: expected 0 to {rows - 1}."
        )
    return Domain(rows, number)
