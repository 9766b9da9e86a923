"""Proposals for `rename`, from the shapes of what is left over on each side."""

import collections
import math
from collections.abc import Iterator, Mapping

from jbn._selection.leaves import Key
from jbn._weights.frameworks.table import FLAX_NAMES
from jbn._weights.renaming import START
from jbn._weights.tensors import WEIGHT_NAMES

Shapes = Mapping[Key, tuple[int, ...]]


def proposals(source: Shapes, target: Shapes) -> Iterator[dict[str, str]]:
    """Ways to write the same pairs of layers, the shortest first. The caller has to try them.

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
    whole = {}
    for layer, claimants in claims.items():
        (common, origin), *others = sorted(claimants, reverse=True)
        if origin != layer and not (others and others[0][0] == common):
            votes[origin[: len(origin) - common], layer[: len(layer) - common]] += 1
            whole[START + "/".join(origin)] = "/".join(layer)
    pairs = [pair for pair, _ in votes.most_common()]
    # The rule for the empty name puts its prefix before the results of the others too.
    prefix = next((new for old, new in pairs if not old), ())
    rules = {"": "/".join(prefix)} if prefix else {}
    for old, new in pairs:
        if old and new[: len(prefix)] == prefix:
            rules.setdefault("/".join(old), "/".join(new[len(prefix) :]))
    if whole:
        yield rules
        yield {START + old if old else old: new for old, new in rules.items()}
        yield whole


def _signatures(shapes: Mapping[Key, tuple[int, ...]]) -> dict[Key, frozenset[object]]:
    """For each layer, shallowest first, its leaves in a form that all frameworks share."""
    layers = collections.defaultdict(set)
    for key in sorted(shapes, key=len):
        name = FLAX_NAMES.get(key[-1], key[-1])
        shape = shapes[key]
        if name == "depthwise_kernel":  # Keras 2 keeps channels and their copies on two axes.
            name, shape = "kernel", (*shape[:-2], math.prod(shape[-2:]))
        sizes = sorted(size for size in shape if size != 1)
        layers[key[:-1]].add(("weight" if name in WEIGHT_NAMES else name, *sizes))
    return {layer: frozenset(leaves) for layer, leaves in layers.items()}
