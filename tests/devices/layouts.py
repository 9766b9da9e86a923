"""Ways to spread one problem over devices. Each gives a jitted function and its argument."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jbn
from jbn._check.problems import results

# Mesh shape, and the mesh axis of each axis of a (batch, height, width, channels) tensor.
SPLITS = {
    "batch": (lambda n: (n, 1), ("a", None, None, None)),
    "height": (lambda n: (n, 1), (None, "a", None, None)),
    "width": (lambda n: (n, 1), (None, None, "a", None)),
    "channel": (lambda n: (n, 1), (None, None, None, "a")),
    "batch+height": (lambda n: (max(n // 2, 1), min(n, 2)), ("a", "b", None, None)),
    "batch+channel": (lambda n: (max(n // 2, 1), min(n, 2)), ("a", None, None, "b")),
}
MODES = ["auto", "explicit", "shard_map", "unchecked shard_map"]
# These tests are about partitioning, which comes before machine code is optimized.
_QUICKLY = {"xla_backend_optimization_level": 0}


def mesh_of(shape, mode="auto"):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return Mesh(devices, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))


def specs_of(arrays, spec):
    def one(array):
        if array.ndim == 1:
            return P(spec[-1])
        return P(
            *(name if size > 1 else None for name, size in zip(spec, array.shape, strict=True))
        )

    return jax.tree.map(one, arrays)


def spread(arrays, options, mode, mesh_shape, spec):
    """Returns the arrays on their devices, and `norm(given) -> (y, state)` for them."""
    mesh, specs = mesh_of(mesh_shape, mode), specs_of(arrays, spec)
    placed = jax.tree.map(lambda a, s: jax.device_put(a, NamedSharding(mesh, s)), arrays, specs)
    if "shard_map" not in mode:
        return placed, lambda given: jbn.batch_norm(**given, **options)
    names = tuple(name for name in spec[:-1] if name)
    return placed, jax.shard_map(
        lambda given: jbn.batch_norm(**given, **options, axis_name=names),
        mesh=mesh,
        in_specs=({name: s for name, s in specs.items() if name != "dy"},),
        out_specs=(specs["x"], specs["state"]),
        check_vma=mode == "shard_map",
    )


def compile_both_ways(placed, options, norm, **how):
    return jax.jit(lambda a: results(a, options, norm=norm, **how)).lower(placed).compile(_QUICKLY)


def compile_forward(placed, norm):
    return jax.jit(norm).lower({k: v for k, v in placed.items() if k != "dy"}).compile(_QUICKLY)
