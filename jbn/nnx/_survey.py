"""A copy of a model that measures what its norms are given."""

import functools
from collections.abc import Collection
from typing import Any

import jax
from flax import nnx
from jax import Array

from jbn.nnx._convert import adopt
from jbn.nnx._graph import Graph, copy_of, retype
from jbn.nnx._layer import BatchNorm, add_to_pool, is_pooling, start_pool


def survey_copy(model: nnx.Module, measured: Collection[str]) -> nnx.Module:
    """Returns a copy without dropout, whose unfrozen norms use plain batch statistics.

    The norms at the paths in `measured` pool the moments of their inputs. None updates its
    running statistics.
    """
    twin = copy_of(model)
    twin.eval()
    graph = Graph.of(twin, "recalibrate")
    # A model may pass `deterministic=False` itself, so the mode alone does not stop dropout.
    for dropout in graph.layers(nnx.Dropout).values():
        dropout.rate = 0.0
    for attention in graph.layers(nnx.MultiHeadAttention).values():
        attention.dropout_rate = 0.0
    for path, norm in graph.layers(nnx.BatchNorm).items():
        surveyor = _surveyor(type(norm))
        adopt(norm)
        retype(norm, surveyor)
        norm.use_running_average = norm.update_stats = False
        norm.ghost_size = norm.renorm = None
        if path in measured and not is_pooling(norm):
            start_pool(norm)
    return twin


class _Surveyor(BatchNorm):
    def __call__(
        self, x: Any, use_running_average: Any = None, *, mask: Any = None, **kwargs: Any
    ) -> Array:
        names = self.axis_name, self.axis_index_groups
        if not _is_bound(self.axis_name):  # A model built for pmap, called on one device.
            vars(self).update(axis_name=None, axis_index_groups=None)
        try:
            y = super().__call__(x, False, mask=mask, **(kwargs | {"renorm": None}))
            if is_pooling(self):
                add_to_pool(self, x, mask)
            return y
        finally:
            vars(self).update(axis_name=names[0], axis_index_groups=names[1])


@functools.cache
def _surveyor(cls: type) -> type:
    """Puts `_Surveyor` under a subclass, so that it sees what the subclass hands to `super()`."""
    if cls in (nnx.BatchNorm, BatchNorm):
        return _Surveyor
    return type(cls)(cls.__name__, (cls, _Surveyor), {})


def _is_bound(axis_name: Any) -> bool:
    if axis_name is None:
        return True
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True
