"""Finding arrays whose copies on several devices have drifted apart."""

import collections
import enum
import functools
import hashlib
import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jbn._core.devices import PlacementError, devices_of, named_leaves

_WORDS = 4  # of 32 bits, in the digest of one copy
_TRANSPARENT = (
    jax.Array, jax.Ref, np.ndarray, np.generic, np.dtype, numbers.Number, str, bytes, enum.Enum,
    functools.partial,
)  # fmt: skip


def assert_replicated(tree: object) -> None:
    """Raises `PlacementError`, naming every leaf whose copies on several devices differ.

    An array's sharding says which devices hold the same part of it, and JAX takes its word. After
    a `shard_map` with `check_vma=False`, they may hold different values all the same: running
    statistics do if the norm has no `axis_name`. The copies are compared bit for bit.

    It reads every copy, so call it now and then, outside `jit`. With several processes, call it in
    all of them. The stacked state of `pmap` has no copies, so it always passes: merge its rows with
    `sync_state`.

    Args:
        tree: Any pytree of concrete arrays, such as a `State` or a model's variables.

    Raises:
        TypeError: A leaf is traced, or is an object that may hold arrays and is no pytree.

    Examples:
        >>> import jbn
        >>> jbn.assert_replicated(jbn.init_state(4))
    """
    leaves = dict(named_leaves("tree", tree))
    if traced := [path for path, leaf in leaves.items() if isinstance(leaf, Tracer)]:
        raise TypeError(
            f"`assert_replicated` compares values, and `{traced[0]}` is traced: call it on the "
            "step's results, outside `jit` and the other transforms."
        )
    for path, leaf in leaves.items():
        if _may_hide_arrays(leaf):
            raise TypeError(
                f"`assert_replicated` cannot see the arrays in `{path}`, because a "
                f"{type(leaf).__name__} is no pytree. Pass the arrays themselves: "
                "`nnx.state(model)` for an NNX model, or `vars(value)` for a dataclass."
            )
    if paths := diverged(leaves):
        raise PlacementError(
            "These arrays differ between devices that should hold one value:\n"
            + "".join(f"  `{path}`\n" for path in paths)
            + "If they are running statistics, pass `axis_name` to the norm, or merge them with "
            "`jbn.sync_state` inside the `shard_map`."
        )


def _may_hide_arrays(leaf: object) -> bool:
    """Whether the leaf is something other than an array, a plain value, a function or a class."""
    is_function_or_class = callable(leaf) and hasattr(leaf, "__name__")
    return not (is_function_or_class or isinstance(leaf, _TRANSPARENT))


def diverged(leaves: Mapping[str, object]) -> list[str]:
    """The names of the arrays whose copies differ. Every process gets the same answer."""
    arrays = {
        name: leaf[...] if isinstance(leaf, jax.Ref) else leaf for name, leaf in leaves.items()
    }
    arrays = {k: a for k, a in arrays.items() if isinstance(a, jax.Array) and _copies(a)}
    digests = {name: _local_digests(array) for name, array in arrays.items()}
    if shared := {k: digests[k] for k, a in arrays.items() if not a.is_fully_addressable}:
        from jax.experimental import multihost_utils

        gathered = multihost_utils.process_allgather(np.concatenate(list(shared.values()))).max(0)
        ends = np.cumsum([len(rows) for rows in shared.values()])
        digests |= dict(zip(shared, np.split(gathered, ends[:-1]), strict=True))
    return [
        name
        for name, rows in digests.items()
        if any((rows[group] != rows[group[0]]).any() for group in _copies(arrays[name]))
    ]


def _copies(array: jax.Array) -> list[list[int]]:
    """For each part that several devices hold, their positions among the array's devices."""
    parts, groups = array.sharding.devices_indices_map(array.shape), collections.defaultdict(list)
    for position, device in enumerate(devices_of(array.sharding)):
        groups[repr(parts[device])].append(position)
    return [group for group in groups.values() if len(group) > 1]


def _local_digests(array: jax.Array) -> np.ndarray:
    """A row for each of the array's devices. Those of other processes are 0."""
    rows = dict.fromkeys(devices_of(array.sharding), bytes(4 * _WORDS))
    for shard in array.addressable_shards:
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(shard.data) if is_key else shard.data)
        rows[shard.device] = hashlib.blake2b(data.tobytes(), digest_size=4 * _WORDS).digest()
    return np.frombuffer(b"".join(rows.values()), np.uint32).reshape(-1, _WORDS)
