"""NNX models. Linen's variables are a plain tree, which needs no framework."""

import dataclasses

from jbn._tools.flax_models import is_nnx, take_apart
from jbn._weights.frameworks.framework import Framework
from jbn._weights.tensors import Weights, from_array


def _weights(model: object) -> Weights:
    flat, found = take_apart(model, "source"), {}
    for slot in flat.slots:
        tensor = from_array(flat.leaves[slot.index], slot.key)
        found[slot.key] = dataclasses.replace(tensor, layer=slot.layer, identity=slot.index)
    return Weights(found)


FRAMEWORK = Framework(is_nnx, _weights, norms=None, names={})
