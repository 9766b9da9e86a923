"""Compiling a case's candidates, for the device at hand or for an absent GPU."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jbn._bench import layers, networks, targets, traffic
from jbn._bench.cases import Case
from jbn._bench.layers import Layer
from jbn._bench.results import Row

FORWARD, BOTH_WAYS = "forward", "forward+backward"


def functions(case: Case, direction: str) -> dict[str, Callable[[Any], Any]]:
    """The JAX candidates, by name."""
    if not isinstance(case, Layer):
        return networks.candidates(case)
    wrap = layers.with_backward if direction == BOTH_WAYS else lambda norm: norm
    return {name: wrap(norm) for name, norm in layers.candidates(case).items()}


def compile_timed(function: Callable[[Any], Any], argument: Any) -> tuple[Any, dict[str, Any]]:
    """The compiled program, and its figures for a `Row`."""
    jax.clear_caches()  # or a candidate would gain from the traces of the one before
    start = time.perf_counter()
    compiled = jax.jit(function).lower(argument).compile()
    seconds = time.perf_counter() - start
    memory = getattr(compiled.memory_analysis(), "temp_size_in_bytes", None)
    return compiled, {"compile_seconds": seconds, "memory_bytes": memory}


def count_bytes(case: Case, target: str, only: tuple[str, ...] | None = None) -> list[Row]:
    """What each candidate, or `only` some, would move on that GPU, forward and backward."""
    sharding = jax.sharding.SingleDeviceSharding(targets.devices(target)[0])
    argument = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        layers.shapes(case) if isinstance(case, Layer) else networks.shapes(case),
    )
    rows = []
    for name, function in functions(case, BOTH_WAYS).items():
        if only is None or name in only:
            compiled, figures = compile_timed(function, argument)
            kernels = traffic.kernels(compiled.as_text())
            moved = sum(kernel.moved for kernel in kernels)
            passes = moved / case.nbytes if isinstance(case, Layer) else None
            figures |= {"moved_bytes": moved, "passes": passes, "kernels": len(kernels)}
            rows.append(Row(case.label, case.dtype, BOTH_WAYS, name, **figures))
    return rows
