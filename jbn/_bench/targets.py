"""GPUs to compile for when none is present."""

import functools
import importlib.metadata
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbn._compat.jax_versions import on_one_device
from jbn._kernels.machines import A100, H100, L4, T4, Machine


class _Card(NamedTuple):
    machine: Machine
    cores: int
    fpus_per_core: int
    clock_ghz: float
    l2_mib: int
    memory_gib: int
    threads_per_core: int
    shared_kib_per_core: int
    shared_kib_per_block: int

    def least_seconds(self, moved: int, operations: int, dtype: str) -> float:
        """A lower bound on a program's time: its bytes or its arithmetic at the card's peak."""
        return max(moved / self.machine.bandwidth, operations / self.machine.rate(dtype))


_OLDEST_JAX = (0, 9, 2)
_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
CARDS = {
    "h100": _Card(H100, 132, 128, 1.98, 50, 79, 2048, 228, 227),
    "a100": _Card(A100, 108, 64, 1.41, 40, 79, 2048, 164, 163),
    "l4": _Card(L4, 58, 128, 2.04, 48, 22, 1536, 100, 99),
    "t4": _Card(T4, 40, 64, 1.59, 4, 15, 1024, 64, 64),
}


def _description(card: _Card) -> str:
    major, minor = str(card.machine.capability).split(".")
    # A missing field crashes the compiler or silently changes its fusions.
    return f"""gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} }}
        core_count: {card.cores} fpus_per_core: {card.fpus_per_core}
        clock_rate_ghz: {card.clock_ghz} memory_bandwidth: {round(card.machine.bandwidth)}
        l2_cache_size: {card.l2_mib * _MIB} device_memory_size: {card.memory_gib * _GIB}
        threads_per_warp: 32 threads_per_block_limit: 1024
        threads_per_core_limit: {card.threads_per_core}
        shared_memory_per_block: 49152
        shared_memory_per_block_optin: {card.shared_kib_per_block * _KIB}
        shared_memory_per_core: {card.shared_kib_per_core * _KIB}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }}"""


def _plugin(version: str) -> str:
    """Returns the packages of JAX's CUDA plugin and of ptxas. Two plugins would conflict."""
    if any(importlib.metadata.distributions(name="jax-cuda12-plugin")):
        return f"jax-cuda12-plugin=={version} nvidia-cuda-nvcc-cu12"
    return f"jax-cuda13-plugin=={version} nvidia-cuda-nvcc"


@functools.cache  # Devices from two descriptions cannot be mixed in one program.
def devices(target: str, count: int = 1) -> list[Any]:
    """Stand-ins for `count` such GPUs. Programs compile for them but cannot run."""
    if jax.__version_info__ < _OLDEST_JAX:
        # Older plugins look for a card as they load, and give no text of a compiled program.
        oldest = ".".join(map(str, _OLDEST_JAX))
        raise ImportError(
            f"Compiling for the {target} needs jax {oldest} or later, and this is "
            f"{jax.__version__}: run `pip install --upgrade flax jax=={oldest} {_plugin(oldest)}` "
            "and set JAX_PLATFORMS=cpu. It needs no GPU."
        )
    jax.devices()  # loads the plugins
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_description(CARDS[target]), topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise ImportError(
            f"Compiling for the {target} needs JAX's CUDA plugin and ptxas, but no GPU: run "
            f"`pip install {_plugin(jax.__version__)}` and set JAX_PLATFORMS=cpu. "
            f"JAX said: {str(error).splitlines()[0]}"
        ) from None
    return list(topology.devices)


def placed(arrays: Any, target: str) -> Any:
    """The arrays' shapes on that GPU. Arrays on a mesh lie on a like mesh of such GPUs."""

    def mesh_of(array: Any) -> Any:
        sharding = getattr(array, "sharding", None)
        return sharding.mesh if isinstance(sharding, NamedSharding) else None

    like = next(filter(None, map(mesh_of, jax.tree.leaves(arrays))), None)

    def place(array: Any) -> jax.ShapeDtypeStruct:
        if own := mesh_of(array) or like:
            cards = np.reshape(devices(target, own.size), own.axis_sizes)
            spec = array.sharding.spec if mesh_of(array) else PartitionSpec()
            sharding = NamedSharding(Mesh(cards, own.axis_names, own.axis_types), spec)
        else:
            sharding = on_one_device(devices(target)[0])
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(place, arrays)
