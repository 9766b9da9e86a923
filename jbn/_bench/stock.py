"""Networks in plain Flax linen, written as they are by people who have never heard of jbn."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jbn._bench.layers import EPSILON, MOMENTUM

CLASSES = 1000
DEPTHS = (3, 4, 6, 3)
CONVOLUTION = "convolution"
"""The name by which a `jax.checkpoint` policy can keep the convolutions' outputs."""

# Expansion, channels, blocks and stride, from table 2 of Sandler et al. (2018).
_MOBILE_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
)  # fmt: skip


def _unit(
    x: Array, name: str, width: int, size: int, stride: int = 1, groups: int = 1, *, train: bool
) -> Array:
    """A convolution and its norm, as children of the module that is running."""
    conv = nn.Conv(
        width,
        (size, size),
        stride,
        size // 2,
        feature_group_count=groups,
        use_bias=False,
        dtype=x.dtype,
        name=f"{name}_conv",
    )
    norm = nn.BatchNorm(not train, -1, MOMENTUM, EPSILON, x.dtype, name=f"{name}_norm")
    return norm(checkpoint_name(conv(x), CONVOLUTION))


class ResNet50(nn.Module):
    """ResNet-50 v1.5. With a `policy`, three parts of it are each under `nn.remat`."""

    policy: Callable[..., bool] | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        unit = functools.partial(_unit, train=train)

        def part(_: nn.Module, x: Array, stages: tuple[int, ...]) -> Array:
            if 1 in stages:
                x = nn.max_pool(nn.relu(unit(x, "stem", 64, 7, 2)), (3, 3), (2, 2), "SAME")
            for stage in stages:
                for block in range(DEPTHS[stage - 1]):
                    at, width = f"stage{stage}_{block}_", 32 * 2**stage
                    stride = 2 if block == 0 and stage > 1 else 1
                    h = nn.relu(unit(x, at + "a", width, 1))
                    h = nn.relu(unit(h, at + "b", width, 3, stride))
                    h = unit(h, at + "c", 4 * width, 1)
                    x = unit(x, at + "shortcut", 4 * width, 1, stride) if block == 0 else x
                    x = nn.relu(x + h)
            return x

        for stages in ((1, 2), (3,), (4,)):
            run: Any = functools.partial(part, stages=stages)
            x = (nn.remat(run, policy=self.policy) if self.policy else run)(self, x)
        return nn.Dense(CLASSES, dtype=x.dtype, name="head")(x.mean((1, 2)))


class MobileNetV2(nn.Module):
    """MobileNetV2 at width 1."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        unit, relu6 = functools.partial(_unit, train=train), jax.nn.relu6
        x = relu6(unit(x, "stem", 32, 3, 2))
        for stage, (expansion, width, blocks, stride) in enumerate(_MOBILE_STAGES, 1):
            for block in range(blocks):
                at, inner = f"stage{stage}_{block}_", expansion * x.shape[-1]
                h = relu6(unit(x, at + "a", inner, 1)) if expansion > 1 else x
                h = relu6(unit(h, at + "b", inner, 3, 1 if block else stride, inner))
                h = unit(h, at + "c", width, 1)
                x = x + h if block else h
        x = relu6(unit(x, "last", 1280, 1))
        return nn.Dense(CLASSES, dtype=x.dtype, name="head")(x.mean((1, 2)))
