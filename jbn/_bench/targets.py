"""GPUs to compile for when none is present."""

import functools
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies


class _Card(NamedTuple):
    major: int
    minor: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    gb_per_second: int
    l2_mib: int
    memory_gib: int
    threads_per_core: int
    shared_kib_per_core: int
    shared_kib_per_block: int
    tera_operations: tuple[float, float, float]  # per second, on dense matrices, for `_DTYPES`

    def least_seconds(self, moved: int, operations: int, dtype: str) -> float:
        """A lower bound on a program's time: its bytes or its arithmetic at the card's peak."""
        peak = self.tera_operations[_DTYPES.index(dtype)] * 1e12
        return max(moved / (self.gb_per_second * 1e9), operations / peak)


_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
_DTYPES = ("float32", "bfloat16", "float16")
# float32 runs as TF32, but on a T4, whose matrix units take float16 alone.
CARDS = {
    "h100": _Card(9, 0, 132, 128, 1.98, 3352, 50, 79, 2048, 228, 227, (495, 989, 989)),
    "a100": _Card(8, 0, 108, 64, 1.41, 2039, 40, 79, 2048, 164, 163, (156, 312, 312)),
    "l4": _Card(8, 9, 58, 128, 2.04, 300, 48, 22, 1536, 100, 99, (60, 121, 121)),
    "t4": _Card(7, 5, 40, 64, 1.59, 320, 4, 15, 1024, 64, 64, (8.1, 8.1, 65)),
}


def _description(card: _Card) -> str:
    # A missing field crashes the compiler or silently changes its fusions.
    return f"""gpu_device_info {{
        cuda_compute_capability {{ major: {card.major} minor: {card.minor} }}
        core_count: {card.cores} fpus_per_core: {card.fpus_per_core}
        clock_rate_ghz: {card.clock_ghz} memory_bandwidth: {card.gb_per_second * 10**9}
        l2_cache_size: {card.l2_mib * _MIB} device_memory_size: {card.memory_gib * _GIB}
        threads_per_warp: 32 threads_per_block_limit: 1024
        threads_per_core_limit: {card.threads_per_core}
        shared_memory_per_block: 49152
        shared_memory_per_block_optin: {card.shared_kib_per_block * _KIB}
        shared_memory_per_core: {card.shared_kib_per_core * _KIB}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }}"""


@functools.cache  # Devices from two descriptions cannot be mixed in one program.
def devices(target: str, count: int = 1) -> list[Any]:
    """Stand-ins for `count` such GPUs. Programs compile for them but cannot run."""
    jax.devices()  # loads the plugins
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_description(CARDS[target]), topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise ImportError(
            f"Compiling for the {target} needs JAX's CUDA plugin and ptxas, but no GPU: run "
            f"`pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc` and set "
            f"JAX_PLATFORMS=cpu. JAX said: {str(error).splitlines()[0]}"
        ) from None
    return list(topology.devices)
