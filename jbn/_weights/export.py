"""Flax weights as a PyTorch state dict."""

import collections
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jbn._extras import require
from jbn._tools import flax_models
from jbn._tools.flax_models import Slot
from jbn._tools.leaves import Key
from jbn._weights import layouts, refusals, tensors
from jbn._weights.renaming import Rename, renamer

_NORM_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


def to_torch(
    model_or_variables: object,
    *,
    rename: Rename | None = None,
    layers: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the weights of a Flax model as tensors that `load_state_dict` accepts.

    Leaves get PyTorch's names and layouts, and keep their dtypes. The `layers` of an
    `nnx.Sequential` is left out of the keys. Each norm with statistics gets a
    `num_batches_tracked`, and one with only a scale or only a bias gets the other as well.

    Args:
        model_or_variables: An NNX model or linen variables.
        rename: As in `jbn.transfer`, applied to paths that already have PyTorch's leaf names.
        layers: As in `jbn.transfer`.

    Returns:
        CPU tensors that share no memory with the model.

    Raises:
        ImportError: PyTorch is not installed.
        ValueError: A leaf has no values or an unknown layout, or two leaves get one key.
    """
    model = flax_models.take_apart(model_or_variables, "model_or_variables", layers)
    new_key = renamer(rename)
    torch = require("torch", "jbn.to_torch")
    norms = refusals.norms(model.slots)
    state_dict = collections.OrderedDict()

    def add(key: Key, values: np.ndarray) -> None:
        if renamed := new_key(key):
            if (name := ".".join(renamed)) in state_dict:
                raise ValueError(f"Two leaves would be exported as {name!r}. Change `rename`.")
            state_dict[name] = _tensor(torch, values)

    for slot in model.slots:
        values = tensors.from_array(model.leaves[slot.index], slot.key).read()
        norm = norms.get(slot.path.rpartition("/")[0], {})
        for name, array in _translate(slot, values, norm).items():
            add((*slot.short_key[:-1], name), array)
    return state_dict


def _translate(slot: Slot, values: np.ndarray, norm: dict[str, Slot]) -> dict[str, np.ndarray]:
    """The entries that one leaf becomes. `norm` has its layer's leaves, if that has statistics."""
    name, layer = slot.key[-1], slot.layer
    if norm and name in ("scale", "bias", "mean", "var", "count"):
        if name == "count":
            return {"num_batches_tracked": np.asarray(values.max(initial=0), np.int64)}
        entries = {_NORM_NAMES.get(name, name): values}
        if name == "var" and "count" not in norm:
            entries["num_batches_tracked"] = np.zeros((), np.int64)
        if name == "scale" and "bias" not in norm:
            entries["bias"] = np.zeros_like(values)
        if name == "bias" and not norm.keys() & {"scale", "weight"}:
            entries["weight"] = np.ones_like(values)
        return entries
    if name == "kernel":
        weight = layouts.kernel_to_torch(values, slot.path, layer)
        return {name: values} if weight is None else {"weight": weight}
    if name in ("scale", "embedding") and (layer.kind or (layer.by_rank and values.ndim)):
        return {"weight": values}
    return {name: values.ravel() if name == "bias" and layer.in_rank else values}


def _tensor(torch: ModuleType, values: np.ndarray) -> Any:
    values = np.array(values, order="C")
    name = values.dtype.name
    if name == "bfloat16" or name.startswith("float8"):  # PyTorch cannot read these from NumPy.
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(values)
