"""The `rename` argument, and suggestions for it."""

import collections
from collections.abc import Callable, Mapping
from typing import TypeAlias

from jbn._tools.leaves import Key, split
from jbn._weights.frameworks.table import FLAX_NAMES
from jbn._weights.tensors import WEIGHT_NAMES

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
"""Runs of whole segments with their replacements, or a function of the path. `None` drops."""

Renamer: TypeAlias = Callable[[Key], Key | None]

_MAX_SUGGESTED = 12


def renamer(rename: Rename | None) -> Renamer:
    """Checks `rename`, and returns it as a function of keys."""
    if rename is None:
        return lambda key: key
    if isinstance(rename, Mapping):
        if all(isinstance(a, str) and isinstance(b, str | None) for a, b in rename.items()):
            return _from_mapping(rename)
    elif callable(rename):
        return _from_function(rename)
    raise TypeError(
        "`rename` must be a dict of strings such as {'backbone': '', 'head': 'fc'}, or a function "
        f"from the source's path to the target's; got {rename!r}."
    )


def _from_mapping(rename: Mapping[str, str | None]) -> Renamer:
    rules = {split([old]): None if new is None else split([new]) for old, new in rename.items()}
    prefix = rules.pop((), ()) or ()
    lengths = sorted({len(old) for old in rules}, reverse=True)

    def apply(key: Key) -> Key | None:
        result = prefix
        while key:
            old = next((key[:n] for n in lengths if key[:n] in rules), key[:1])
            if (new := rules.get(old, old)) is None:
                return None
            result, key = result + new, key[len(old) :]
        return result or None

    return apply


def _from_function(rename: Callable[[str], str | None]) -> Renamer:
    def apply(key: Key) -> Key | None:
        path = rename("/".join(key))
        if not isinstance(path, str | None):
            raise TypeError(
                f"`rename` must return a path or None; for {'/'.join(key)!r} it gave {path!r}."
            )
        return split([path or ""]) or None

    return apply


def suggest(source: Mapping[Key, tuple[int, ...]], target: Mapping[Key, tuple[int, ...]]) -> str:
    """Proposes a `rename` from the shapes of the leaves left over on each side, or returns ''.

    A layer is paired with the one that has the same shapes and the longest common end of path.
    Where several layers would do, nothing is proposed: a wrong pair would load without error.
    """
    endings = collections.defaultdict(list)
    for layer, signature in _signatures(target).items():
        for start in range(len(layer) + 1):
            endings[layer[start:], signature].append(layer)

    claims = collections.defaultdict(list)
    for layer, signature in _signatures(source).items():
        for start in range(len(layer) + 1):
            ending = layer[start:]
            if fits := endings.get((ending, signature)):
                shortest = fits[0]
                if len(fits) == 1 or shortest == ending:
                    claims[shortest].append((len(ending), layer))
                break

    votes: collections.Counter[tuple[Key, Key]] = collections.Counter()
    for layer, claimants in claims.items():
        (common, origin), *others = sorted(claimants, reverse=True)
        if origin != layer and not (others and others[0][0] == common):
            votes[origin[: len(origin) - common], layer[: len(layer) - common]] += 1
    pairs = [pair for pair, _ in votes.most_common()]
    # The rule for the empty name puts its prefix before the results of the others too.
    prefix = next((new for old, new in pairs if not old), ())
    rules = {"": "/".join(prefix)} if prefix else {}
    for old, new in pairs:
        if old and new[: len(prefix)] == prefix:
            rules.setdefault("/".join(old), "/".join(new[len(prefix) :]))
    if not rules:
        return ""
    shown = dict(list(rules.items())[:_MAX_SUGGESTED])
    more = f" and {len(rules) - len(shown)} more entries" if len(rules) > len(shown) else ""
    return f"The shapes suggest rename={shown!r}{more}."


def _signatures(shapes: Mapping[Key, tuple[int, ...]]) -> dict[Key, frozenset[object]]:
    """For each layer, shallowest first, its leaves in a form that all frameworks share."""
    layers = collections.defaultdict(set)
    for key in sorted(shapes, key=len):
        name = FLAX_NAMES.get(key[-1], key[-1])
        layers[key[:-1]].add(("weight" if name in WEIGHT_NAMES else name, *sorted(shapes[key])))
    return {layer: frozenset(leaves) for layer, leaves in layers.items()}
