"""The layers and models of Keras 3."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbn._tools.leaves import Key, Kind, LayerInfo, is_instance, split
from jbn._weights.frameworks.framework import Framework, Settings, kind_of
from jbn._weights.tensors import Tensor, Weights

_KINDS: dict[str, Kind] = {
    "Dense": "linear",
    "Embedding": "embed",
    "BatchNormalization": "batch_norm",
    **{f"Conv{n}D": "conv" for n in (1, 2, 3)},
    **{f"Conv{n}DTranspose": "conv_transpose" for n in (1, 2, 3)},
    **{f"DepthwiseConv{n}D": "depthwise" for n in (1, 2)},
    **dict.fromkeys(["LayerNormalization", "GroupNormalization"], "other_norm"),
}


def _weights(model: object) -> Weights:
    """The weights of a Keras model, under the names of its layers."""
    found = {}
    for path, layer, variables in _layers(model, ()):
        for variable in variables:
            key = path + split([variable.name])
            if key in found:
                raise ValueError(f"Two Keras weights have the path {'/'.join(key)}: rename one.")
            found[key] = Tensor(
                tuple(variable.shape),
                jnp.dtype(variable.dtype),
                lambda variable=variable: np.asarray(variable.numpy()),
                _describe(layer, variable.name),
                identity=id(variable),
            )
    if not found:
        raise ValueError("The Keras model has no weights yet: call it once, or `build` it.")
    return Weights(found)


def _describe(layer: Any, variable: str) -> LayerInfo:
    kind = kind_of(layer, "keras.layers", _KINDS)
    if kind == "batch_norm":
        return LayerInfo(kind, epsilon=float(layer.epsilon))
    if variable == "depthwise_kernel":
        return LayerInfo("depthwise")
    return LayerInfo(kind, transpose_kernel=True if kind == "conv_transpose" else None)


def _layers(layer: Any, path: Key) -> Iterator[tuple[Key, Any, list[Any]]]:
    """Every layer with the weights that are its own. Only models have a public `layers`."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    inherited = {id(variable) for child in children for variable in child.weights}
    yield path, layer, [variable for variable in layer.weights if id(variable) not in inherited]
    for child in children:
        yield from _layers(child, path + split([child.name]))


def _norms(model: object) -> Iterator[tuple[str, Settings]]:
    for path, norm, _ in _layers(model, ()):
        if _describe(norm, "").kind == "batch_norm":
            yield "/".join(path), (float(norm.momentum), float(norm.epsilon), False)


_NAMES = dict(
    moving_mean="mean", moving_variance="var", gamma="scale", beta="bias", embeddings="embedding"
)
FRAMEWORK = Framework(lambda x: is_instance(x, "keras", "Layer"), _weights, _norms, _NAMES)
