"""Live PyTorch and Keras models. Whoever has one has imported its package, so jbn does not."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbn._weights import tensors
from jbn._weights.report import listing
from jbn._weights.tensors import Key, Kind, LayerInfo, Tensor, Weights

_TORCH_KINDS: dict[str, Kind] = {
    "Linear": "linear",
    "Embedding": "embed",
    **{f"Conv{n}d": "conv" for n in (1, 2, 3)},
    **{f"ConvTranspose{n}d": "conv_transpose" for n in (1, 2, 3)},
    **{f"InstanceNorm{n}d": "other_norm" for n in (1, 2, 3)},
    **dict.fromkeys(["LayerNorm", "GroupNorm", "RMSNorm"], "other_norm"),
}
_KERAS_KINDS: dict[str, Kind] = {
    "Dense": "linear",
    "Embedding": "embed",
    "BatchNormalization": "batch_norm",
    **{f"Conv{n}D": "conv" for n in (1, 2, 3)},
    **{f"Conv{n}DTranspose": "conv_transpose" for n in (1, 2, 3)},
    **{f"DepthwiseConv{n}D": "depthwise" for n in (1, 2)},
    **dict.fromkeys(["LayerNormalization", "GroupNormalization"], "other_norm"),
}


def is_torch(value: object) -> bool:
    """Whether `value` is a PyTorch module."""
    return tensors.is_instance(value, "torch.nn", "Module") and not is_keras(value)


def is_keras(value: object) -> bool:
    """Whether `value` is a Keras 3 layer or model."""
    return tensors.is_instance(value, "keras", "Layer")


def torch_weights(module: Any) -> Weights:
    """The state dict of a PyTorch module, with the type and epsilon of each layer."""
    owners = module.named_modules(remove_duplicate=False)
    layers = {tensors.split([name]): _torch_layer(layer) for name, layer in owners}
    found = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if tensors.is_instance(value, "torch", "Tensor"):
            key = tensors.split([name])
            found[key] = dataclasses.replace(
                tensors.from_torch(value, key),
                layer=layers.get(key[:-1], LayerInfo()),
                identity=id(value),
            )
    return Weights(found, any(c.__name__ == "LightningModule" for c in type(module).__mro__))


def keras_weights(model: Any) -> Weights:
    """The weights of a Keras model, under the names of its layers."""
    found = {}
    for path, layer, variables in _keras_layers(model, ()):
        for variable in variables:
            key = path + tensors.split([variable.name])
            if key in found:
                raise ValueError(f"Two Keras weights have the path {'/'.join(key)}: rename one.")
            found[key] = Tensor(
                tuple(variable.shape),
                jnp.dtype(variable.dtype),
                lambda variable=variable: np.asarray(variable.numpy()),
                _keras_layer(layer, variable.name),
                identity=id(variable),
            )
    if not found:
        raise ValueError("The Keras model has no weights yet: call it once, or `build` it.")
    return Weights(found)


def norm_settings(layer: Any) -> dict[str, Any]:
    """Translates the settings of a PyTorch or Keras batch norm into jbn's keywords.

    No checkpoint holds these settings, and the frameworks disagree on all three. PyTorch's
    `nn.BatchNorm2d(64)` gives `{"momentum": 0.9, "epsilon": 1e-05, "unbiased": True}`.

    Args:
        layer: A batch norm of PyTorch or Keras, or a model whose batch norms all agree.

    Returns:
        `momentum`, `epsilon` and `unbiased`, for `jbn.batch_norm`, a `BatchNorm` or `convert`.

    Raises:
        TypeError: `layer` is from neither framework.
        ValueError: It has no batch norm, or several with different settings.
    """
    found: dict[tuple[float | None, float, bool], str] = {}
    if is_keras(layer):
        for path, norm, _ in _keras_layers(layer, ()):
            if _keras_layer(norm, "").kind == "batch_norm":
                found.setdefault((float(norm.momentum), float(norm.epsilon), False), "/".join(path))
    elif is_torch(layer):
        base = sys.modules["torch.nn.modules.batchnorm"]._BatchNorm
        for name, norm in layer.named_modules():
            if isinstance(norm, base):
                # Rounding gives 0.3 for 0.7, not 0.30000000000000004.
                momentum = None if norm.momentum is None else round(1 - float(norm.momentum), 15)
                found.setdefault((momentum, float(norm.eps), True), name.replace(".", "/"))
    else:
        raise TypeError(
            f"`layer` must be a live PyTorch or Keras layer or model; got {type(layer).__name__}."
        )
    settings = [{"momentum": m, "epsilon": e, "unbiased": u} for m, e, u in found]
    if not settings:
        raise ValueError(f"This {type(layer).__name__} neither is nor holds a batch norm.")
    if len(settings) > 1:
        lines = [f"{path}: {s}" for path, s in zip(found.values(), settings, strict=True)]
        raise ValueError(listing("The batch norms differ, so pass one layer at a time", lines))
    return settings[0]


def _torch_layer(layer: Any) -> LayerInfo:
    kind = _kind(layer, "torch.nn", _TORCH_KINDS)
    # By attributes, since detection libraries bring frozen norms of their own.
    if kind is None and hasattr(layer, "running_var") and hasattr(layer, "eps"):
        return LayerInfo("batch_norm", epsilon=float(layer.eps))
    return LayerInfo(kind)


def _keras_layer(layer: Any, variable: str) -> LayerInfo:
    kind = _kind(layer, "keras.layers", _KERAS_KINDS)
    if kind == "batch_norm":
        return LayerInfo(kind, epsilon=float(layer.epsilon))
    if variable == "depthwise_kernel":
        return LayerInfo("depthwise")
    return LayerInfo(kind, transpose_kernel=True if kind == "conv_transpose" else None)


def _kind(layer: Any, module: str, kinds: dict[str, Kind]) -> Kind | None:
    return next((k for name, k in kinds.items() if tensors.is_instance(layer, module, name)), None)


def _keras_layers(layer: Any, path: Key) -> Iterator[tuple[Key, Any, list[Any]]]:
    """Every layer with the weights that are its own. Only models have a public `layers`."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    inherited = {id(variable) for child in children for variable in child.weights}
    yield path, layer, [variable for variable in layer.weights if id(variable) not in inherited]
    for child in children:
        yield from _keras_layers(child, path + tensors.split([child.name]))
