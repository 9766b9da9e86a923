"""A 1x1 convolution and its norm, fused and not, against float64."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._check import problems, reference
from jbn._check.accuracy import Verdict, or_its_error
from jbn._check.problems import Keywords
from jbn._core.batch_norm import batch_norm
from jbn._fusion.fuse import fuse
from jbn._kernels import machines

INPUTS = ("ordinary", "small mean", "large mean", "collinear", "after a large bias")
MODES = ("training", "statistics fixed", "frozen")
_OUTPUTS = 96
_FLOOR = 1e-6  # Smaller errors are a few roundings of float32, and their ratio is chance.


class Block(NamedTuple):
    """A problem. The convolution reads `x` in `dtype`, and casts its float32 kernel to that.

    `precision` is that of a float32 convolution. With None, a recent card rounds to TF32.
    """

    input: str
    dtype: str
    mode: str
    activation: str | None = "relu"
    precision: str | None = "highest"

    @property
    def training(self) -> bool:
        """Whether batch statistics are used."""
        return self.mode == "training"


def arrays_for(block: Block) -> Keywords:
    """Seeded arrays. The running statistics are near those of the convolution's output."""
    rng = np.random.default_rng(1)
    # On a card, statistics from the input pay for their launches only with many rows.
    shape = (8, 32, 32, 16) if jax.default_backend() == "cpu" else (32, 64, 64, 16)
    x = rng.normal(0, 1, shape)
    kernel = rng.normal(0, 0.25, (shape[-1], _OUTPUTS))
    if block.input.endswith("mean"):  # The small one is left in by the input statistics.
        x += 60 if block.input == "large mean" else 1.8
    elif block.input == "collinear":  # The kernel removes what the channels have in common.
        x, kernel = x[..., :1] + 0.03 * rng.normal(0, 1, shape), kernel - kernel.mean(0)
    elif block.input == "after a large bias":
        x = np.maximum(x * rng.uniform(0.1, 1, shape[-1]) + rng.normal(0, 20, shape[-1]), 0)
    arrays, _ = problems.problem((*shape[:-1], _OUTPUTS), block.dtype, residual=True)
    arrays |= {"x": x.astype(jnp.dtype(block.dtype)), "kernel": kernel.astype(np.float32)}
    y = _product(arrays)
    mean, var = (np.float32(1.01) * f((0, 1, 2)).astype(np.float32) for f in (y.mean, y.var))
    arrays["state"] = arrays["state"]._replace(mean=mean, var=var)
    # Within rounding of relu's kink, either slope is right. Send no gradient there.
    want = expected(block, arrays)
    arrays["dy"][abs(want["z"]) < want["z"].std((0, 1, 2))] = 0
    # Scale the loss as float16 training does, where no implementation could hold the gradient.
    if abs(want["dkernel"]).max() > float(jnp.finfo(block.dtype).max):
        arrays["dy"] /= 64
    return arrays


def _product(arrays: Keywords) -> np.ndarray:
    return arrays["x"].astype(np.float64) @ arrays["kernel"].astype(np.float64)


def expected(block: Block, arrays: Keywords) -> dict[str, np.ndarray]:
    """The right answers."""
    x, kernel = (arrays[name].astype(np.float64) for name in ("x", "kernel"))
    given: Keywords = {k: v for k, v in arrays.items() if k != "kernel"} | {"x": _product(arrays)}
    want = reference.batch_norm(
        **given, training=block.training, momentum=0.0, activation=block.activation
    )
    dy = want["dx"]
    return want | {"dx": dy @ kernel.T, "dkernel": np.tensordot(x, dy, ([0, 1, 2], [0, 1, 2]))}


def stock(block: Block, implementation: str | None, a: Keywords) -> tuple[Array, object]:
    """The block as a model has it, with the sum and the activation after the norm."""
    kernel, layout = a["kernel"].astype(a["x"].dtype)[None, None], ("NHWC", "HWIO", "NHWC")
    precision = block.precision if block.dtype == "float32" else None
    h = lax.conv_general_dilated(
        a["x"], kernel, (1, 1), "VALID", None, None, layout, 1, 1, precision
    )
    h, state = batch_norm(
        h, a["scale"], a["bias"], a["state"], training=block.training, momentum=0.0,
        implementation=implementation,
    )  # fmt: skip
    h += a["residual"]
    return getattr(jax.nn, block.activation)(h) if block.activation else h, state


def errors(
    block: Block, arrays: Keywords, want: dict[str, np.ndarray], form: str | None, *, fused: bool
) -> dict[str, float]:
    """The root mean square of each result's error, over that of its right value."""
    call = functools.partial(stock, block, form)
    wrt = ("x", "residual") if block.mode == "frozen" else (*problems.DIFFERENTIABLE, "kernel")
    norm: Keywords = {"norm": fuse(call) if fused else call}
    got = jax.device_get(jax.jit(lambda a: problems.results(a, {}, wrt, **norm))(arrays))
    return {
        name: float(np.linalg.norm(value.astype(np.float64) - want[name]))
        / float(np.linalg.norm(want[name]))
        for name, value in got.items()
    }


@or_its_error
def judge(block: Block, form: str | None = None) -> Verdict:
    """Allows each fused result twice the error of the unfused one."""
    arrays = arrays_for(block)
    want = expected(block, arrays)
    fused, plain = (errors(block, arrays, want, form, fused=way) for way in (True, False))
    return max(
        Verdict(
            error / (2 * max(plain[name], _FLOOR)) if math.isfinite(error) else math.inf,
            f"{name} is off by {error:.1e}, and by {plain[name]:.1e} without `fuse`",
        )
        for name, error in fused.items()
    )


@or_its_error
def judge_nan(block: Block, form: str | None = None) -> Verdict:
    """A library's relu may turn NaN into 0, which would hide a fault."""
    arrays = arrays_for(block)
    arrays["x"][0, 0, 0, 0] = np.nan
    y, _ = jax.jit(fuse(functools.partial(stock, block, form)))(arrays)
    return Verdict(0 if jnp.isnan(y[0, 0, 0]).all() else math.inf, "relu turned NaN into a number")


def verdicts() -> Iterator[tuple[str, str, Verdict]]:
    """The name, dtype and verdict of each case that `jbn check` runs."""
    for block in (
        Block("large mean", "bfloat16", "training"),
        Block("collinear", "bfloat16", "training"),
        Block("after a large bias", "bfloat16", "statistics fixed"),
        Block("large mean", "float32", "frozen"),
    ):
        yield f"{block.mode}, {block.input}", block.dtype, judge(block)
    if machines.current().has_tf32:
        for kind, mode in (("collinear", "training"), ("large mean", "statistics fixed")):
            yield f"{mode}, {kind}", "TF32", judge(Block(kind, "float32", mode, precision=None))
    yield "frozen, NaN", "bfloat16", judge_nan(Block("ordinary", "bfloat16", "frozen"))
