"""jbn for Flax NNX: a drop-in `BatchNorm`, and tools for whole models."""

from jbn.nnx._conv_norm import conv_norm
from jbn.nnx._convert import convert
from jbn.nnx._freeze import freeze, frozen_paths, unfreeze
from jbn.nnx._layer import BatchNorm
from jbn.nnx._variables import AnyParam, Frozen

__all__ = [
    "AnyParam",
    "BatchNorm",
    "Frozen",
    "conv_norm",
    "convert",
    "freeze",
    "frozen_paths",
    "unfreeze",
]
