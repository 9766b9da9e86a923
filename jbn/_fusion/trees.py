"""Flattens arguments and results without sorting the keys of their dicts, as JAX would."""

import collections
import copy
from collections.abc import Callable, Iterable
from typing import Any

import jax


def _is_dict(node: object) -> bool:
    return type(node) in (dict, collections.defaultdict)


class Structure:
    """Holds the shape of a tree, and none of its leaves."""

    def __init__(self, tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> None:
        parts, self._outer = jax.tree.flatten(tree, lambda node: _is_dict(node) or is_leaf(node))
        self._dicts: list[Any] = []
        for part in parts:
            if _is_dict(part):
                (keys := copy.copy(part)).update(dict.fromkeys(part))
                self._dicts.append((keys, Structure(list(part.values()), is_leaf, leaves)))
            else:
                self._dicts.append(None)
                leaves.append(part)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Returns the tree with these leaves."""
        each = iter(leaves)

        def filled(keys: dict, values: Structure) -> dict:
            return keys | dict(zip(keys, values.unflatten(each), strict=True))

        return self._outer.unflatten([filled(*d) if d else next(each) for d in self._dicts])


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], Structure]:
    """Returns the leaves, in the order of each dict, and what puts them back."""
    leaves: list[Any] = []
    return leaves, Structure(tree, is_leaf, leaves)
