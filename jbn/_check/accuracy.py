"""Holding each implementation to float64 on the default device."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jbn._check import cases, problems
from jbn._check.problems import Keywords
from jbn._kernels.table import IMPLEMENTATIONS

FORMS = (*IMPLEMENTATIONS, None)


class Verdict(NamedTuple):
    """The worst of one implementation's results. `share` is its error over the error allowed."""

    share: float
    detail: str

    @property
    def missed(self) -> bool:
        """Whether the error is more than allowed."""
        return not self.share <= 1


def judge(arrays: Keywords, options: Keywords, want: dict[str, np.ndarray]) -> Verdict:
    """Compares the output, the statistics and every gradient with `want`."""
    try:
        got = jax.device_get(jax.jit(functools.partial(problems.results, options=options))(arrays))
    except Exception as error:  # A card that cannot run one form may well run the others.
        reason = str(error).partition("\n")[0]
        return Verdict(math.inf, f"{type(error).__name__}: {reason}")
    verdicts = []
    for name, value in got.items():
        error = problems.relative_error(value, want[name])
        allowed = problems.TOLERANCE.get(str(value.dtype), 0)  # Counts must be exact.
        share = error / allowed if allowed else math.inf if error else 0
        verdicts.append(
            Verdict(share, f"{name} is off by {error:.1e}, and {allowed:.1e} is allowed")
        )
    return max(verdicts)


def verdicts() -> Iterator[tuple[str, str, list[Verdict]]]:
    """Each case's name and dtype, and a verdict for each of `FORMS`."""
    for name, dtype, case in cases.in_a_minute():
        arrays, options = problems.problem(dtype=dtype, **case)
        want = problems.expected(arrays, options)
        yield name, dtype, [judge(arrays, options | {"implementation": f}, want) for f in FORMS]
