"""Timing a case's candidates side by side, once their results agree."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jbn._bench import layers, networks
from jbn._bench.cases import Case
from jbn._bench.layers import Layer
from jbn._bench.programs import BOTH_WAYS, FORWARD, compile_timed, functions
from jbn._bench.results import Row

_SHORTEST_SAMPLE = 5e-3  # seconds: quicker calls are timed several at once
_LONG_CALL = 0.2
_PAUSE = 0.02  # PyTorch's threads spin for a while after a call


class Candidate(NamedTuple):
    """`call` starts one computation, and `wait` blocks until its result is there.

    `read` turns the result into NumPy arrays to compare, and is None for the copy.
    """

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    read: Callable[[Any], list[np.ndarray]] | None
    figures: dict[str, Any]


def _read_jax(result: Any) -> list[np.ndarray]:
    # PyTorch stores another variance, so the statistics, in second place, are left out.
    return [
        np.asarray(leaf).astype(np.float32) for leaf in jax.tree.leaves((result[0], result[2:]))
    ]


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _candidates(case: Case, direction: str, data: Any) -> Iterator[tuple[str, Candidate]]:
    programs = functions(case, direction)
    if isinstance(case, Layer):
        programs["copy"] = lambda d: -d.x  # a plain copy would be optimized away
    for name, function in programs.items():
        compiled, figures = compile_timed(function, data)
        read = None if name == "copy" else _read_jax
        yield (
            name,
            Candidate(functools.partial(compiled, data), jax.block_until_ready, read, figures),
        )
    if _has_torch():
        from jbn._bench import pytorch

        for name, (call, wait, read) in pytorch.candidates(case, direction, data).items():
            start = time.perf_counter()
            wait(call())
            figures = {"compile_seconds": time.perf_counter() - start} if "compile" in name else {}
            yield name, Candidate(call, wait, read, figures)


def check_agreement(case: Case, candidates: dict[str, Candidate]) -> None:
    """Raises unless every candidate computes what Flax does, in the Euclidean norm.

    The bound allows for relus that rounding flips. Over a whole network in bfloat16 those
    scramble the gradients, so there the loss alone is compared.
    """
    narrow, is_layer = case.dtype != "float32", isinstance(case, Layer)
    bound = 0.1 if narrow else 5e-3 if is_layer else 0.05
    compared = 1 if narrow and not is_layer else None
    want = _read_jax(candidates["flax"].call())[:compared]
    for name, candidate in candidates.items():
        if candidate.read is not None:
            for got, right in zip(candidate.read(candidate.call())[:compared], want, strict=True):
                if not np.linalg.norm(got - right) <= bound * np.linalg.norm(right):
                    raise FloatingPointError(
                        f"{name} and flax disagree on {case.label}, so neither was timed."
                    )


def _seconds_per_call(candidate: Candidate, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        candidate.call()
    candidate.wait(candidate.call())
    return (time.perf_counter() - start) / calls


def _sample(candidate: Candidate) -> float:
    """A quick call is timed after one that warms the caches again. A long one needs none."""
    first = _seconds_per_call(candidate, 1)
    if first > _LONG_CALL:
        return first
    return _seconds_per_call(candidate, max(1, int(_SHORTEST_SAMPLE / first)))


def measure(case: Case, repeats: int) -> Iterator[Row]:
    """Times the candidates in turns, so that a drifting machine slows them all alike."""
    data = layers.data(case) if isinstance(case, Layer) else networks.data(case)
    for direction in (FORWARD, BOTH_WAYS) if isinstance(case, Layer) else (BOTH_WAYS,):
        candidates = dict(_candidates(case, direction, data))
        check_agreement(case, candidates)
        samples: dict[str, list[float]] = {name: [] for name in candidates}
        for _ in range(repeats):
            for name, candidate in candidates.items():
                time.sleep(_PAUSE)
                samples[name].append(_sample(candidate))
        for name, seconds in samples.items():
            low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
            figures = candidates[name].figures | {
                "seconds": median,
                "spread": (high - low) / median,
            }
            yield Row(case.label, case.dtype, direction, name, **figures)
