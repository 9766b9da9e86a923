"""Finding the tensors in nested dicts: state dicts, linen variables, training checkpoints."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jbn._tools.leaves import COLLECTIONS, Key, Leaf, is_instance, is_numeric, key_names, split
from jbn._weights import tensors
from jbn._weights.frameworks.torch import from_torch
from jbn._weights.tensors import Tensor, Weights

MAX_ENTRIES = 1_000_000
_MAX_DEPTH = 100

WRAPPER = re.compile(
    r"((ema|swa|avg|best)_?)?"
    r"(model|module|net|network|state|train_state|weights|variables|params|target|_orig_mod)"
    r"(_?state)?(_?dict)?(_?ema)?|ema|swa|student|teacher",
    re.IGNORECASE,
)
"""Names under which training scripts save a model."""

_BOXED_NAMES = {*tensors.WEIGHT_NAMES, "bias", "mean", "var", "count", "key"}


def from_tree(tree: object) -> Weights:
    """Collects the arrays of `tree`, and skips everything else."""
    found = []
    for number, (path, container, value) in enumerate(_walk(tree, (), (), 0)):
        if number == MAX_ENTRIES:
            raise ValueError(f"there are more entries than the limit of {MAX_ENTRIES:,}")
        if (tensor := _as_tensor(value, path)) is not None:
            found.append((path, dataclasses.replace(tensor, container=container)))
    lightning = isinstance(tree, Mapping) and "pytorch-lightning_version" in tree
    flax = not any(path[-1:] in (("weight",), ("running_mean",)) for path, _ in found)
    flax = flax or any("batch_stats" in path for path, _ in found)
    roots = {path[:end] for path, _ in found for end in _collection_at(path[:-1])}
    result: dict[Key, Tensor] = {}
    for path, tensor in found:
        if flax:
            if path[:-1] in roots and _collection_at(path[:-1]) == []:
                continue  # A step, a metric or a key that was saved beside the collections.
            path = _without_flax_wrapping(path)
            tensor = dataclasses.replace(tensor, container=_without_collection(tensor.container))
        if not path:
            continue
        if path in result:
            raise ValueError(f"two entries have the path {'/'.join(path)}")
        result[path] = tensor
    return Weights(result, lightning)


def _walk(node: object, path: Key, container: Key, depth: int) -> Iterator[tuple[Key, Key, Any]]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"entries are nested deeper than the limit of {_MAX_DEPTH} levels")
    yield path, container, node
    if isinstance(node, Mapping):
        if _is_state_dict(node, path):
            container = path
        children = [((key,), child) for key, child in node.items()]
    elif isinstance(node, Leaf | str | bytes | int | float | Tensor):
        return
    else:
        level = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child: child is not node)
        children = [(key_names(keys), child) for keys, child in level if keys]
    for names, child in children:
        yield from _walk(child, path + split(names), container, depth + 1)


def _is_state_dict(node: Mapping[Any, Any], path: Key) -> bool:
    if path and all(WRAPPER.fullmatch(segment) for segment in path):
        return True
    return any(
        "." in str(key) and is_instance(value, "torch", "Tensor") | isinstance(value, Leaf)
        for key, value in node.items()
    )


def _as_tensor(value: object, path: Key) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if is_instance(value, "torch", "Tensor"):
        return from_torch(value, path)
    if isinstance(value, Leaf) and is_numeric(value.dtype):
        return tensors.from_array(value, path)
    return None


def _without_flax_wrapping(path: Key) -> Key:
    if len(path) > 1 and path[-1] in ("value", "raw_value") and path[-2] in _BOXED_NAMES:
        path = path[:-1]
    return _without_collection(path[:-1]) + path[-1:]


def _without_collection(path: Key) -> Key:
    found = _collection_at(path)
    return tuple(segment for index, segment in enumerate(path) if index not in found)


def _collection_at(path: Key) -> list[int]:
    """The positions of linen's collections, which only wrappers may precede."""
    found = []
    for index, segment in enumerate(path):
        if segment in COLLECTIONS:
            found.append(index)
        elif not WRAPPER.fullmatch(segment):
            break
    return found
