"""Checking the norms of a model."""

import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jbn
from jbn._weights.diagnosis import Layer, diagnose_layers, home_of, is_misplaced
from jbn._weights.diagnosis_report import Diagnosis
from jbn.nnx._freeze import is_frozen
from jbn.nnx._graph import Graph
from jbn.nnx._layer import BatchNorm, is_pooling, pool_of
from jbn.nnx._survey import survey_copy
from jbn.nnx._variables import read, write


def diagnose(model: nnx.Module, /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Checks every batch norm of a model, Flax's or jbn's. The model does not change.

    Args:
        model: Any NNX module.
        *args: A typical batch, as `model` takes it. A copy of the model runs it with batch
            statistics and no dropout, to find `stale` layers. Without arguments the model is not
            run, and the other checks are made.
        **kwargs: Passed to the model.

    Returns:
        One row per layer, and `.problems`, each with `.path`, `.kind` and `.advice`. It prints as
        a table, renders in a notebook, and has `.plot()`.

    Example:
        >>> import jbn
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        >>> [(p.path, p.kind) for p in jbn.nnx.diagnose(model).problems]
        [('layers/0', 'never_updated')]
    """
    graph = Graph.of(model, "diagnose")
    norms = graph.layers(nnx.BatchNorm)
    if not norms:
        raise ValueError("`diagnose` found no `nnx.BatchNorm` in the model.")
    weights = [v for v in graph.variables.values() if not isinstance(v, nnx.RngState)]
    arrays = jax.tree.leaves([read(variable) for variable in weights])
    measured = _measure(model, norms, home_of(arrays), args, kwargs) if args or kwargs else {}
    layers = [_layer(path, norms[path], measured.get(path)) for path in sorted(norms, key=_natural)]
    return diagnose_layers(layers, arrays)


def _measure(
    model: nnx.Module, norms: dict[str, nnx.BatchNorm], home: Any, args: tuple, kwargs: dict
) -> dict[str, jbn.Moments]:
    tracked = [path for path, norm in norms.items() if norm.mean is not None]
    if any(map(is_pooling, norms.values())):
        raise ValueError("`diagnose` was called inside an `accumulate` block: call it outside.")
    twin = survey_copy(model, tracked)
    graph = Graph.of(twin, "diagnose")
    # The run must survive the faults that it is there to report.
    for norm in graph.layers(nnx.BatchNorm).values():
        for variable in Graph.of(norm, "diagnose").variables.values():
            if is_misplaced(read(variable), home):
                write(variable, jnp.asarray(np.asarray(read(variable))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jbn.DegenerateBatchWarning)
        twin(*args, **kwargs)
    return {path: pool_of(graph.modules[path]) for path in tracked}


def _layer(path: str, norm: nnx.BatchNorm, batch: jbn.Moments | None) -> Layer:
    narrows = not isinstance(norm, BatchNorm) and hasattr(norm, "promote_dtype")
    return Layer(
        path,
        *(read(getattr(norm, name, None)) for name in ("mean", "var", "scale", "bias", "count")),
        epsilon=norm.epsilon,
        frozen=is_frozen(norm),
        batch=batch,
        read_as=norm.dtype if narrows else None,
    )


def _natural(path: str) -> list[Any]:
    """Sorts `layers/2` before `layers/10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]
