"""An NNX model as the tools see it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from jbn._compat.nnx_versions import NORM_CASTS_STATISTICS, read
from jbn._tools.diagnosis import Layer
from jbn._tools.nnx_graph import Graph, copy_of, retype
from jbn._tools.step import Pooled, Tool, empty_pool
from jbn._tools.survey import Survey
from jbn.nnx._convert import adopt, check_convertible
from jbn.nnx._layer import BatchNorm, is_frozen, pool_of, role_of, state_of, store

_CARRIED = (nnx.BatchStat, nnx.RngState)


class NnxAdapter:
    """A model that has norms, and `call(model, *inputs)`, which runs it."""

    def __init__(
        self, model: nnx.Module, tool: str, call: Callable[..., Any] | None = None
    ) -> None:
        self.model, self.graph = model, Graph.of(model, tool)
        self.call = call or (lambda model, *inputs: model(*inputs))
        self.layers = self.graph.layers(nnx.BatchNorm)
        for path in self.graph.foreign_statistics() if tool != "diagnose" else ():
            if path.endswith(("mean", "var")):
                raise TypeError(
                    f"`{tool}` cannot reach {path!r}, a statistic outside any `nnx.BatchNorm`. "
                    "Use `jbn.nnx.BatchNorm` for that layer, or `jbn.linen` for a linen model."
                )
        if not self.layers:
            raise ValueError(f"`{tool}` found no `nnx.BatchNorm` in the model.")
        if any(map(pool_of, self.layers.values())) and (call or tool != "diagnose"):
            raise ValueError(f"`{tool}` was called inside an `accumulate` block: call it outside.")

    def updating_norms(self) -> dict[str, nnx.BatchNorm]:
        """The norms whose statistics training changes, if none would lose a class of its own."""
        norms = {p: n for p, n in self.layers.items() if role_of(n).updates(not is_frozen(n))}
        check_convertible(norms)
        return norms

    def norms(self) -> list[Layer]:
        casts = NORM_CASTS_STATISTICS
        return [
            Layer(
                path,
                *(read(getattr(norm, n, None)) for n in ("mean", "var", "scale", "bias", "count")),
                epsilon=norm.epsilon,
                frozen=is_frozen(norm),
                read_as=norm.dtype if casts and not isinstance(norm, BatchNorm) else None,
            )
            for path, norm in self.layers.items()
        ]

    def arrays(self) -> list[Array]:
        variables = self.graph.variables.values()
        return jax.tree.leaves([read(v) for v in variables if not isinstance(v, nnx.RngState)])

    def input_layers(self) -> tuple[set[int], bool]:
        ranks = {len(conv.kernel_size) + 2 for conv in self.graph.layers(nnx.Conv).values()}
        return ranks, bool(self.graph.layers(nnx.Embed))

    def survey(self, tool: Tool) -> Survey:
        twin = copy_of(self.model)
        twin.eval()
        graph = Graph.of(twin, tool)
        # A model may pass `deterministic=False` itself, so the mode alone does not stop dropout.
        for dropout in graph.layers(nnx.Dropout).values():
            dropout.rate = 0.0
        for attention in graph.layers(nnx.MultiHeadAttention).values():
            attention.dropout_rate = 0.0
        for norm in graph.layers(nnx.BatchNorm).values():
            cls = _over_jbns(type(norm))
            adopt(norm)
            retype(norm, cls)
            norm.use_running_average, norm.surveyed_by = False, tool
            if (state := state_of(norm)) is not None:
                store(norm, empty_pool(state))
        graphdef, carried, fixed = nnx.split(twin, _CARRIED, ...)

        def run(carried: nnx.State, fixed: nnx.State, *inputs: object) -> nnx.State:
            # A new model for each batch, so that what it sows does not pile up.
            twin = nnx.merge(graphdef, *jax.tree.map(lambda leaf: leaf, (carried, fixed)))
            self.call(twin, *inputs)
            return nnx.state(twin, _CARRIED)

        def pools(carried: nnx.State) -> dict[str, Pooled]:
            twins = Graph.of(nnx.merge(graphdef, carried, fixed), tool).modules
            return {path: pool for path in self.layers if (pool := pool_of(twins[path]))}

        return Survey(carried, fixed, run, pools)


@functools.cache
def _over_jbns(cls: type) -> type:
    """Puts jbn's layer under a subclass of Flax's, to see what the subclass hands to `super()`."""
    if issubclass(cls, BatchNorm):
        return cls
    metaclass: Any = type(cls)
    return BatchNorm if cls is nnx.BatchNorm else metaclass(cls.__name__, (cls, BatchNorm), {})
